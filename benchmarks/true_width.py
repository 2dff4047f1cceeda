"""A preset's true width with a few blocks of random weights: `python -m benchmarks.true_width PRESET FOLDER`.

It prints what quantizing and decoding take beside what `plan` forecasts, and what that implies for the whole model.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import numpy as np

import quantkit
from benchmarks.generation import output_of
from quantkit.architectures.presets import PRESETS
from quantkit.formats.output import write_json
from quantkit.formats.tensors import INDEX, write_shard
from quantkit.workflows.outline import implied_tensors

POOL = 2**24 + 7  # random numbers, which every matrix cycles through from a place of its own
QUANTIZE = (
    "import sys, quantkit; from quantkit.machine import peak_memory; model, out, rows = sys.argv[1:];"
    "quantkit.quantize(model, out, calibration=rows); print(peak_memory())"
)


def write_model(config, folder):
    random, weight_map = np.random.default_rng(0), {}
    folder.mkdir(parents=True, exist_ok=True)
    tensors = implied_tensors(config)
    pool = (0.02 * random.standard_normal(POOL, np.float32)).astype(next(iter(tensors.values())).dtype)
    for number, (name, tensor) in enumerate(tensors.items()):
        values = np.resize(np.roll(pool, random.integers(POOL)), tensor.shape)
        weight_map[name] = f"model-{number:05}.safetensors"
        write_shard(folder / weight_map[name], {name: values if values.ndim > 1 else np.ones_like(values)})
    write_json(folder / INDEX, {"weight_map": weight_map})
    write_json(folder / "config.json", config)


def write_rows(path, config, count, length):
    tokens = np.random.default_rng(0).integers(config.get("text_config", config)["vocab_size"], size=(count, length))
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in tokens.tolist()), encoding="ascii")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", choices=[name for name, own in PRESETS.items() if own.config])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--blocks", type=int, default=2)
    parser.add_argument("--rows", type=int, default=8, help="of 512 tokens")
    args = parser.parse_args()
    config, (model, out, rows) = PRESETS[args.preset].config, (args.folder / own for own in ("model", "out", "r.jsonl"))
    depth = {"num_hidden_layers": args.blocks}
    write_model(config | ({"text_config": config["text_config"] | depth} if "text_config" in config else depth), model)
    write_rows(rows, config, args.rows, 512)
    planned, start = quantkit.plan(model, calibration=rows, held_out_tokens=0, context=64), time.perf_counter()
    peak = int(output_of(sys.executable, "-c", QUANTIZE, model, out, rows))
    seconds, size = time.perf_counter() - start, sum(path.stat().st_size for path in out.iterdir())
    print(f"Seconds to quantize: {seconds:.0f}, planned {planned.quantize_seconds:.0f}")
    print(f"Peak GB: {peak / 1e9:.2f}, planned {planned.quantize_ram_bytes / 1e9:.2f}")
    print(f"Checkpoint GB: {size / 1e9:.3f}, planned {planned.checkpoint_bytes / 1e9:.3f}", flush=True)
    flags = "--batch-size", 1, "--seq-len", 32, "--max-new-tokens", 64, "--matrix", "--json"
    skipped = [word for case in ("eager", "no-kv-cache", "first-token") for word in ("--skip", case)]
    timed = json.loads(output_of(sys.executable, "-m", "quantkit", "bench", out, *flags, *skipped))
    share, whole = timed["matrix"][0]["bandwidth_share"], quantkit.plan(args.preset)
    print(f"Decoding: {share:.0%} of {timed['memory_bytes_per_s'] / 1e9:.1f} GB/s")
    print(
        f"Peak GB in decoding: {timed['peak_memory_bytes'] / 1e9:.2f}, planned {planned.generate_ram_bytes / 1e9:.2f}"
    )
    print(f"Implied for the whole model: {share * whole.decode_tokens_per_s:.2f} tokens/s, and hours to quantize:")
    for recipe in ["int8", "int4-fast", "int4", "int4-best"] + ["int4-autoround"] * ("text_config" not in config):
        own = quantkit.plan(args.preset, recipe)
        print(f"  {recipe}: {own.quantize_seconds / 3600:.1f}, in {own.quantize_ram_bytes / 1e9:.0f} GB")


if __name__ == "__main__":
    main()
