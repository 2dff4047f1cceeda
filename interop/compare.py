"""Run a third-party loader on a checkpoint, and compare its log-probabilities with the reference backend's."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch

import quantkit

HERE = Path(__file__).parent
TEXT = (
    "A lock on a canal lets boats climb a hill. The keeper closes the lower gates, opens the sluices and waits about "
    "12 minutes while 250,000 litres flow in. «C'est très lent», said one passenger.\n\ndef rise(volume, area):\n"
    "    return volume / area\n"
)


def run(interpreter, script, *arguments):
    done = subprocess.run([interpreter, HERE / script, *map(str, arguments)], capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{script} failed:\n{done.stderr.decode(errors='replace')[-3000:]}")


def ours(checkpoint, backend="reference"):
    """The text's tokens, and the log-probability of each after the first."""
    model = quantkit.load(checkpoint, backend)
    tokens = model.tokenizer.encode(TEXT)
    logits = torch.from_numpy(np.concatenate(list(model.runner.score(tokens))))
    return tokens, logits.log_softmax(-1)[np.arange(len(tokens) - 1), tokens[1:]].numpy()


def theirs(interpreter, consumer, checkpoint, tokens, *options):
    with tempfile.TemporaryDirectory() as scratch:
        request, result = Path(scratch, "request.json"), Path(scratch, "result.json")
        request.write_text(json.dumps({"input_ids": tokens, "text": TEXT}), encoding="utf-8")
        run(interpreter, f"consumers/with_{consumer}.py", checkpoint, request, result, *options)
        return json.loads(result.read_text(encoding="utf-8"))


def gap(result, logprobs):
    """The mean absolute difference in nats."""
    difference = float(np.abs(np.array(result["logprobs"]) - logprobs).mean())
    print(f"mean difference {difference:.4f} with {result['versions']}")
    return difference
