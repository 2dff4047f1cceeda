"""Where each model family keeps its blocks and linears. The forward passes come from transformers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from quantkit.errors import QuantkitError


@dataclass(frozen=True)
class Branch:
    """One `residual += module(norm(residual))` of a block. Linears are named relative to the module."""

    norm: str
    module: str
    inputs: tuple[str, ...]  # these read the norm's output, and engines fuse them into one matrix
    output: str  # this writes to the residual
    attends: bool = False

    @property
    def linears(self) -> tuple[str, ...]:
        return (*self.inputs, self.output)


ATTENTION = Branch("input_layernorm", "self_attn", ("q_proj", "k_proj", "v_proj"), "o_proj", attends=True)
GATED_MLP = Branch("post_attention_layernorm", "mlp", ("gate_proj", "up_proj"), "down_proj")
HEAD = "lm_head"


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any] = field(hash=False)  # what transformers assumes where config.json is silent
    branches: tuple[Branch, ...] = (ATTENTION, GATED_MLP)
    base: str = "model"
    blocks: str = "model.layers"
    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    aliases: Mapping[str, str] = field(default_factory=dict, hash=False)  # the family's own names for config keys
    transposed: bool = False  # unquantized linears are stored [inputs, outputs]
    biased: tuple[str, ...] = ()  # linears that have a bias whatever the config says
    head_norms: bool = False  # each head of the queries and keys is normalised
    gguf: str | None = None  # llama.cpp's name for the architecture

    def setting(self, config: Mapping[str, Any], key: str) -> Any:
        key = self.aliases.get(key, key)
        return config.get(key, self.defaults.get(key))

    def size(self, config: Mapping[str, Any], key: str) -> int:
        value = self.setting(config, key)
        if not isinstance(value, int) or value < 1:
            raise QuantkitError(f"config.json needs a positive whole number for {self.aliases.get(key, key)}.")
        return value

    def linears(self, block: int, branch: Branch) -> list[str]:
        return [f"{self.blocks}.{block}.{branch.module}.{linear}" for linear in branch.linears]

    def norms(self, blocks: int) -> list[str]:
        own = [branch.norm for branch in self.branches] + ["self_attn.q_norm", "self_attn.k_norm"] * self.head_norms
        return [*(f"{self.blocks}.{block}.{norm}" for block in range(blocks) for norm in own), self.final_norm]

    def has_bias(self, config: Mapping[str, Any], linear: str) -> bool:
        switch = "mlp_bias" if ".mlp." in linear else "attention_bias"
        return linear.endswith(self.biased) or (linear != HEAD and switch in self.defaults and bool(config.get(switch)))

    def canonical(self, tensor: str) -> str:
        """A checkpoint saved from the base model lacks that model's prefix."""
        return tensor if tensor.startswith((f"{self.base}.", f"{HEAD}.")) else f"{self.base}.{tensor}"


_LLAMA = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "hidden_act": "silu", "rope_theta": 10000.0}
_MISTRAL = _LLAMA | {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
_QWEN = _LLAMA | {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

FAMILIES = {
    "llama": Family(_LLAMA | {"attention_bias": False, "mlp_bias": False}, gguf="llama"),
    "mistral": Family(_MISTRAL, gguf="llama"),
    "qwen2": Family(_QWEN, biased=ATTENTION.inputs, gguf="qwen2"),
    "qwen3": Family(_QWEN | {"head_dim": 128, "attention_bias": False}, head_norms=True, gguf="qwen3"),
    "gpt2": Family(
        {"n_positions": 1024, "n_layer": 12, "n_head": 12, "n_embd": 768, "tie_word_embeddings": True},
        (Branch("ln_1", "attn", ("c_attn",), "c_proj", attends=True), Branch("ln_2", "mlp", ("c_fc",), "c_proj")),
        base="transformer",
        blocks="transformer.h",
        embedding="transformer.wte",
        final_norm="transformer.ln_f",
        aliases={
            "max_position_embeddings": "n_positions",
            "num_hidden_layers": "n_layer",
            "num_attention_heads": "n_head",
            "hidden_size": "n_embd",
        },
        transposed=True,
        biased=("c_attn", "c_fc", "c_proj"),
    ),
}


def family_of(config: Mapping[str, Any]) -> Family:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise QuantkitError(f"Model type {kind!r} is not supported. quantkit runs: {', '.join(FAMILIES)}.")
    return FAMILIES[kind]


def block_of(name: str) -> int | None:
    """The index of the block that a tensor or module belongs to, in any family."""
    found = re.search(r"(?:^|\.)(?:layers|h)\.(\d+)\.", name)
    return int(found[1]) if found else None
