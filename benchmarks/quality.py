"""Time recipes and score them with an outside yardstick: `python -m benchmarks.quality YARDSTICK MODEL RECIPE...`.

YARDSTICK is a script with two actions: `calibration MODEL ROWS.jsonl` writes the calibration rows, and
`score MODEL CHECKPOINT` prints the KL on other text as JSON. MODEL is a folder. Each recipe gets as many of the rows
as its `samples`, evenly spread.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.generation import output_of
from quantkit.workflows.recipe import load_recipe


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("yardstick")
    parser.add_argument("model")
    parser.add_argument("recipes", nargs="+")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows, out = Path(scratch, "rows.jsonl"), Path(scratch, "out")
        output_of(sys.executable, args.yardstick, "calibration", args.model, rows)
        lines = rows.read_text(encoding="utf-8").splitlines(keepends=True)
        for recipe in args.recipes:
            rows.write_text("".join(lines[:: max(1, len(lines) // load_recipe(recipe).samples)]), encoding="utf-8")
            flags = "-o", out, "--recipe", recipe, "--calibration", rows, "--json"
            result = json.loads(output_of(sys.executable, "-m", "quantkit", "quantize", args.model, *flags))
            kl = json.loads(output_of(sys.executable, args.yardstick, "score", args.model, out))
            shown = {key: result[key] for key in ("bits_per_weight", "calibration_tokens", "seconds")}
            print(json.dumps({"recipe": recipe, "kl": kl, **shown}), flush=True)


if __name__ == "__main__":
    main()
