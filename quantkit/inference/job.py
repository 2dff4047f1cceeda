"""One sequence that is being generated."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from quantkit.inference.reply import Reply
from quantkit.inference.runner import Context
from quantkit.inference.sampling import Sampler
from quantkit.inference.speculation import Drafter


class Score(NamedTuple):
    """Log-probabilities at one position, before any sampling setting."""

    token: int
    value: float
    likeliest: dict[int, float]

    @classmethod
    def of(cls, logits: np.ndarray, token: int, count: int) -> "Score":
        top = np.argpartition(logits, -count)[-count:].tolist() if count > 1 else [int(logits.argmax())] * count
        total = float(peak := logits.max()) + float(np.log(np.exp(logits - peak).sum()))
        ranked = sorted(top, key=lambda own: -logits[own])
        return cls(token, float(logits[token]) - total, {own: float(logits[own]) - total for own in ranked})


@dataclass(eq=False)
class Job:
    tokens: list[int]  # the prompt, then what has been generated
    most_tokens: int  # of both together
    sampler: Sampler
    end_tokens: Collection[int] = ()
    reply: Reply | None = None
    drafter: Drafter | None = None
    context: Context = field(default_factory=Context)
    keeps_context: bool = False  # its owner goes on with it
    alternatives: int | None = None  # with a number, tokens are scored beside that many of the likeliest
    scores_prompt: bool = False  # all but its first token
    scores: list[Score] = field(default_factory=list)
    finish_reason: str | None = None
    cached_tokens: int = 0
    started: float = 0.0
    first_token_at: float = 0.0
    last_token_at: float = 0.0

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.tokens)

    @property
    def decoding(self) -> bool:
        return self.context.length + 1 == len(self.tokens) > self.prompt_tokens

    @property
    def unscored(self) -> bool:
        return self.scores_prompt and len(self.tokens) == self.prompt_tokens

    def cancel(self) -> None:
        """It ends with the step that is running. Safe from another thread or a signal handler."""
        self.finish_reason = self.finish_reason or "cancelled"

    def accept(self, logits: np.ndarray, guesses: list[int]) -> bool:
        """Sample from each row of logits for as long as the guess that led to it was right. False amid the prompt."""
        if self.unscored:
            first = self.context.length - len(logits)
            pairs = zip(logits, self.tokens[first + 1 :], strict=False)
            self.scores[first:] = [Score.of(row, token, self.alternatives or 0) for row, token in pairs]
            logits = logits[-1:]
        if self.context.length < len(self.tokens):
            return False
        self.last_token_at = time.perf_counter()
        self.first_token_at = self.first_token_at or self.last_token_at
        for row, guess in zip(logits, [*guesses, None], strict=True):
            token = self.sampler(row, self.tokens)
            if self.alternatives is not None:
                self.scores.append(Score.of(row, token, self.alternatives))
            self._append(token)
            if self.finish_reason or token != guess:
                break
        self.context.length = len(self.tokens) - 1
        return True

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        ends = token in self.end_tokens
        if self.reply and not ends:
            self.reply.add(token)
            ends = self.reply.stopped or bool(self.sampler.constraint and self.sampler.constraint.is_complete)
        if ends or len(self.tokens) >= self.most_tokens:
            if self.reply:
                self.reply.close()
            self.finish_reason = "stop" if ends else "length"
