"""The hyperparameters of a Llama-shaped model, read without importing transformers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.architectures.families import ATTENTION, GATED_MLP, family_of
from quantkit.errors import QuantkitError

ROPE_TYPES = ("default", "linear", "llama3")
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def rope_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the spelling of transformers 4 (`rope_theta`, `rope_scaling`) with that of 5 (`rope_parameters`)."""
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    # A `rope_scaling` added by hand beside `rope_parameters` must not lose the theta there.
    theta = (config.get("rope_parameters") or {}).get("rope_theta") or family_of(config).setting(config, "rope_theta")
    rope.setdefault("rope_theta", theta)
    rope.setdefault("rope_type", rope.get("type", "default"))
    return rope


def why_not_llama_shaped(config: Mapping[str, Any]) -> str | None:
    family = family_of(config)
    if family.branches != (ATTENTION, GATED_MLP):
        return f"{config['model_type']} is not Llama-shaped"
    if (activation := family.setting(config, "hidden_act")) != "silu":
        return f"the activation is {activation}"
    if (kind := rope_parameters(config)["rope_type"]) not in ROPE_TYPES:
        return f"the RoPE type is {kind}"
    return None


@dataclass(frozen=True)
class LlamaShape:
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    rope: Mapping[str, Any]
    windows: tuple[int | None, ...]  # per block, how many tokens a sliding attention sees

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "LlamaShape":
        family = family_of(config)
        for key in SIZES:
            if not isinstance(config.get(key), int) or config[key] < 1:
                raise QuantkitError(f"config.json needs a positive whole number for {key}.")
        vocabulary, hidden, intermediate, blocks, heads = (config[key] for key in SIZES)
        kv_heads = family.setting(config, "num_key_value_heads") or heads
        if heads % kv_heads:
            raise QuantkitError(f"config.json's {heads} attention heads cannot share {kv_heads} key-value heads.")
        window = family.setting(config, "sliding_window") if "sliding_window" in family.defaults else None
        slides = [True] * blocks
        if "use_sliding_window" in family.defaults:
            window = window if family.setting(config, "use_sliding_window") else None
            slides = [block >= family.setting(config, "max_window_layers") for block in range(blocks)]
            if kinds := config.get("layer_types"):
                slides = [kind == "sliding_attention" for kind in kinds]
        return cls(
            vocabulary,
            hidden,
            intermediate,
            heads,
            kv_heads,
            head_dim=family.setting(config, "head_dim") or hidden // heads,
            epsilon=family.setting(config, "rms_norm_eps"),
            rope=rope_parameters(config),
            windows=tuple(window if sliding else None for sliding in slides[:blocks]),
        )

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """Rows and columns of a block's linears, by their names within the block."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            "self_attn.q_proj": (queries, self.hidden),
            "self_attn.k_proj": (keys, self.hidden),
            "self_attn.v_proj": (keys, self.hidden),
            "self_attn.o_proj": (self.hidden, queries),
            "mlp.gate_proj": (self.intermediate, self.hidden),
            "mlp.up_proj": (self.intermediate, self.hidden),
            "mlp.down_proj": (self.hidden, self.intermediate),
        }

    def plain_frequencies(self) -> np.ndarray:
        return float(self.rope["rope_theta"]) ** -(np.arange(0, self.head_dim, 2) / self.head_dim)

    def frequency_divisors(self) -> np.ndarray:
        """By how much RoPE scaling slows each frequency down."""
        rope, frequencies = self.rope, self.plain_frequencies()
        if rope["rope_type"] != "llama3":
            return np.full_like(frequencies, rope["factor"] if rope["rope_type"] == "linear" else 1)
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
        return 1 / (kept + (1 - kept) / rope["factor"])
