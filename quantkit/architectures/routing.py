"""Which tokens go to which experts. Calibration and every backend route with this."""

from collections.abc import Iterator

import numpy as np

from quantkit.architectures.blocks import Routed


def assignments(routed: Routed, logits: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """For each expert that has tokens: its index, their rows, and factors [rows, 1] for its inputs and its outputs."""
    chosen = np.argsort(-logits, axis=1, kind="stable")[:, : routed.top_k]
    best = np.take_along_axis(logits, chosen, 1)
    if routed.scores == "sigmoid":
        before, after = 0.5 + 0.5 * np.tanh(0.5 * best), np.ones_like(best)
    else:
        among = logits if routed.scores == "softmax" else best
        before, after = (
            np.ones_like(best),
            np.exp(best - best[:, :1]) / np.exp(among - best[:, :1]).sum(1, keepdims=True),
        )
    for expert in np.unique(chosen).tolist():
        rows, places = np.nonzero(chosen == expert)
        yield expert, rows, before[rows, places, None], after[rows, places, None]
