"""Score a request with vLLM's own loader and CPU kernels, optionally split over tensor-parallel ranks."""

import os
import sys
from pathlib import Path
from unittest import mock

import protocol

SETTINGS = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_INT4_W4A8": "0",  # with AMX, vLLM would round the activations too
    # The ranks talk over loopback, and nothing reports usage.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}


def prepare_cpu_platform() -> None:
    """Load the kernels that `vllm_kernels.py` compiled, and select the model runner that needs no Triton.

    On x86 vLLM asks for triton-cpu, which has no released package. The runner that it ships for other CPUs shares the
    loaders and the quantized kernels, which are what is under test.
    """
    os.environ.update(SETTINGS)

    import torch

    torch.ops.load_library(Path(sys.prefix, "lib", "vllm_cpu_kernels.so"))

    from vllm.platforms.cpu import CpuPlatform

    check_config = CpuPlatform.check_and_update_config

    def check_config_without_triton(config) -> None:
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            check_config(config)

    CpuPlatform.check_and_update_config = staticmethod(check_config_without_triton)
    CpuPlatform.uses_standalone_cpu_model_runner = staticmethod(lambda: True)


def main() -> None:
    parser = protocol.parser(__doc__)
    parser.add_argument("--tp", type=int, default=1, help="tensor-parallel size")
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16")
    args = parser.parse_args()

    from vllm import LLM, SamplingParams

    input_ids = args.request["input_ids"]
    engine = LLM(
        args.checkpoint,
        tensor_parallel_size=args.tp,
        dtype=args.dtype,
        enforce_eager=True,
        max_model_len=len(input_ids) + 1,
        max_num_seqs=1,
        kv_cache_memory_bytes=256 * 2**20,
        # Without this, vLLM does not notice a quantized checkpoint's missing weights.
        model_loader_extra_config={"enable_weights_track": True},
    )
    sampling = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0)
    (output,) = engine.generate({"prompt_token_ids": input_ids}, sampling, use_tqdm=False)
    logprobs = [row[token].logprob for row, token in zip(output.prompt_logprobs[1:], input_ids[1:], strict=True)]
    protocol.write_result(args.result, logprobs, protocol.installed(["torch", "vllm", "compressed-tensors"]))


# Outside the guard, because each tensor-parallel worker is spawned and imports this file afresh.
prepare_cpu_platform()

if __name__ == "__main__":
    main()
