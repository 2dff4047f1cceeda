"""What every consumer shares: `SCRIPT CHECKPOINT REQUEST.json RESULT.json`.

The request is `{"input_ids": [...], "text": "..."}`, the same tokens twice. The result holds `logprobs`, the
log-probability of each token after the first, and `versions`, those of the packages that computed them.
"""

import argparse
import json
import math
import os
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

# A checkpoint that lacks a file must fail, not send a loader to the hub. Import this module before the loader.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # on two cores its default is one, which its own loader rejects


def parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("checkpoint")
    parser.add_argument("request", type=lambda path: json.loads(Path(path).read_text(encoding="utf-8")))
    parser.add_argument("result", type=Path)
    return parser


def next_token_logprobs(logits, input_ids: list[int]) -> list[float]:
    """Pick each token's log-probability out of a torch tensor of logits, one row a position."""
    rows = logits.float().log_softmax(-1)
    return [rows[position, token].item() for position, token in enumerate(input_ids[1:])]


def installed(packages: Iterable[str]) -> dict[str, str]:
    """Return the versions of those `packages` that this environment has."""
    return {name: found.version for name in packages for found in metadata.distributions(name=name)}


def write_result(path: Path, logprobs: list[float], versions: dict[str, str], **extra: object) -> None:
    if not all(map(math.isfinite, logprobs)):
        raise SystemExit("the checkpoint loaded, but its log-probabilities are not finite")
    path.write_text(json.dumps({"logprobs": logprobs, "versions": versions, **extra}) + "\n")
