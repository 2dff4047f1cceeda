"""All of a session's tokens, and which of them the model still sees."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from quantkit.errors import QuantkitError


def common_length(a: Sequence[object], b: Sequence[object]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


@dataclass
class History:
    system: str | None = None
    messages: list[dict[str, Any]] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    window: list[int] = field(default_factory=list)  # the places in `tokens` of those that it sees, in order
    kept: int = 0  # the first tokens, which it always sees
    turns: list[int] = field(default_factory=list)  # where the text of each of the user's messages starts

    def __post_init__(self) -> None:
        places = [self.kept, *self.window, *self.turns]
        if not (
            all(type(own) is int for own in [*places, *self.tokens])
            and all(0 <= own <= len(self.tokens) for own in places)
            and self.window == sorted(set(self.window) - {len(self.tokens)})
            and isinstance(self.system, str | None)
            and all(isinstance(own["content"], str) for own in self.messages)
        ):
            raise ValueError("its parts do not fit together")

    @property
    def seen(self) -> list[int]:
        return [self.tokens[place] for place in self.window]

    def rewrite(self, start: int, tokens: Sequence[int]) -> None:
        """Replace the tokens from `start` on."""
        self.tokens[start:] = tokens
        self.window[bisect_left(self.window, start) :] = range(start, len(self.tokens))

    def drop(self, count: int) -> None:
        """The oldest that are not kept, and the rest of a turn that this would cut."""
        cut = self.kept + count
        if cut < len(self.window):
            turn = next((turn for turn in self.turns if turn >= self.window[cut]), 0)
            cut = max(cut, bisect_left(self.window, turn))
        del self.window[self.kept : min(cut, len(self.window) - 1)]

    def fit(self, size: int, fresh: int) -> None:
        """Half goes at once, but for the `fresh` last tokens: what is left has to be read again."""
        if (excess := len(self.window) - size) > 0:
            self.drop(max(excess, min(excess + (size - self.kept) // 2, len(self.window) - fresh - self.kept)))

    def recall(self, start: int, stop: int, size: int) -> None:
        if not 0 <= start < stop <= len(self.tokens):
            raise QuantkitError(
                f"The session has {len(self.tokens):,} tokens, so {start} to {stop} is no span of them."
            )
        span = set(range(self.kept)) | set(range(start, stop))
        if len(span) - self.kept > (most := (size - self.kept) // 2):
            raise QuantkitError(f"At most {most:,} tokens can be replayed at once. Choose a shorter span.")
        while len(span | set(self.window)) > size:
            self.drop(len(span | set(self.window)) - size)
        self.window = sorted(span | set(self.window))
