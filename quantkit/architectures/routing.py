"""Which tokens go to which experts. Calibration and every backend route with this."""

from itertools import pairwise
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from quantkit.architectures.blocks import Routed


def factors_of(routed: Routed, logits: Any, best: Any, library: ModuleType) -> tuple[Any, Any]:
    """For the chosen experts' inputs and outputs, from their logits in falling order. `library` is NumPy or torch."""
    if routed.scores == "sigmoid":
        return 0.5 + 0.5 * library.tanh(0.5 * best), library.ones_like(best)
    among = logits if routed.scores == "softmax" else best
    return library.ones_like(best), library.exp(best - best[:, :1]) / library.exp(among - best[:, :1]).sum(1)[:, None]


class Routing(NamedTuple):
    """Each pair of a token and an expert that it chose, sorted by expert."""

    starts: np.ndarray  # where each expert's pairs begin, and where the last one's end
    rows: np.ndarray
    before: np.ndarray  # factors of the inputs
    after: np.ndarray  # and of the outputs

    def spans(self) -> list[tuple[int, slice]]:
        """The experts that have tokens."""
        return [(index, slice(a, b)) for index, (a, b) in enumerate(pairwise(self.starts.tolist())) if a < b]


def route(routed: Routed, logits: np.ndarray) -> Routing:
    chosen = (-logits).argsort(1, kind="stable")[:, : routed.top_k]
    before, after = factors_of(routed, logits, logits[np.arange(len(logits))[:, None], chosen], np)
    order = (experts := chosen.ravel()).argsort(kind="stable")
    starts = experts[order].searchsorted(np.arange(routed.count + 1))
    return Routing(starts, order // routed.top_k, before.take(order), after.take(order))
