"""What every backend offers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Protocol

import numpy as np

from quantkit.kernels import PAGE_TOKENS as PAGE_TOKENS
from quantkit.machine import available_memory

STEP_ROWS = 512
CACHE_SHARE = 0.9  # of the memory that the weights leave
TORCH_MODES = ("default", "reduce-overhead", "max-autotune")
COMPILE_MODES = ("fused", *TORCH_MODES)


class Backend(Protocol):
    name: str
    kernel: str
    compiled: bool
    rewinds: bool  # a step may go back to an earlier position, other than the first
    page_bytes: int
    most_pages: int  # that fit in memory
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

    def read_page(self, page: int) -> np.ndarray:
        """Its `page_bytes`, which mean something only to a backend of the same kind."""
        ...

    def write_page(self, page: int, data: np.ndarray) -> None: ...

    def drop_pages(self, pages: Sequence[int]) -> None:
        """Their contents are no longer needed."""


def spans(sequences: np.ndarray) -> list[tuple[int, int]]:
    """Where each sequence's rows start and stop."""
    edges = [0, *(np.flatnonzero(np.diff(sequences)) + 1).tolist(), len(sequences)]
    return list(pairwise(edges))


def runs(sequences: np.ndarray, longest: int) -> np.ndarray:
    """Cut each sequence's rows into runs that attend together. A run's first row gives its length, the others 0."""
    lengths = np.zeros(len(sequences), np.int64)
    for start, stop in spans(sequences):
        lengths[start:stop:longest] = [min(longest, stop - row) for row in range(start, stop, longest)]
    return lengths


def pages_in_memory(page_bytes: int) -> int:
    return int(CACHE_SHARE * available_memory()) // page_bytes
