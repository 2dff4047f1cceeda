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


PRESETS = {
    "smollm2-135m": Preset("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "smollm2-360m": Preset("HuggingFaceTB/SmolLM2-360M-Instruct"),
    "smollm2-1.7b": Preset("HuggingFaceTB/SmolLM2-1.7B-Instruct"),
    "llama-3.1-8b": Preset("meta-llama/Llama-3.1-8B-Instruct", _llama3(4096, 14336, 32, 32)),
    "llama-3.3-70b": Preset("meta-llama/Llama-3.3-70B-Instruct", _llama3(8192, 28672, 80, 64)),
}


def find_preset(name: object) -> Preset | None:
    """By its short name or its Hub id."""
    return next((own for short, own in PRESETS.items() if name in (short, own.hub_id)), None)
