"""Time quantizers and score them with an outside yardstick: `python -m benchmarks.quality YARDSTICK MODEL [TOOL...]`.

YARDSTICK is a script with two actions: `calibration MODEL ROWS.jsonl` writes the calibration rows, and
`score MODEL CHECKPOINT` prints the KL on other text as JSON. MODEL is a folder. A TOOL is a peer or one of our recipes.
All get the same rows, group size and symmetry, but a recipe with fewer `samples` gets that many, evenly spread.
Times are of whole processes.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import k_quants, piqa, plot
from benchmarks.generation import output_of
from interop.environments import python
from quantkit.formats.checkpoint import Checkpoint
from quantkit.workflows.recipe import load_recipe
from quantkit.workflows.selection import select

PEERS = ("auto-round", "llm-compressor", "gptqmodel")
LLAMA_CPP = ("Q4_0", "Q4_K_M")
RECIPES = ("int4-fast", "int4", "int4-best")


def spread(rows, count, path):
    lines = rows.read_text(encoding="utf-8").splitlines(keepends=True)
    path.write_text("".join(lines[:: max(1, len(lines) // count)]), encoding="utf-8")
    return path


def quantize(tool, model, rows, out):
    """Return the seconds and the bits of codes and scales for each weight."""
    if tool in LLAMA_CPP:
        return k_quants.quantize(model, rows, out, tool)
    if tool in PEERS:
        (scheme,) = select(Checkpoint(model), load_recipe("int4"), 1)[1].schemes
        script = Path(__file__).parent / "peers" / f"with_{tool.replace('-', '_')}.py"
        command = python(tool), script, model, rows, out, scheme.group_size
    else:
        rows = spread(rows, load_recipe(tool).samples, rows.with_name("fewer.jsonl"))
        flags = "-o", out, "--recipe", tool, "--calibration", rows
        command = sys.executable, "-m", "quantkit", "quantize", model, *flags
    start = time.perf_counter()
    output_of(*command)
    seconds = time.perf_counter() - start
    sizes = [(own.rows * own.columns, own) for own in Checkpoint(out).contents.packed.values()]
    bits = sum(size * own.scheme.bits + 16 * own.rows * own.scheme.groups(own.columns) for size, own in sizes)
    return seconds, bits / sum(size for size, _ in sizes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("yardstick")
    parser.add_argument("model")
    parser.add_argument("tools", nargs="*", default=[*RECIPES, *PEERS, *LLAMA_CPP])
    parser.add_argument("--rows", type=int, default=128, help="how many of the calibration rows to use")
    parser.add_argument("--piqa", type=Path, help="the folder with piqa-valid.jsonl and piqa-valid-labels.txt")
    parser.add_argument("--results", type=Path, help="a JSON file to update. KL against time is drawn beside it")
    parser.add_argument("--keep", type=Path, help="a folder to keep the checkpoints in")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = Path(scratch, "rows.jsonl")
        output_of(sys.executable, args.yardstick, "calibration", args.model, rows)
        spread(rows, args.rows, rows)
        for tool in args.tools:
            out = Path(args.keep or scratch, Path(tool).stem)
            seconds, bits = quantize(tool, args.model, rows, out)
            kl = json.loads(output_of(sys.executable, args.yardstick, "score", args.model, out))
            result = {"kl": kl, "seconds": round(seconds), "bits_per_weight": round(bits, 3)}
            if args.piqa:
                result["piqa"] = [round(part, 4) for part in piqa.accuracy(out, args.model, args.piqa)]
            print(json.dumps({tool: result}), flush=True)
            if args.results:
                plot.record(args.results, Path(tool).stem, result)
            if not args.keep:
                shutil.rmtree(out)


if __name__ == "__main__":
    main()
