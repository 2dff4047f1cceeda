"""Write the bundled corpus and its held-out part: `write_corpus.py CHECKPOINT`. See calibration/README.md."""

import argparse
import json
import random
import zlib
from pathlib import Path

import yaml

import quantkit
from quantkit import bundle

HELD_OUT_EVERY = 8
SAMPLING = {"temperature": 0.85, "top_p": 0.97, "repetition_penalty": 1.03, "max_new_tokens": 620, "seed": 0}
SHORTEST_RAW = 200  # characters
LEAST_ENTROPY = 0.2  # a reply that compresses below this share of its size is stuck in a loop


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    model = quantkit.load(parser.parse_args().checkpoint)
    sections = yaml.safe_load(Path(__file__).with_name("corpus_prompts.yaml").read_text(encoding="utf-8")).values()
    requests = [
        (section["forms"][index % len(section["forms"])].replace("{}", topic), section.get("raw", False))
        for section in sections
        for index, topic in enumerate(section["topics"])
    ]
    jobs = [model.job(prompt, {"raw": raw, **SAMPLING}, index) for index, (prompt, raw) in enumerate(requests)]
    for _ in model.run(jobs):
        pass
    parts: dict[Path, list[dict]] = {bundle.CORPUS: [], bundle.HELD_OUT: []}
    for index, ((prompt, raw), job) in enumerate(zip(requests, jobs, strict=True)):
        reply = model.result(job).text
        if len(reply) < (SHORTEST_RAW if raw else 1) or len(zlib.compress(reply.encode())) < LEAST_ENTROPY * len(reply):
            continue
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        record = {"text": prompt + reply} if raw else {"messages": turns}
        parts[bundle.CORPUS if (index + 1) % HELD_OUT_EVERY else bundle.HELD_OUT].append(record)
    for path, records in parts.items():
        random.Random(0).shuffle(records)
        path.write_text("".join(json.dumps(own, ensure_ascii=False) + "\n" for own in records), encoding="utf-8")


if __name__ == "__main__":
    main()
