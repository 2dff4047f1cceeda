"""What every backend offers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Protocol

import numpy as np

PAGE_TOKENS = 64
STEP_ROWS = 512
TORCH_MODES = ("default", "reduce-overhead", "max-autotune")
COMPILE_MODES = ("fused", *TORCH_MODES)


class Backend(Protocol):
    name: str
    kernel: str
    compiled: bool
    rewinds: bool  # a step may go back to an earlier position, other than the first
    page_bytes: int
    weight_bytes: int  # what decoding one token reads

    def step(
        self,
        tokens: np.ndarray,
        positions: np.ndarray,
        sequences: np.ndarray,
        page_tables: Sequence[Sequence[int]],
        logit_rows: np.ndarray,
    ) -> np.ndarray:
        """Run up to STEP_ROWS tokens of any number of sequences, and return float32 logits for `logit_rows`.

        Row i is token `tokens[i]` at `positions[i]` of the sequence whose pages are `page_tables[sequences[i]]`. A
        sequence's rows are consecutive and in order. Pages are named by the caller and made on first use.
        """
        ...


def spans(sequences: np.ndarray) -> list[tuple[int, int]]:
    """Where each sequence's rows start and stop."""
    edges = [0, *(np.flatnonzero(np.diff(sequences)) + 1).tolist(), len(sequences)]
    return list(pairwise(edges))
