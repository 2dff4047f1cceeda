"""Which tokens go to which experts. Calibration and every backend route with this."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from quantkit.architectures.blocks import Routed


def factors_of(routed: Routed, logits: Any, best: Any, library: ModuleType) -> tuple[Any, Any]:
    """For the chosen experts' inputs and outputs, from their logits in falling order. `library` is NumPy or torch."""
    if routed.scores == "sigmoid":
        return 0.5 + 0.5 * library.tanh(0.5 * best), library.ones_like(best)
    among = logits if routed.scores == "softmax" else best
    return library.ones_like(best), library.exp(best - best[:, :1]) / library.exp(among - best[:, :1]).sum(1)[:, None]


def assignments(routed: Routed, logits: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """For each expert that has tokens: its index, their rows, and factors [rows, 1] for its inputs and its outputs."""
    chosen = np.argsort(-logits, axis=1, kind="stable")[:, : routed.top_k]
    before, after = factors_of(routed, logits, np.take_along_axis(logits, chosen, 1), np)
    for expert in np.unique(chosen).tolist():
        rows, places = np.nonzero(chosen == expert)
        yield expert, rows, before[rows, places, None], after[rows, places, None]
