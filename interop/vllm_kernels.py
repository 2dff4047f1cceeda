"""Compile the CPU kernels that vLLM needs to serve a 4-bit Llama: `vllm_kernels.py SOURCE_ROOT LIBRARY`.

vLLM's own CPU build clones oneDNN and compiles every model's kernels. This one needs only the source package, whose
files it leaves as they are. It runs in the vllm environment, on a CPU with AVX-512.
"""

import importlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

HEAD_DIMS = [64, 128]
# Each source file, and the operators that it implements.
OPERATORS = {
    "utils": ["init_cpu_memory_env"],
    "cpu_wna16": ["cpu_gemm_wna16"],
    "cpu_attn": ["get_scheduler_metadata", "cpu_attn_reshape_and_cache", "cpu_attention_with_kv_cache"],
    "pos_encoding": ["rotary_embedding"],
    "layernorm": ["rms_norm", "fused_add_rms_norm"],
    "activation": ["silu_and_mul"],
    "input_batch": [
        "prepare_prefill_inputs_cpu",
        "prepare_pos_seq_lens_cpu",
        "get_prompt_logprobs_token_ids_cpu",
        "combine_sampled_and_draft_tokens_cpu",
        "post_update_cpu",
    ],
    "block_table": ["gather_block_table_cpu", "compute_slot_mapping_cpu"],
    "sampling_kernels": ["greedy_argmax", "gumbel_sample_cpu"],
}
DEFINES = ["VLLM_CPU_EXTENSION", "VLLM_NUMA_DISABLED", "VLLM_STANDALONE_CPU_MRV2"]
INSTRUCTIONS = ["f16c", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl"]


def attention_dispatch(cpu: Path) -> str:
    """Return vLLM's generated header, narrowed to the few attention templates that are worth compiling."""
    sys.path.insert(0, str(cpu))
    generator = importlib.import_module("generate_cpu_attn_dispatch")
    vars(generator).update(HEAD_DIMS_32=HEAD_DIMS, HEAD_DIMS_16=[], ISA_FOR_32=["VEC"], ISA_FOR_FP8=[])
    return generator.generate_header_file()


def translation_unit(cpu: Path) -> str:
    """Return C++ that includes the kernels and registers them with the statements of vLLM's own bindings."""
    bindings = (cpu / "torch_bindings.cpp").read_text()
    lines = [f'#include "{cpu / stem}.cpp"' for stem in OPERATORS]
    lines += ["#include <torch/library.h>", "TORCH_LIBRARY_FRAGMENT(_C, ops) {"]
    for names in OPERATORS.values():
        for name in names:
            statements = re.findall(rf'ops\.(?:def|impl)\(\s*"{name}\b[^;]*;', bindings)
            if not statements:
                raise SystemExit(f"vLLM's bindings do not register {name}")
            lines += statements
    return "\n".join([*lines, "}\n"])


def main() -> None:
    source, library = (Path(argument).resolve() for argument in sys.argv[1:])
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        raise SystemExit("these vLLM kernels need a CPU with AVX-512")
    cpu, torch_root = source / "csrc" / "cpu", Path(torch.__file__).parent
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "cpu_attn_dispatch_generated.h").write_text(attention_dispatch(cpu))
        (scratch / "kernels.cpp").write_text(translation_unit(cpu))
        includes = [scratch, cpu.parent, cpu, torch_root / "include", torch_root / "include/torch/csrc/api/include"]
        command = ["g++", "-std=c++20", "-O1", "-w", "-fopenmp", "-fPIC", "-shared", scratch / "kernels.cpp"]
        command += [f"-D{define}" for define in DEFINES]
        command += [f"-m{extension}" for extension in INSTRUCTIONS]
        command += [f"-I{folder}" for folder in includes]
        command += [f"-L{torch_root / 'lib'}", "-ltorch_cpu", "-lc10", "-Wl,--no-undefined", "-o", library]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
