"""What the JSON files of a checkpoint must hold, as far as quantkit reads them."""

from typing import Any

from quantkit.json_kinds import ANY_KEY

_LAYER = {"bits": float, "act_bits": float}
_GROUP = {"targets!": [str], "weights": {"block_structure": ([int], str)}, "input_activations": dict}
_SECTION: dict[str, Any] = _LAYER | {
    "config_groups": {ANY_KEY: _GROUP},
    "extra_config": {ANY_KEY: _LAYER},
    "sparsity_config": dict,
    "dynamic": {ANY_KEY: (dict, bool)},
    "ignore": [str],
    "modules_to_not_convert": [str],
    "weight_block_size": [int],
}
_QUANTIZATION = _SECTION | {"quantization_config": _SECTION}
_CONFIG: dict[str, Any] = {
    "quantization_config": _QUANTIZATION,
    "compression_config": _QUANTIZATION,
    "rope_parameters": dict.fromkeys(("sliding_attention", "full_attention"), dict),
}
_CONFIG |= dict.fromkeys(("num_attention_heads", "n_head"), int)
_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token"), (str, {"content!": str}))
_TEMPLATE = {"chat_template": (str, [{"name!": str, "template!": str}])}
_SAMPLING = ("temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")

SKETCHES: dict[str, Any] = {
    "config.json": _CONFIG | {"text_config": _CONFIG, "dtype": (str, dict), "torch_dtype": (str, dict)},
    **dict.fromkeys(("quantize_config.json", "quant_config.json", "quantization_config.json"), _QUANTIZATION),
    "generation_config.json": {"top_k": int, **dict.fromkeys(_SAMPLING, float)},
    "chat_template.json": _TEMPLATE,
    "special_tokens_map.json": _TOKENS,
    "tokenizer_config.json": {
        **_TOKENS,
        **_TEMPLATE,
        "added_tokens_decoder": {ANY_KEY: {"content!": str}},
    },
    "quantkit.json": {
        "base_model": str,
        "recipe": dict,
        "calibration_tokens": int,
        "calibration_digests": [str],
        "quality": {"kl!": float, "top1_agreement!": float, "tokens!": int},
    },
}
