"""Quantize and decode on a GPU at the true widths of an 8B and a 70B: `python -m benchmarks.gpu`.

Two blocks of random weights are quantized, and then repeated to the true depth for decoding.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import quantkit
from benchmarks.true_width import write_model, write_rows
from quantkit.architectures.blocks import block_of
from quantkit.architectures.presets import PRESETS
from quantkit.backends import ON_GPU, open_backend, require_available, why_unavailable
from quantkit.evaluation.bench import rates
from quantkit.formats.checkpoint import Checkpoint
from quantkit.inference.runner import Context, Runner

BLOCKS, SMALL_GPU_BYTES, TOLERANCE = 2, 24e9, 0.05


def quantize(model, out, rows):
    """The seconds that the last block took, and all that is not a block."""
    starts, start = [], time.perf_counter()

    def progress(label, *_):
        torch.cuda.synchronize()
        starts.extend([time.perf_counter()] * (label == "Quantizing"))

    quantkit.quantize(model, out, calibration=rows, device="cuda", progress=progress)
    return starts[-1] - starts[-2], time.perf_counter() - start - (starts[-1] - starts[0])


def deepened(checkpoint, depth):
    tensors = {name: own for name, own in checkpoint.tensors.items() if block_of(name) is None}
    for name, tensor in checkpoint.tensors.items():
        for block in range(depth) if block_of(name) == 0 else ():
            tensors[name.replace(".0.", f".{block}.", 1)] = tensor
    return Checkpoint.of(checkpoint.files, checkpoint.config | {"num_hidden_layers": depth}, tensors)


def some_logits(checkpoint, backend):
    """After a prompt, and after steps that a graph replays."""
    runner, context = Runner(open_backend(checkpoint, backend)), Context()
    return np.stack([runner.extend(context, tokens) for tokens in (range(80), [1], [2], [3])])


def measure(preset, folder):
    config = PRESETS[preset].config
    model, out, rows, depth = folder / "model", folder / "out", folder / "rows.jsonl", config["num_hidden_layers"]
    write_model(config | {"num_hidden_layers": BLOCKS}, model)
    write_rows(rows, config, 128, 2048)
    block, rest = quantize(model, out, rows)
    yield {"block_s": block, "extrapolated_quantize_s": rest + depth * block}
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(min(1.0, SMALL_GPU_BYTES / torch.cuda.mem_get_info()[1]))
    write_rows(rows, config, 16, 2048)
    quantize(model, folder / "small", rows)
    yield {"peak_bytes_when_limited_to_24_gb": torch.cuda.max_memory_reserved()}
    torch.cuda.set_per_process_memory_fraction(1.0)
    checkpoint = Checkpoint(out)
    expected = some_logits(checkpoint, "reference")
    for backend in (name for name in ON_GPU if not why_unavailable(name)):
        error = float(np.linalg.norm(some_logits(checkpoint, backend) - expected) / np.linalg.norm(expected))
        if not error < TOLERANCE:
            raise SystemExit(f"{backend}'s logits differ from the reference's by {error:.3f} at {preset}'s width.")
        yield {"backend": backend, "logit_error": error}
        if backend == "cuda" or depth <= 32:  # loading a 70B a second time would take a minute
            runner = Runner(open_backend(deepened(checkpoint, depth), backend))
            prefill, decode = rates(runner, [list(range(512))], 256)
            yield {"kernel": runner.backend.kernel, "prefill_tokens_per_s": prefill, "decode_tokens_per_s": decode}
            del runner


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=["llama-3.1-8b", "llama-3.3-70b"])
    require_available("cuda")
    print(torch.cuda.get_device_name())
    for preset in parser.parse_args().presets:
        with tempfile.TemporaryDirectory() as folder:
            for figures in measure(preset, Path(folder)):
                print(preset, json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
