"""A family's table entry, and what it says of one model's config: the names of its tensors, and its settings."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from quantkit.architectures.blocks import HEAD, TEXT_PREFIX, VISION, Branch, expert_of, is_head, text_settings
from quantkit.errors import QuantkitError
from quantkit.json_kinds import require_kind

Config = Mapping[str, Any]
MOST_PARTS = 2**17  # blocks times experts
SKETCH = {
    "rope_scaling": dict,
    "mlp_only_layers": [int],
    "moe_layers": [int],
}
ROPE_NEEDS = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "longrope": ("original_max_position_embeddings",),
}


@dataclass(frozen=True, eq=False)
class Family:
    defaults: Config
    block: tuple[Branch, ...] | Callable[["Anatomy", int], tuple[Branch, ...]]
    base: str = "model"
    blocks: str = "layers"  # this and the next three lie in `base`
    embedding: str = "embed_tokens"
    positions: str | None = None
    final_norm: str = "norm"
    aliases: Mapping[str, str] = field(default_factory=dict)  # the family's own names for config keys
    transposed: bool = False  # unquantized linears are stored [inputs, outputs]
    stacked: tuple[str, str] | None = None  # the 3-D tensors of all experts' gate and up, and of their down
    input_major: bool = False  # those are [experts, inputs, outputs]
    biased: tuple[str, ...] = ()  # linears that have a bias whatever the config says
    gguf: str | None = None  # llama.cpp's name for the architecture
    # What only the fused step needs to know.
    norm: Literal["rms", "rms + 1", "layer"] = "rms"
    gated: bool = True
    head_norms: bool = False  # each head of the queries and keys is normalised
    scales_embedding: bool = False  # by the root of its width
    interleaved_rope: bool = False
    slides: Callable[["Anatomy", int], bool] = field(default=lambda model, block: True)  # if there is a window


class Anatomy:
    def __init__(self, kind: str, family: Family, config: Config, wrapped: bool) -> None:
        self.kind, self.family, self.wrapped = kind, family, wrapped
        self.settings: dict[str, Any] = text_settings(config) if wrapped else dict(config)
        numbers = {
            key + "!" * ("eps" in key): float for key, own in family.defaults.items() if type(own) in (int, float)
        }
        require_kind({**family.defaults, **self.settings}, numbers | SKETCH, "config.json")
        self.prefix = TEXT_PREFIX * wrapped
        self.base, self.head = self.prefix + family.base, self.prefix + HEAD
        self.block_list, self.embedding, self.final_norm = (
            f"{self.base}.{name}" for name in (family.blocks, family.embedding, family.final_norm)
        )

    def __getitem__(self, key: str) -> Any:
        key = self.family.aliases.get(key, key)
        return self.settings.get(key, self.family.defaults.get(key))

    def declared(self, key: str) -> Any:
        """None unless the family has such a setting: configs carry keys that their model ignores."""
        return self[key] if self.family.aliases.get(key, key) in self.family.defaults else None

    def size(self, key: str) -> int:
        if type(value := self[key]) is not int or value < 1:
            raise QuantkitError(f"config.json needs a positive whole number for {self.family.aliases.get(key, key)}.")
        return value

    def listed(self, key: str, block: int, otherwise: Any) -> Any:
        values = self[key]
        if values and not (isinstance(values, list) and block < len(values)):
            raise QuantkitError(f"config.json's {key} needs an entry for each block.")
        return values[block] if values else otherwise

    @cached_property
    def blocks(self) -> list[list[Branch]]:
        count, own = self.size("num_hidden_layers"), self.family.block
        if count > MOST_PARTS:
            raise QuantkitError(f"config.json names {count:,} blocks, which is more than any model has.")
        blocks = [
            [branch.within(f"{self.block_list}.{block}") for branch in (own(self, block) if callable(own) else own)]
            for block in range(count)
        ]
        routed = [branch.routed for block in blocks for branch in block if branch.routed]
        if sum(own.count for own in routed) > MOST_PARTS or any(own.top_k > own.count for own in routed):
            raise QuantkitError("config.json has more experts than any model, or fewer than each token uses.")
        return blocks

    @property
    def branches(self) -> list[Branch]:
        return [branch for block in self.blocks for branch in block]

    @cached_property
    def linears(self) -> list[str]:
        """Those that can be quantized."""
        return [name for branch in self.branches for part in branch.parts for name in part.linears]

    @property
    def routers(self) -> list[str]:
        return [branch.routed.router_linear for branch in self.branches if branch.routed]

    @property
    def norms(self) -> list[str]:
        attentions = [own.dense.module for own in self.branches if own.dense and own.kind == "attention"]
        heads = [f"{module}.{own}_norm" for module in attentions for own in "qk"] * self.family.head_norms
        return [*(norm for branch in self.branches for norm in branch.norms), *heads, self.final_norm]

    @property
    def is_recurrent(self) -> bool:
        return any(branch.kind == "recurrent" for branch in self.branches)

    @property
    def context(self) -> int:
        """The most tokens that it takes. LongRoPE changes its frequencies past the original length, so that is it."""
        rope = self.rope()
        return int(
            rope["original_max_position_embeddings"]
            if rope["rope_type"] == "longrope"
            else self.size("max_position_embeddings")
        )

    def rope(self, sliding: bool = False) -> dict[str, Any]:
        """Merge the spelling of transformers 4 (`rope_theta`, `rope_scaling`) with that of 5 (`rope_parameters`)."""
        new, old, theta = self["rope_parameters"] or {}, self["rope_scaling"], self["rope_theta"]
        if local_theta := self.declared("rope_local_base_freq"):
            new = new.get("sliding_attention" if sliding else "full_attention") or {}
            old, theta = (None, local_theta) if sliding else (old, theta)
        # A `rope_scaling` added by hand beside `rope_parameters` must not lose the theta there.
        rope = {"rope_theta": new.get("rope_theta") or theta} | dict(old or new)
        rope.setdefault("rope_type", rope.get("type", "default"))
        if self.kind == "phi3" and rope["rope_type"] in ("su", "yarn"):
            rope["rope_type"] = "longrope"
        if rope["rope_type"] == "longrope":
            original = "original_max_position_embeddings"
            rope[original] = self[original] or rope.get(original) or self.size("max_position_embeddings")
        require_kind(rope, {"rope_type!": str, "short_factor": [float], "factor": float}, "config.json's RoPE")
        for key in (*ROPE_NEEDS.get(rope["rope_type"], ()), *["rope_theta"] * ("rope_theta" in self.family.defaults)):
            if type(rope.get(key)) not in (int, float) or not 0 < rope[key] < math.inf:
                raise QuantkitError(f"config.json's RoPE needs a positive number for {key}.")
        return rope

    def has_bias(self, linear: str) -> bool:
        if is_head(linear) or expert_of(linear) is not None or VISION.match(linear):
            return False
        switch = "attention_bias" if ".self_attn." in linear else "mlp_bias" if ".mlp." in linear else ""
        switch = "mamba_proj_bias" if linear.endswith(("in_proj", "out_proj")) else switch
        return linear.endswith(self.family.biased) or bool(switch and self.declared(switch))

    def canonical(self, tensor: str) -> str:
        """A checkpoint saved from the base model lacks its prefix, and transformers 5 nests multimodal ones anew."""
        if not self.wrapped:
            return tensor if tensor.startswith((f"{self.base}.", f"{HEAD}.")) else f"{self.base}.{tensor}"
        if tensor.startswith(f"model.{TEXT_PREFIX}"):
            return f"{self.base}.{tensor.removeprefix(f'model.{TEXT_PREFIX}')}"
        return self.prefix + tensor if tensor.startswith(f"{HEAD}.") else tensor.removeprefix("model.")

    def shaped_logits(self, logits: Any, tanh: Callable[[Any], Any]) -> Any:
        if divisor := self.declared("logits_scaling"):
            logits = logits / divisor
        return cap * tanh(logits / cap) if (cap := self.declared("final_logit_softcapping")) else logits
