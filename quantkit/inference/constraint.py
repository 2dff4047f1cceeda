"""Constrained decoding: only tokens that keep a reply inside a JSON schema or a grammar can be drawn."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quantkit.errors import QuantkitError, require_extra
from quantkit.formats.tokenizer import Tokenizer

# Free whitespace would let a model that is unsure pad its reply without end.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Mapping[str, Any]) -> str:
    """For a grammar in llguidance's form of Lark."""
    return f"%json {json.dumps({**schema, 'x-guidance': LAYOUT})}"


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Sequence[int]) -> None:
        require_extra("server", "A JSON schema", "llguidance")
        import llguidance

        size, self._library = max(vocabulary, tokenizer.backend.get_vocab_size()), llguidance
        try:
            self.tokens = llguidance.LLTokenizer(tokenizer.backend.to_str(), size, list(end_tokens) or None)
        except ValueError as error:
            raise QuantkitError(f"The tokenizer of {tokenizer.files} cannot be constrained: {error}") from error

    def spelling(self, token: int) -> bytes:
        """It may be part of a character."""
        return self.tokens.decode_bytes([token])

    def constraint(self, grammar: str, after: int | None) -> "Constraint":
        matcher = self._library.LLMatcher(self.tokens, grammar, log_level=0)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise QuantkitError(f"The schema cannot be enforced: {matcher.get_error().splitlines()[0]}")
        return Constraint(matcher, after)


class Constraint:
    def __init__(self, matcher: Any, after: int | None) -> None:
        """With `after`, the reply is free until it has drawn that token."""
        self._matcher, self._after = matcher, after

    @property
    def is_complete(self) -> bool:
        return bool(self._matcher.is_stopped())

    def masked(self, logits: np.ndarray) -> np.ndarray:
        if self._after is not None:
            return logits
        return np.where(np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)], logits, -np.inf)

    def accept(self, token: int) -> None:
        if self._after is None:
            self._matcher.consume_token(token)
        elif token == self._after:
            self._after = None

    @property
    def failure(self) -> str | None:
        return self._matcher.get_error().splitlines()[0] if self._matcher.is_error() else None
