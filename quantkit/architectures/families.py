"""Where each model family keeps its blocks and linears. The forward passes come from transformers."""

from dataclasses import replace

from quantkit.architectures.anatomy import Anatomy, Config, Family
from quantkit.architectures.blocks import Branch, Part, Routed
from quantkit.errors import QuantkitError

ATTENTION = Branch("input_layernorm", Part("self_attn", ("q_proj", "k_proj", "v_proj"), "o_proj", "attention"))
GATED = Part("mlp", ("gate_proj", "up_proj"), "down_proj")
MLP = Branch("post_attention_layernorm", GATED)
MAMBA = Part("mamba", ("in_proj",), "out_proj", "recurrent")
SANDWICHED = (
    replace(ATTENTION, post_norm="post_attention_layernorm"),
    Branch("pre_feedforward_layernorm", GATED, post_norm="post_feedforward_layernorm"),
)


def _routed(model: Anatomy, routed: Routed, count: str, width: str = "intermediate_size") -> Routed:
    return replace(routed, count=model.size(count), top_k=model.size("num_experts_per_tok"), width=model.size(width))


def _mixtral(model: Anatomy, block: int) -> tuple[Branch, ...]:
    routed = Routed("block_sparse_moe", "gate", ("w1", "w3", "w2"), stands_for="mlp")
    return ATTENTION, Branch(MLP.norm, None, _routed(model, routed, "num_local_experts"))


def _qwen3_moe(model: Anatomy, block: int) -> tuple[Branch, ...]:
    if block in (model["mlp_only_layers"] or ()) or (block + 1) % model.size("decoder_sparse_step"):
        return ATTENTION, MLP
    routed = Routed("mlp", "gate", scores="softmax of chosen" if model["norm_topk_prob"] else "softmax")
    count = "num_local_experts" if model["num_local_experts"] else "num_experts"
    return ATTENTION, Branch(MLP.norm, None, _routed(model, routed, count, "moe_intermediate_size"))


def _llama4(model: Anatomy, block: int) -> tuple[Branch, ...]:
    listed = model["moe_layers"]
    if (block + 1) % model.size("interleave_moe_layer_step") if listed is None else block not in listed:
        return ATTENTION, Branch(MLP.norm, replace(GATED, module="feed_forward"))
    routed = _routed(model, Routed("feed_forward", "router", scores="sigmoid"), "num_local_experts")
    return ATTENTION, Branch(MLP.norm, replace(GATED, module="feed_forward.shared_expert"), routed)


def _jamba(model: Anatomy, block: int) -> tuple[Branch, ...]:
    attends = block % model.size("attn_layer_period") == model["attn_layer_offset"]
    mixer = ATTENTION if attends else Branch(ATTENTION.norm, MAMBA)
    if model["num_experts"] == 1 or block % model.size("expert_layer_period") != model["expert_layer_offset"]:
        return mixer, Branch("pre_ff_layernorm", replace(GATED, module="feed_forward"))
    routed = _routed(model, Routed("feed_forward", "router", scores="softmax"), "num_experts")
    return mixer, Branch("pre_ff_layernorm", None, routed)


def _granite_hybrid(model: Anatomy, block: int) -> tuple[Branch, ...]:
    attends = model.listed("layer_types", block, "mamba") in ("attention", "full_attention")
    routed = Routed("block_sparse_moe", "router.layer")
    return ATTENTION if attends else Branch(ATTENTION.norm, MAMBA), Branch(
        MLP.norm,
        Part("shared_mlp", ("input_linear",), "output_linear"),
        _routed(model, routed, "num_local_experts") if model["num_local_experts"] else None,
    )


def _listed_or(model: Anatomy, block: int, otherwise: bool) -> bool:
    return model.listed("layer_types", block, "sliding_attention" * otherwise) == "sliding_attention"


def _qwen_slides(model: Anatomy, block: int) -> bool:
    return bool(model["use_sliding_window"]) and _listed_or(model, block, block >= model["max_window_layers"])


# What transformers assumes where config.json is silent. A key that a family does not list here changes nothing in it.
_LLAMA = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "hidden_act": "silu", "rope_theta": 10000.0}
_BIASES = {"attention_bias": False, "mlp_bias": False}
_MISTRAL = _LLAMA | {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
_QWEN = _LLAMA | {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_MIXTRAL = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None, "num_experts_per_tok": 2}
_QWEN_MOE = {"num_key_value_heads": 4, "attention_bias": False, "decoder_sparse_step": 1, "num_experts_per_tok": 8}
_LLAMA4 = _LLAMA | {
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "attention_bias": False,
    "num_local_experts": 16,
    "num_experts_per_tok": 1,
    "interleave_moe_layer_step": 1,
    "intermediate_size_mlp": 16384,
    "use_qk_norm": True,
    "no_rope_layer_interval": 4,
    "attention_chunk_size": 8192,
    "attn_temperature_tuning": True,
    "floor_scale": 8192,
    "attn_scale": 0.1,
}
_GEMMA = _LLAMA | {
    "max_position_embeddings": 8192,
    "hidden_act": "gelu_pytorch_tanh",
    "num_key_value_heads": 16,
    "head_dim": 256,
    "attention_bias": False,
    "tie_word_embeddings": True,
}
_GEMMA2 = _GEMMA | {
    "hidden_activation": "gelu_pytorch_tanh",
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "final_logit_softcapping": None,
}
_GEMMA3 = {
    "max_position_embeddings": 131072,
    "num_attention_heads": 8,
    "vocab_size": 262208,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_GRANITE = dict.fromkeys(("embedding_multiplier", "logits_scaling", "residual_multiplier", "attention_multiplier"), 1.0)
_JAMBA = {
    "mamba_proj_bias": False,
    "max_position_embeddings": 262144,
    "hidden_act": "silu",
    "num_key_value_heads": 8,
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "expert_layer_period": 2,
    "expert_layer_offset": 1,
    "attn_layer_period": 8,
    "attn_layer_offset": 4,
}
_GPT2 = {"n_positions": 1024, "n_layer": 12, "n_head": 12, "n_embd": 768, "layer_norm_epsilon": 1e-5}
_USUAL = ATTENTION, MLP
_PLAIN = Part("mlp", ("c_fc",), "c_proj")

FAMILIES = {
    "llama": Family(_LLAMA | _BIASES, _USUAL, gguf="llama"),
    "mistral": Family(_MISTRAL, _USUAL, gguf="llama"),
    "mixtral": Family(_MISTRAL | _MIXTRAL | {"num_local_experts": 8}, _mixtral),
    "llama4_text": Family(
        _LLAMA4, _llama4, interleaved_rope=True, stacked=("experts.gate_up_proj", "experts.down_proj"), input_major=True
    ),
    "qwen2": Family(_QWEN, _USUAL, biased=("q_proj", "k_proj", "v_proj"), slides=_qwen_slides, gguf="qwen2"),
    "qwen3": Family(
        _QWEN | {"head_dim": 128, "attention_bias": False}, _USUAL, head_norms=True, slides=_qwen_slides, gguf="qwen3"
    ),
    "qwen3_moe": Family(
        _QWEN | _QWEN_MOE, _qwen3_moe, head_norms=True, slides=lambda model, _: bool(model["use_sliding_window"])
    ),
    "gemma": Family(_GEMMA, _USUAL, norm="rms + 1", scales_embedding=True),
    "gemma2": Family(
        _GEMMA2 | {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0},
        SANDWICHED,
        aliases={"hidden_act": "hidden_activation"},
        norm="rms + 1",
        scales_embedding=True,
        slides=lambda model, block: _listed_or(model, block, block % 2 == 0),
    ),
    "gemma3_text": Family(
        _GEMMA2 | _GEMMA3,
        SANDWICHED,
        aliases={"hidden_act": "hidden_activation"},
        norm="rms + 1",
        scales_embedding=True,
        head_norms=True,
        slides=lambda model, block: _listed_or(model, block, bool((block + 1) % model.size("sliding_window_pattern"))),
    ),
    "phi3": Family(
        _LLAMA
        | {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "sliding_window": None, "partial_rotary_factor": 1},
        (
            Branch(ATTENTION.norm, Part("self_attn", ("qkv_proj",), "o_proj", "attention")),
            Branch(MLP.norm, Part("mlp", ("gate_up_proj",), "down_proj")),
        ),
    ),
    "granite": Family(_LLAMA | _BIASES | _GRANITE, _USUAL),
    "granitemoehybrid": Family(
        _LLAMA
        | _GRANITE
        | {"attention_bias": False, "num_local_experts": 8, "num_experts_per_tok": 2, "mamba_proj_bias": False},
        _granite_hybrid,
        stacked=("input_linear.weight", "output_linear.weight"),
    ),
    "jamba": Family(_JAMBA, _jamba, final_norm="final_layernorm"),
    "mamba": Family(
        {"max_position_embeddings": 2**20, "tie_word_embeddings": True, "use_bias": False},
        (Branch("norm", replace(MAMBA, module="mixer")),),
        base="backbone",
        embedding="embeddings",
        final_norm="norm_f",
        aliases={"mamba_proj_bias": "use_bias"},
    ),
    "starcoder2": Family(
        {
            "max_position_embeddings": 4096,
            "norm_epsilon": 1e-5,
            "hidden_act": "gelu_pytorch_tanh",
            "rope_theta": 10000.0,
            "num_key_value_heads": 2,
            "sliding_window": None,
            "use_bias": True,
            "tie_word_embeddings": True,
        },
        (ATTENTION, Branch(MLP.norm, _PLAIN)),
        aliases={"rms_norm_eps": "norm_epsilon", "attention_bias": "use_bias", "mlp_bias": "use_bias"},
        norm="layer",
        gated=False,
    ),
    "gpt2": Family(
        _GPT2
        | {
            "activation_function": "gelu_new",
            "tie_word_embeddings": True,
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
        },
        (Branch("ln_1", Part("attn", ("c_attn",), "c_proj", "attention")), Branch("ln_2", _PLAIN)),
        base="transformer",
        blocks="h",
        embedding="wte",
        positions="wpe",
        final_norm="ln_f",
        aliases={
            "max_position_embeddings": "n_positions",
            "num_hidden_layers": "n_layer",
            "num_attention_heads": "n_head",
            "hidden_size": "n_embd",
            "intermediate_size": "n_inner",
            "rms_norm_eps": "layer_norm_epsilon",
            "hidden_act": "activation_function",
        },
        norm="layer",
        gated=False,
        transposed=True,
        biased=("c_attn", "c_fc", "c_proj"),
    ),
}
MULTIMODAL = {"llama4": "llama4_text", "gemma3": "gemma3_text"}
"""Their text models run. Their vision towers are carried along untouched."""


def known_anatomy(config: Config) -> Anatomy | None:
    kind = str(config.get("model_type"))
    text = MULTIMODAL.get(kind, kind)
    return Anatomy(text, FAMILIES[text], config, wrapped=kind in MULTIMODAL) if text in FAMILIES else None


def anatomy_of(config: Config) -> Anatomy:
    if (anatomy := known_anatomy(config)) is None:
        names = ", ".join([*FAMILIES, *MULTIMODAL])
        raise QuantkitError(f"Model type {config.get('model_type')!r} is not supported. quantkit runs: {names}.")
    return anatomy
