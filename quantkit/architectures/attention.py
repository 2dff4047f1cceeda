"""The sizes that decide a model's KV cache, and how its heads can be shared among devices."""

from dataclasses import dataclass

import numpy as np

from quantkit.architectures.anatomy import Anatomy
from quantkit.errors import QuantkitError


@dataclass(frozen=True)
class AttentionShape:
    blocks: int  # that attend
    heads: int
    kv_heads: int
    head_dim: int

    @classmethod
    def read(cls, model: Anatomy) -> "AttentionShape":
        if not (blocks := sum(branch.kind == "attention" for branch in model.branches)):
            return cls(0, 1, 1, 1)
        heads = model.size("num_attention_heads")
        kv_heads = model.size("num_key_value_heads") if model["num_key_value_heads"] else heads
        if heads % kv_heads:
            raise QuantkitError(f"config.json's {heads} attention heads cannot share {kv_heads} key-value heads.")
        head_dim = model.size("head_dim") if model["head_dim"] else model.size("hidden_size") // heads
        return cls(blocks, heads, kv_heads, head_dim)

    def cache_bytes(self, tokens: int, bits: int) -> int:
        return 2 * self.blocks * self.kv_heads * self.head_dim * tokens * bits // 8

    def splits_over(self, ranks: int) -> bool:
        return not self.blocks or shares_heads(self.heads, self.kv_heads, ranks)


def shares_heads(heads: int, kv_heads: int, ranks: int) -> bool:
    return heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)


def query_temperatures(model: Anatomy, positions: np.ndarray) -> np.ndarray:
    """Llama 4 sharpens attention far into a text, in the layers that have no rotary positions."""
    if not model.declared("attn_temperature_tuning"):
        return np.ones(len(positions), np.float32)
    return (np.log1p((positions + 1) // model["floor_scale"]) * model["attn_scale"] + 1).astype(np.float32)
