"""What a caller can ask of a reply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypedDict

from quantkit.errors import QuantkitError, require_at_least, require_choice
from quantkit.inference.sampling import Sampling

NEW_TOKENS = 512


class Options(TypedDict, total=False):
    """Sampling settings that are left out, or None, come from the model's generation config."""

    raw: bool
    system: str | None
    tools: list[Any] | None
    json_schema: Mapping[str, Any] | None
    max_new_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    seed: int | None
    ignore_eos: bool
    speculation: bool


@dataclass(frozen=True)
class Settings:
    sampling: Sampling
    stops: list[str]
    new_tokens: int

    @classmethod
    def checked(cls, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> "Settings":
        for key in given:
            require_choice("option", key, list(Options.__annotations__))
        sampling = Sampling.over(
            {**defaults, "logit_bias": None}, **{own.name: given.get(own.name) for own in fields(Sampling)}
        )
        require_at_least("--max-new-tokens", given.get("max_new_tokens"), 1)
        require_at_least("--seed", given.get("seed"), 0)
        stop = given.get("stop")
        stops = [stop] if isinstance(stop, str) else list(stop or ())
        if "" in stops:
            raise QuantkitError("--stop needs some text: an empty one would end every reply at once.")
        return cls(sampling, stops, given.get("max_new_tokens") or NEW_TOKENS)
