"""Every interface on a small input and on one ten times larger: `python -m benchmarks.interfaces MODEL FOLDER [WORD]`.

MODEL is a small chat model's folder. WORD keeps only the cases whose names have it.
"""

import argparse
import csv
import json
import shutil
import subprocess
import sys
import time
from functools import cache
from itertools import cycle, islice
from pathlib import Path

import pyarrow.parquet

import quantkit
from benchmarks.true_width import write_model
from quantkit import bundle
from tests.serving import served

TEXTS = [own["text"] for line in bundle.CORPUS.read_text("utf-8").splitlines() if "text" in (own := json.loads(line))]
FORMS = "jsonl", "txt", "csv", "json", "parquet"
SCHEMA = {
    "type": "json_schema",
    "json_schema": {"schema": {"type": "array", "items": {"type": "integer"}, "minItems": 999}},
}


def command(*words, stdin=""):
    """Seconds and peak GB."""
    start, words = time.perf_counter(), [sys.executable, "-m", "quantkit", *map(str, words)]
    process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    with process.stdin:
        process.stdin.write(stdin.encode())
    peak = 0
    while process.poll() is None:  # its own count: rusage would include this process's memory at the fork
        status = Path(f"/proc/{process.pid}/status").read_text("ascii").partition("VmHWM:")[2].split()
        peak = int(status[0]) if status else peak
        time.sleep(0.01)
    if process.returncode:
        raise SystemExit(f"{words} failed.")
    return time.perf_counter() - start, peak * 1024 / 1e9


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start, None


def write_data(path, megabytes):
    texts = islice(cycle(TEXTS), int(megabytes * 1e6 * len(TEXTS) / sum(map(len, TEXTS))))
    texts = (f"{number} {text}" for number, text in enumerate(texts))
    if path.suffix == ".parquet":
        with pyarrow.parquet.ParquetWriter(
            path, pyarrow.schema({"text": pyarrow.string()}), compression="none"
        ) as file:
            while group := list(islice(texts, 20_000)):
                file.write_table(pyarrow.table({"text": group}))
        return path
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([["text"], *([own] for own in texts)])
        elif path.suffix == ".json":
            file.writelines(("," if number else "[") + json.dumps({"text": own}) for number, own in enumerate(texts))
            file.write("]")
        else:
            file.writelines((own if path.suffix == ".txt" else json.dumps({"text": own})) + "\n" for own in texts)
    return path


def cases(original, folder, server):
    """Each takes a factor, 1 or 10."""
    small, out, model = folder / "small", folder / "out", quantkit.load(folder / "small")

    @cache
    def shaped(blocks=2, width=256):
        sizes = {"num_hidden_layers": blocks, "hidden_size": width, "intermediate_size": 3 * width, "head_dim": 64}
        sizes |= {"num_attention_heads": width // 64, "num_key_value_heads": width // 128}
        write_model(json.loads((original / "config.json").read_bytes()) | sizes, made := folder / f"{blocks}-{width}")
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(original / name, made / name)
        return made

    @cache
    def rounded(blocks):
        return quantkit.quantize(shaped(blocks, 1024), folder / f"{blocks}", method="rtn", held_out_tokens=0).output

    def text(tokens):
        return model.tokenizer.decode(model.tokenizer.encode(" ".join(TEXTS[:40]))[:tokens])

    def fresh(name):
        (folder / name).unlink(missing_ok=True)
        return folder / name

    def prompts(count):
        (path := folder / "in").write_text(
            "".join(json.dumps({"prompt": f"Count from {n}."}) + "\n" for n in range(count))
        )
        return path

    def steps(count, session):
        session.prefill("Once")
        return timed(lambda: [session.step(100) for _ in range(count)])

    def posted(**body):
        return timed(lambda: server.http.post("/v1/completions", json=body).raise_for_status())

    def quantize(source, *flags):
        return command("quantize", source, "-o", out, "--samples", 8, *flags)

    yield "quantize, 2 blocks", lambda n: quantize(shaped(2 * n))
    yield "quantize, width 256 (times 3.5)", lambda n: quantize(shaped(2, 256 if n == 1 else 896))
    yield "quantize, 8,192 tokens", lambda n: quantize(shaped(), "--samples", 16 * n)
    for form in FORMS:
        yield (
            f"quantize, a 100 MB {form} file",
            lambda n, form=form: quantize(shaped(), "--calibration", write_data(fresh(f"data.{form}"), 100 * n)),
        )
    yield "plan, 4 blocks", lambda n: command("plan", shaped(4 * n, 1024))
    yield "export, 4 blocks", lambda n: command("export", rounded(4 * n), "-o", out, "--format", "awq")
    yield "check, 4 blocks", lambda n: command("check", rounded(4 * n))
    yield (
        "bench, batch of 2",
        lambda n: command("bench", small, "--batch-size", 2 * n, "--seq-len", 64, "--max-new-tokens", 64),
    )
    yield (
        "generate, a prompt of 700 tokens",
        lambda n: command("generate", small, "--max-new-tokens", 8, stdin=text(700 * n)),
    )
    yield (
        "generate, 16 prompts",
        lambda n: command(
            "generate", small, "--prompts", prompts(16 * n), "-o", fresh("answers"), "--max-new-tokens", 32
        ),
    )
    yield "chat, 8 turns", lambda n: command("chat", small, "--max-new-tokens", 16, stdin="Go on.\n" * 8 * n)
    yield (
        "calibrate, 1,024 tokens",
        lambda n: command("calibrate", small, "-o", fresh("rows"), "--samples", 16 * n, "--seq-len", 64),
    )
    yield "eval, 512 tokens", lambda n: command("eval", small, "--against", original, "--samples", n, "--replies", 0)
    yield (
        "Python, 100 new tokens",
        lambda n: timed(lambda: model.generate("Hi", max_new_tokens=100 * n, ignore_eos=True, speculation=False)),
    )
    yield (
        "Python, 100 steps of a session of 256",
        lambda n: steps(100 * n, model.session(max_bytes=4 * model.runner.backend.page_bytes)),
    )
    yield (
        "server, 100 new tokens",
        lambda n: posted(prompt="Hi", max_tokens=100 * n, ignore_eos=True, temperature=1, seed=0),
    )
    yield "server, 100 tokens under a schema", lambda n: posted(prompt="Hi", max_tokens=100 * n, response_format=SCHEMA)
    yield "server, scoring 700 tokens", lambda n: posted(prompt=text(700 * n), max_tokens=1, echo=True, logprobs=5)
    yield "server, 8 choices", lambda n: posted(prompt=text(200), n=8 * n, max_tokens=16, temperature=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs="*", default=[""])
    args = parser.parse_args()
    if not (small := args.folder / "small").exists():
        quantkit.quantize(args.model, small, "int4-fast")
    with served(small) as server:
        server.http.post("/v1/completions", json={"prompt": "Hi", "logprobs": 0})
        for name, case in cases(args.model, args.folder, server):
            if any(word in name for word in args.words):
                (seconds, peak), (more_seconds, more_peak) = case(1), case(10)
                memory = f"{peak:.2f} | {more_peak:.2f}" if peak else " | "
                print(f"| {name} | {seconds:.1f} | {more_seconds:.1f} | {memory} |", flush=True)
            for path in args.folder.glob("data.*"):
                path.unlink()


if __name__ == "__main__":
    main()
