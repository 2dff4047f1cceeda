"""Short names for well-known models. Those with their published sizes can be planned for with no download."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Preset:
    hub_id: str
    config: dict[str, Any] | None = None


def _llama3(hidden: int, intermediate: int, blocks: int, heads: int) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": blocks,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }


def _llama4(**text: Any) -> dict[str, Any]:
    sizes = {
        "hidden_size": 5120,
        "intermediate_size": 8192,
        "intermediate_size_mlp": 16384,
        "num_hidden_layers": 48,
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 202048,
        "num_experts_per_tok": 1,
        "attention_chunk_size": 8192,
        "rope_theta": 500000.0,
    }
    vision = {"hidden_size": 1408, "image_size": 336, "vision_output_dim": 4096}
    return {
        "architectures": ["Llama4ForConditionalGeneration"],
        "model_type": "llama4",
        "text_config": {"model_type": "llama4_text", **sizes, **text},
        "vision_config": {"model_type": "llama4_vision_model", **vision},
        "torch_dtype": "bfloat16",
    }


_SCOUT_ROPE = {
    "rope_type": "llama3",
    "factor": 16.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 1.0,
    "original_max_position_embeddings": 8192,
}
PRESETS = {
    "smollm2-135m": Preset("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "smollm2-360m": Preset("HuggingFaceTB/SmolLM2-360M-Instruct"),
    "smollm2-1.7b": Preset("HuggingFaceTB/SmolLM2-1.7B-Instruct"),
    "llama-3.1-8b": Preset("meta-llama/Llama-3.1-8B-Instruct", _llama3(4096, 14336, 32, 32)),
    "llama-3.3-70b": Preset("meta-llama/Llama-3.3-70B-Instruct", _llama3(8192, 28672, 80, 64)),
    "llama-4-scout": Preset(
        "meta-llama/Llama-4-Scout-17B-16E-Instruct",
        _llama4(num_local_experts=16, max_position_embeddings=10485760, rope_scaling=_SCOUT_ROPE),
    ),
    "llama-4-maverick": Preset(
        "meta-llama/Llama-4-Maverick-17B-128E-Instruct",
        _llama4(num_local_experts=128, interleave_moe_layer_step=2, use_qk_norm=False, max_position_embeddings=2**20),
    ),
}


def find_preset(name: object) -> Preset | None:
    """By its short name or its Hub id."""
    return next((own for short, own in PRESETS.items() if name in (short, own.hub_id)), None)
