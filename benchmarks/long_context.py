"""Does calibration have to be as long as the context? `python -m benchmarks.long_context MODEL FOLDER TEXT SCORED...`

The same tokens of TEXT calibrate one checkpoint for each row length. Each is then scored with both kinds of cache.
"""

import argparse
import json
import statistics
import tempfile
from dataclasses import asdict
from pathlib import Path

import quantkit
from quantkit.backends import open_backend
from quantkit.evaluation import recall
from quantkit.evaluation.divergence import KL, by_position, mean, scored_rows
from quantkit.evaluation.haystack import TASKS
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.tokenizer import Tokenizer
from quantkit.inference.runner import Runner
from quantkit.pipeline.original import Original
from quantkit.progress import silent

LENGTHS, PASSAGES = (512, 2048, 8192), 4


def passages(tokenizer, path, count):
    tokens = tokenizer.encode(path.read_text(encoding="utf-8"))
    return [tokens[start : start + LENGTHS[-1]] for start in range(0, len(tokens), len(tokens) // count)][:count]


def checkpoint(model, folder, text, length):
    if not (out := folder / str(length)).joinpath("config.json").exists():
        whole = passages(Tokenizer(Checkpoint(model).files), text, PASSAGES)
        rows = [own[start : start + length] for own in whole for start in range(0, len(own), length)]
        (file := out.with_suffix(".jsonl")).write_text("".join(json.dumps({"input_ids": own}) + "\n" for own in rows))
        quantkit.quantize(model, out, calibration=file, held_out_tokens=0)
    return out


def recalled(runner, tokenizer, documents):
    """For each task and length: the right answers, the questions, and a right answer's mean log-probability."""
    found = recall.answers(runner, tokenizer, documents, "", silent)
    for task in TASKS:
        for length in sorted({own for own, _ in documents}):
            right, chances = zip(
                *(one for key, own in found.items() if key[:2] == (task, length) for one in own), strict=True
            )
            yield task, length, sum(right), len(right), round(statistics.fmean(chances), 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name in ("folder", "text"):
        parser.add_argument(name, type=Path)
    parser.add_argument("scored", type=Path, nargs="+", help="Each gives one row.")
    parser.add_argument("--only", choices=["kl", "recall"])
    args = parser.parse_args()
    original = Checkpoint(args.model)
    tokenizer = Tokenizer(original.files)
    rows = [passages(tokenizer, path, 1)[0] for path in args.scored]
    documents = [own for own in recall.documents(tokenizer, LENGTHS[-1], 2) if own[0] in LENGTHS]
    with tempfile.TemporaryDirectory() as scratch:
        theirs = args.only != "recall" and Original(original, rows, Path(scratch), silent)
        for length, bits in [*((length, bits) for length in LENGTHS for bits in (16, 8)), (None, 16)]:
            subject = Checkpoint(checkpoint(args.model, args.folder, args.text, length)) if length else original
            runner = Runner(open_backend(subject, "cpu", kv_bits=bits))
            figures = {"calibration": length, "kv_bits": bits, "page_bytes": runner.backend.page_bytes}
            if theirs and length:
                scored = list(scored_rows(theirs, runner, rows))
                figures |= {"kl": [mean([own], KL) for own in scored], "spans": list(map(asdict, by_position(scored)))}
            if args.only != "kl":
                figures["recall"] = list(recalled(runner, tokenizer, documents))
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
