"""Guess the next tokens, so that one step can check several.

A guess is kept only if it is the token that the sampler draws anyway, so the text is that of plain decoding.
"""

import time
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from quantkit.inference.runner import Context, Runner

STEP_SIZES = (1, 2, 4, 8, 16)  # the kernels' tile heights: a step between two costs as much as the larger
LONGEST_MATCH = 12


class StepCosts:
    """What steps of each size take on this machine, learned as they run."""

    def __init__(self) -> None:
        self.single = 0.0  # seconds
        self.relative = dict(zip(STEP_SIZES, (1.0, 1.06, 1.15, 1.5, 2.4), strict=True))

    def record(self, rows: int, seconds: float) -> None:
        if rows == 1:
            self.single = min(seconds, 0.8 * self.single + 0.2 * seconds) if self.single else seconds
        elif self.single:
            size = next(size for size in STEP_SIZES if size >= rows)
            # Capped, so that one stall cannot put a size out of use for good.
            self.relative[size] += 0.2 * (min(seconds / self.single, 1.5 * self.relative[size]) - self.relative[size])

    def best_length(self, chances: Sequence[float], seconds_per_guess: float = 0.0) -> int:
        """How many guesses give the most tokens a second, if each holds with its chance when those before it have."""
        expected = np.cumsum(np.cumprod([1.0, *chances]))
        guess_cost = seconds_per_guess / self.single if self.single else 0.0
        lengths = {min(size - 1, len(chances)): size for size in reversed(STEP_SIZES)}
        return max(sorted(lengths), key=lambda n: expected[n] / (max(self.relative[lengths[n]], 1.0) + n * guess_cost))


class Drafter(Protocol):
    def propose(self, tokens: Sequence[int], limit: int, costs: StepCosts) -> list[int]: ...

    def close(self) -> None: ...


class PromptLookup:
    """Guesses that text which repeats an earlier passage goes on as that did.

    Every new token shows whether the guess for it was right, tried or not, so it learns at no cost how far to trust
    a match of each length.
    """

    def __init__(self) -> None:
        lengths = np.arange(LONGEST_MATCH + 1)
        self.tries = np.full(len(lengths), 6.0)
        self.hits = self.tries * lengths / (lengths + 3.5)
        self.known = np.empty(0, np.int64)
        self.guess: list[int] = []
        self.matched = 0

    def propose(self, tokens: Sequence[int], limit: int, costs: StepCosts) -> list[int]:
        fresh = tokens[len(self.known) :]
        for length, guessed, actual in zip(self._lengths(), self.guess, fresh, strict=False):
            self.tries[length] += 1
            if guessed != actual:
                break
            self.hits[length] += 1
        self.known = np.concatenate([self.known, np.array(fresh, np.int64)])
        self._match()
        chances = (self.hits / self.tries)[self._lengths()[:limit]]
        return self.guess[: costs.best_length(chances.tolist())] if self.guess else []

    def _lengths(self) -> list[int]:
        return [min(self.matched + index, LONGEST_MATCH) for index in range(len(self.guess))]

    def _match(self) -> None:
        """Find the longest earlier copy of the text's end, and of those the latest."""
        known = self.known
        ends, self.matched = np.flatnonzero(known[:-1] == known[-1]), 1
        while len(ends) and self.matched < min(LONGEST_MATCH, len(known)):
            longer = ends[ends >= self.matched]
            longer = longer[known[longer - self.matched] == known[-1 - self.matched]]
            if not len(longer):
                break
            ends, self.matched = longer, self.matched + 1
        self.guess = known[ends[-1] + 1 :][: STEP_SIZES[-1] - 1].tolist() if len(ends) else []

    def close(self) -> None:
        """It holds no pages."""


class DraftModel:
    """Guesses with a small model that shares the tokenizer."""

    def __init__(self, runner: Runner, context_limit: int, vocabulary: int) -> None:
        self.runner, self.context_limit, self.vocabulary = runner, context_limit, vocabulary
        self.context = Context()
        self.guess: list[int] = []
        self.guessed_at = 0
        self.hits, self.tries, self.seconds, self.rested = 3.0, 4.0, 0.0, 0

    def propose(self, tokens: Sequence[int], limit: int, costs: StepCosts) -> list[int]:
        for index, (guessed, actual) in enumerate(zip(self.guess, tokens[self.guessed_at :], strict=False)):
            self.hits, self.tries = 0.98 * self.hits + (guessed == actual), 0.98 * self.tries + 1
            if guessed != actual:
                self.context.length = min(self.context.length, self.guessed_at + index)
                break
        limit = max(0, min(limit, STEP_SIZES[-1] - 1, self.context_limit - len(tokens)))
        count = costs.best_length([self.hits / self.tries] * limit, self.seconds) if costs.single else 0
        self.rested = 0 if count else self.rested + 1
        if self.rested > 16:  # look again whether it pays
            count, self.rested = min(limit, 1), 0
        self.guess, self.guessed_at = [], len(tokens)
        for _ in range(count):
            start, unread = time.perf_counter(), self.guess[-1:] or tokens[self.context.length :]
            unread = [min(token, self.vocabulary - 1) for token in unread]
            self.guess.append(int(self.runner.extend(self.context, unread)[: self.vocabulary].argmax()))
            if len(unread) <= 2:
                elapsed = time.perf_counter() - start
                self.seconds = 0.8 * (self.seconds or elapsed) + 0.2 * elapsed
        return self.guess

    def close(self) -> None:
        self.runner.rewind(self.context)
