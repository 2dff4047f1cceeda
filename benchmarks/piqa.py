"""PIQA (Bisk et al.): which of two ways to reach a goal does the model find likelier, per character?"""

import json
import math

import numpy as np
import torch
import torch.nn.functional as F

from quantkit.backends import open_backend
from quantkit.backends.base import STEP_ROWS
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.tokenizer import Tokenizer
from quantkit.inference.runner import Context, Runner, Work


def accuracy(checkpoint, model, folder):
    """The share answered rightly, and half the width of its 95% interval."""
    runner, tokenizer = Runner(open_backend(Checkpoint(checkpoint), "cpu")), Tokenizer(Checkpoint(model).files)
    lines = (folder / "piqa-valid.jsonl").read_text(encoding="utf-8").splitlines()
    labels = (folder / "piqa-valid-labels.txt").read_text(encoding="utf-8").split()
    right = []
    for record, label in zip(map(json.loads, lines), labels, strict=True):
        question, context, scores = f"Question: {record['goal']}\nAnswer:", Context(), []
        prompt = tokenizer.encode(question)
        runner.advance([Work(context, prompt[:-1], 0)])
        for answer in (record["sol1"], record["sol2"]):
            tokens = tokenizer.encode(f"{question} {answer}")[len(prompt) - 1 :][:STEP_ROWS]
            context.length = len(prompt) - 1
            (logits,) = runner.advance([Work(context, tokens[:-1], len(tokens) - 1)])
            loss = F.cross_entropy(torch.from_numpy(logits), torch.tensor(tokens[1:]), reduction="sum")
            scores.append(loss / len(answer))
        runner.release(context)
        right.append(np.argmin(scores) == int(label))
    share = float(np.mean(right))
    return share, 1.96 * math.sqrt(share * (1 - share) / len(right))
