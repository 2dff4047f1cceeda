"""The hyperparameters of a model of attention and feed-forward blocks, read without importing transformers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.architectures.anatomy import Anatomy
from quantkit.architectures.attention import AttentionShape
from quantkit.architectures.blocks import Branch, Part

ROPE_TYPES = ("default", "linear", "llama3", "longrope")
ORIGINAL = "original_max_position_embeddings"
YARN_KEYS = ("rope_theta", "factor", ORIGINAL)
YARN_TURNS = 32, 1  # over the original context: faster frequencies stay as they are, and slower ones are fully scaled
GELUS = ("gelu_pytorch_tanh", "gelu_new")


def _activation(model: Anatomy) -> str:
    # The first Gemma's configs say gelu and mean its approximation.
    return GELUS[0] if (model.kind, model["hidden_act"]) == ("gemma", "gelu") else model["hidden_act"]


def _is_plain_yarn(rope: Mapping[str, Any]) -> bool:
    """As Qwen's model cards give it, with none of its finer settings."""
    numbers = all(type(rope.get(key)) in (int, float) and rope[key] > 1 for key in YARN_KEYS)
    return rope["rope_type"] == "yarn" and numbers and rope.keys() <= {*YARN_KEYS, "rope_type", "type"}


def why_not_llama_shaped(model: Anatomy) -> str | None:
    if model.is_recurrent or model.kind == "jamba":
        return "it has recurrent layers"
    if (activation := _activation(model)) not in (*GELUS, *["silu"] * model.family.gated):
        return f"the activation is {activation}"
    for rope in map(model.rope, (False, True)):
        if rope["rope_type"] not in ROPE_TYPES and (model[ORIGINAL] or not _is_plain_yarn(rope)):
            return f"the RoPE type is {rope['rope_type']}"
    return None


@dataclass(frozen=True)
class Rope:
    settings: Mapping[str, Any]
    dimensions: int
    longest: int

    def plain_frequencies(self) -> np.ndarray:
        return float(self.settings["rope_theta"]) ** -(np.arange(0, self.dimensions, 2) / self.dimensions)

    def frequency_divisors(self) -> np.ndarray:
        """By how much RoPE scaling slows each frequency down."""
        rope, frequencies = self.settings, self.plain_frequencies()
        if rope["rope_type"] == "longrope":
            return np.array(rope["short_factor"])
        if rope["rope_type"] == "yarn":
            places = np.log(rope[ORIGINAL] / (2 * math.pi * np.array(YARN_TURNS))) / math.log(rope["rope_theta"])
            first, last = self.dimensions / 2 * places
            first, last = max(math.floor(first), 0), min(math.ceil(last), self.dimensions - 1)
            kept = 1 - np.clip((np.arange(len(frequencies)) - first) / (last - first or 1e-3), 0, 1)
        elif rope["rope_type"] == "llama3":
            turns = rope[ORIGINAL] * frequencies / (2 * math.pi)
            ramp = max(rope["high_freq_factor"] - rope["low_freq_factor"], 1e-9)  # Llama 4 Scout has none
            kept = np.clip((turns - rope["low_freq_factor"]) / ramp, 0, 1)
        else:
            return np.full_like(frequencies, rope["factor"] if rope["rope_type"] == "linear" else 1)
        return 1 / (kept + (1 - kept) / rope["factor"])

    @property
    def magnitude(self) -> float:
        rope = self.settings
        if rope["rope_type"] != "longrope":
            return 1 + 0.1 * math.log(rope["factor"]) if rope["rope_type"] == "yarn" else 1.0
        original = rope[ORIGINAL]
        factor = max(rope.get("factor") or self.longest / original, 1)
        return rope.get("attention_factor") or math.sqrt(1 + math.log(factor) / math.log(original))


class LlamaShape:
    def __init__(self, model: Anatomy) -> None:
        self.model, attention = model, AttentionShape.read(model)
        self.heads, self.kv_heads, self.head_dim = attention.heads, attention.kv_heads, attention.head_dim
        self.vocabulary, self.hidden = model.size("vocab_size"), model.size("hidden_size")
        self.epsilon, self.gelu = model["rms_norm_eps"], _activation(model) in GELUS
        self.residual_scale = model.declared("residual_multiplier") or 1.0
        self.embedding_scale = model.declared("embedding_multiplier") or 1.0
        self.embedding_scale *= math.sqrt(self.hidden) if model.family.scales_embedding else 1
        self.softcap = model.declared("attn_logit_softcapping") or 0.0

    @property
    def intermediate(self) -> int:
        return (
            4 * self.hidden
            if self.model.kind == "gpt2" and not self.model["intermediate_size"]
            else self.model.size("intermediate_size")
        )

    def attention_scale(self, block: int) -> float:
        model = self.model
        scale = (
            model.declared("attention_multiplier") or (model.declared("query_pre_attn_scalar") or self.head_dim) ** -0.5
        )
        scale = 1.0 if model.declared("scale_attn_weights") is False else scale
        return scale / (block + 1 if model.declared("scale_attn_by_inverse_layer_idx") else 1)

    def window(self, block: int) -> int | None:
        """How many tokens a sliding attention sees."""
        model = self.model
        return (
            model.size("sliding_window")
            if model.declared("sliding_window") and model.family.slides(model, block)
            else None
        )

    def rope(self, block: int) -> Rope | None:
        model = self.model
        if interval := model.declared("no_rope_layer_interval"):
            if not model.listed("no_rope_layers", block, (block + 1) % interval):
                return None
        elif model.family.positions or (
            model.kind == "granitemoehybrid" and model["position_embedding_type"] != "rope"
        ):
            return None
        settings = model.rope(sliding=self.window(block) is not None)
        share = model.declared("partial_rotary_factor") and settings.get(
            "partial_rotary_factor", model["partial_rotary_factor"]
        )
        return Rope(settings, int(self.head_dim * min(max(share or 1, 0), 1)), model.size("max_position_embeddings"))

    def chunk(self, block: int) -> int | None:
        """Attention stays within spans of this many tokens."""
        usual = "chunked_attention" if self.rope(block) else "full_attention"
        if (
            self.model.declared("attention_chunk_size")
            and self.model.listed("layer_types", block, usual) == "chunked_attention"
        ):
            return self.model.size("attention_chunk_size")
        return None

    def width(self, branch: Branch, part: Part) -> int:
        """Of what a feed-forward part's output linear reads."""
        model = self.model
        if branch.routed and part != branch.dense:
            return branch.routed.width
        if model.kind == "granitemoehybrid":
            return model["shared_intermediate_size"] or 1024
        return (not branch.routed and model.declared("intermediate_size_mlp")) or self.intermediate

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """Rows and columns of each of the blocks' linears."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes = {}
        for branch in self.model.branches:
            for part in branch.parts:
                if part.kind == "attention":
                    heights = [queries, keys, keys]
                else:
                    heights = [self.width(branch, part)] * (1 + self.model.family.gated)
                shapes[part.output_linear] = self.hidden, heights[0]
                heights = heights if len(part.inputs) > 1 else [sum(heights)]
                shapes |= {name: (rows, self.hidden) for name, rows in zip(part.input_linears, heights, strict=True)}
            if branch.routed:
                shapes[branch.routed.router_linear] = branch.routed.count, self.hidden
        return shapes
