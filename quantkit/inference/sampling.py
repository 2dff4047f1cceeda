"""From logits to the next token."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quantkit.errors import QuantkitError, require_at_least
from quantkit.inference.constraint import Constraint

LARGEST = 10_000  # beyond it logits overflow, and a whole batch would fail with them


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is no limit
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0  # these two count only the reply's tokens
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_at_least("--top-k", self.top_k, 0)
        if not 0 <= self.temperature <= LARGEST:
            raise QuantkitError(f"--temperature must be 0 or more, and at most {LARGEST:,}, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise QuantkitError(f"--top-p must be above 0 and at most 1, not {self.top_p}.")
        if not 1 / LARGEST <= self.repetition_penalty <= LARGEST:
            raise QuantkitError(
                f"--repetition-penalty must be from {1 / LARGEST} to {LARGEST:,}, not {self.repetition_penalty}."
            )
        if not 0 <= self.min_p <= 1:
            raise QuantkitError(f"min_p must be from 0 to 1, not {self.min_p}.")
        if not all(
            abs(own) <= 100 for own in (self.frequency_penalty, self.presence_penalty, *self.logit_bias.values())
        ):
            raise QuantkitError("frequency_penalty, presence_penalty and logit_bias must be from -100 to 100.")

    @classmethod
    def over(cls, defaults: Mapping[str, Any], **given: Any) -> "Sampling":
        """Fill what is not given from a model's generation config. Giving top-p or top-k asks for sampling."""
        # Configs write "no limit" as 0 or -1.
        defaults = {key: value for key, value in defaults.items() if key == "temperature" or value not in (0, -1)}
        chosen = {key: defaults.get(key) if value is None else value for key, value in given.items()}
        if given["temperature"] is None:
            samples = defaults.get("do_sample") or any(
                given.get(key) is not None for key in ("top_p", "top_k", "min_p")
            )
            chosen["temperature"] = (
                (1.0 if chosen["temperature"] is None else chosen["temperature"]) if samples else 0.0
            )
        return cls(**{key: value for key, value in chosen.items() if value is not None})


class Sampler:
    """Draws one random number for each token, so a seed gives the same text however tokens are batched."""

    def __init__(self, sampling: Sampling, seed: int | None) -> None:
        self.sampling, self.random = sampling, np.random.default_rng(seed)
        self.constraint: Constraint | None = None
        self._drawn: Counter[int] = Counter()

    def __call__(self, logits: np.ndarray, history: Sequence[int]) -> int:
        token = self._draw(self._adjusted(logits, history))
        self._drawn[token] += 1
        if self.constraint:
            self.constraint.accept(token)
        return token

    def _adjusted(self, logits: np.ndarray, history: Sequence[int]) -> np.ndarray:
        settings = self.sampling
        counts_draws = settings.frequency_penalty or settings.presence_penalty
        if settings.repetition_penalty != 1 or counts_draws or settings.logit_bias:
            logits = logits.copy()
        if settings.repetition_penalty != 1:
            seen = np.asarray(history)
            logits[seen] *= np.where(logits[seen] > 0, 1 / settings.repetition_penalty, settings.repetition_penalty)
        if counts_draws:
            counts = np.array(list(self._drawn.values()))
            logits[list(self._drawn)] -= settings.frequency_penalty * counts + settings.presence_penalty
        if settings.logit_bias:
            logits[list(settings.logit_bias)] += list(settings.logit_bias.values())
        return self.constraint.masked(logits) if self.constraint else logits

    def _draw(self, logits: np.ndarray) -> int:
        settings = self.sampling
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise QuantkitError("The model's logits are not finite. Its weights are damaged: download them again.")
        if settings.temperature < 1e-6:
            return best
        tokens = np.arange(len(logits))
        if 0 < settings.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -settings.top_k)[-settings.top_k])
        weights = np.exp(
            ((logits[tokens] if len(tokens) < len(logits) else logits) - logits[best]) / settings.temperature
        )
        if settings.min_p:
            weights[weights < settings.min_p] = 0
        if settings.top_p < 1:
            kept = _nucleus(weights, settings.top_p)
            tokens, weights = tokens[kept], weights[kept]
        ends = weights.cumsum(dtype=np.float64)
        return int(tokens[ends.searchsorted(self.random.random() * ends[-1], side="right")])


def _nucleus(weights: np.ndarray, share: float) -> np.ndarray:
    """The fewest tokens that hold `share` of the weight. Only those above a falling floor are sorted."""
    needed = share * weights.sum(dtype=np.float64)
    for floor in (1e-2, 1e-3, 1e-4, 1e-6, 0):
        candidates = np.flatnonzero(weights >= floor)
        if weights[candidates].sum(dtype=np.float64) >= needed:
            break
    ranked = candidates[np.argsort(-weights[candidates], kind="stable")]
    return ranked[: weights[ranked].cumsum(dtype=np.float64).searchsorted(needed) + 1]
