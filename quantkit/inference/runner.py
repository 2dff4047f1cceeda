"""Page tables: which pages of a backend's KV cache each sequence holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from quantkit.backends.base import PAGE_TOKENS, STEP_ROWS, Backend
from quantkit.machine import return_freed_memory


@dataclass
class Context:
    """One sequence's place in the cache. Lowering `length` forgets its last tokens."""

    length: int = 0
    pages: list[int] = field(default_factory=list)


class Work(NamedTuple):
    context: Context
    tokens: Sequence[int]
    logits: int  # how many of the last tokens give logits


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Runner:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._free: list[int] = []
        self._made = 0

    def advance(self, batch: Sequence[Work]) -> list[np.ndarray]:
        """Append tokens to each context in one step, and return each one's logits."""
        tokens: list[int] = []
        positions: list[int] = []
        sequences: list[int] = []
        logit_rows: list[int] = []
        edges = [0]
        for index, (context, new, wanted) in enumerate(batch):
            while len(context.pages) < pages_for(context.length + len(new)):
                context.pages.append(self._take_page())
            tokens += new
            positions += range(context.length, context.length + len(new))
            sequences += [index] * len(new)
            logit_rows += range(len(tokens) - wanted, len(tokens))
            edges.append(len(logit_rows))
        ids, places, owners, rows = (
            np.array(values, np.int64) for values in (tokens, positions, sequences, logit_rows)
        )
        logits = self.backend.step(ids, places, owners, [work.context.pages for work in batch], rows)
        for context, new, _ in batch:
            context.length += len(new)
        return [logits[start:stop] for start, stop in pairwise(edges)]

    def extend(self, context: Context, tokens: Sequence[int]) -> np.ndarray:
        """Append any number of tokens, and return the logits after the last."""
        for start in range(0, len(tokens), STEP_ROWS):
            last = start + STEP_ROWS >= len(tokens)
            (logits,) = self.advance([Work(context, tokens[start : start + STEP_ROWS], int(last))])
        return logits[0]

    def score(self, tokens: Sequence[int]) -> Iterator[np.ndarray]:
        """The logits after every token of a text, a step's worth at a time."""
        context = Context()
        try:
            for start in range(0, len(tokens), STEP_ROWS):
                chunk = tokens[start : start + STEP_ROWS]
                yield from self.advance([Work(context, chunk, len(chunk))])
        finally:
            self.rewind(context)

    def rewind(self, context: Context, length: int = 0) -> None:
        """Forget all past `length` tokens. A recurrent state cannot go back, so it starts again."""
        context.length = length if self.backend.rewinds or length == context.length else 0
        self._free += context.pages[pages_for(context.length) :]
        del context.pages[pages_for(context.length) :]

    def page_of(self, data: np.ndarray) -> int:
        """A new page with what the backend's `read_page` gave."""
        self.backend.write_page(page := self._take_page(), data)
        return page

    def trim(self) -> None:
        """Give back the memory of the pages that are not in use."""
        self.backend.drop_pages(list(self._free))
        return_freed_memory()

    def _take_page(self) -> int:
        if self._free:
            return self._free.pop()
        self._made += 1
        return self._made - 1
