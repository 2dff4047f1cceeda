"""How far a checkpoint's predictions are from its original's, token by token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from quantkit.backends.base import STEP_ROWS
from quantkit.inference.job import Score
from quantkit.inference.runner import Runner
from quantkit.pipeline.original import Original

FIRST_SPAN = 32
ROWS_AT_ONCE = 64  # of logits: more would fall out of the cache
LEAST_ROWS, RESAMPLES = 5, 2000
KL, AGREES, LOSSES = 0, 1, slice(2, 4)

Interval = tuple[float, float] | None


@dataclass(frozen=True)
class PositionSpan:
    start: int
    stop: int
    tokens: int
    kl: float


@dataclass(frozen=True)
class Scored:
    """One row."""

    values: Tensor  # [tokens, 4], as `compare` gives
    worst: int  # the position with the most KL
    likeliest: tuple[Score, Score]  # there: the original's, and the checkpoint's


def compare(original: Tensor, quantized: Tensor, following: Tensor) -> Tensor:
    """Per row of logits: the KL, whether the likeliest tokens agree, and each model's loss on the following token."""
    results = []
    for a, b, target in zip(*(tensor.split(ROWS_AT_ONCE) for tensor in (original, quantized, following)), strict=True):
        p, q = a.log_softmax(-1), b.log_softmax(-1)
        losses = [-own.gather(1, target[:, None])[:, 0] for own in (p, q)]
        results.append(torch.stack([(p.exp() * (p - q)).sum(-1), a.argmax(-1) == b.argmax(-1), *losses], 1))
    return torch.cat(results).double()


def scored_rows(theirs: Original, ours: Runner, rows: Sequence[list[int]]) -> Iterator[Scored]:
    """Only a step's logits are held at a time."""
    for row, hidden in zip(rows, theirs.hidden(), strict=True):
        parts, worst = [], list[tuple[float, int, tuple[Score, Score]]]()
        following = torch.tensor([*row[1:], 0]).split(STEP_ROWS)
        for states, logits, targets in zip(hidden.split(STEP_ROWS), ours.score(row), following, strict=True):
            parts.append(values := compare(original := theirs.logits(states), torch.from_numpy(logits), targets))
            at = int(values[:, KL].argmax())
            pair = Score.of(original[at].numpy(), 0, 3), Score.of(logits[at], 0, 3)
            worst.append((float(values[at, KL]), len(worst) * STEP_ROWS + at, pair))
        yield Scored(torch.cat(parts), *max(worst)[1:])


def mean(rows: Sequence[Scored], column: int) -> float:
    return torch.cat([own.values[:, column] for own in rows]).mean().item()


def interval(rows: Sequence[Scored], column: int) -> Interval:
    """95%, by resampling whole rows, since a row's tokens go together. Too few rows give none."""
    if len(rows) < LEAST_ROWS:
        return None
    sums = np.array([(own.values[:, column].sum().item(), len(own.values)) for own in rows])
    random = np.random.default_rng(0)
    means = [np.divide(*sums[random.integers(len(rows), size=len(rows))].sum(0)) for _ in range(RESAMPLES)]
    low, high = np.quantile(means, [0.025, 0.975]).tolist()
    return low, high


def by_position(rows: Sequence[Scored]) -> list[PositionSpan]:
    """Spans that double in length."""
    spans, start, longest = [], 0, max(len(own.values) for own in rows)
    while start < longest:
        stop = min(max(2 * start, FIRST_SPAN), longest)
        values = torch.cat([own.values[start:stop, KL] for own in rows])
        spans.append(PositionSpan(start, stop, len(values), values.mean().item()))
        start = stop
    return spans
