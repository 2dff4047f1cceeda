"""The sizes that decide a model's KV cache, and how its heads can be shared among devices."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from quantkit.architectures.families import family_of


@dataclass(frozen=True)
class AttentionShape:
    blocks: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "AttentionShape":
        family = family_of(config)
        keys = "num_hidden_layers", "num_attention_heads", "hidden_size", "max_position_embeddings"
        blocks, heads, hidden, context = (family.size(config, key) for key in keys)
        kv_heads, head_dim = (family.setting(config, key) for key in ("num_key_value_heads", "head_dim"))
        return cls(blocks, heads, kv_heads or heads, head_dim or hidden // heads, context)

    def cache_bytes(self, tokens: int, bits: int) -> int:
        return 2 * self.blocks * self.kv_heads * self.head_dim * tokens * bits // 8

    def splits_over(self, ranks: int) -> bool:
        return shares_heads(self.heads, self.kv_heads, ranks)


def shares_heads(heads: int, kv_heads: int, ranks: int) -> bool:
    return heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)
