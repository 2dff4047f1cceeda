"""Every family, on tiny random models, against transformers."""

import numpy as np
import pytest
import torch

import quantkit
from quantkit import QuantkitError
from quantkit.backends import open_backend
from quantkit.formats.checkpoint import Checkpoint
from quantkit.inference.runner import Context, Runner
from quantkit.pipeline import run
from tests.tiny import make_model, our_logits, random_tokens, relative_error, transformers_logits, write_lines

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 2048}
LONG = {"rope_type": "longrope", "short_factor": [1.5] * 12, "long_factor": [9.0] * 12, "partial_rotary_factor": 0.75}
LLAMA4 = {
    "head_dim": 32,
    "num_local_experts": 4,
    "intermediate_size_mlp": 384,
    "attention_chunk_size": 100,
    "floor_scale": 40,
    "attn_scale": 0.5,
    "no_rope_layer_interval": 2,
}
SCOUT = LLAMA4 | {"rope_parameters": LLAMA3 | {"high_freq_factor": 1.0}}
MAVERICK = LLAMA4 | {"interleave_moe_layer_step": 2, "use_qk_norm": False}
GEMMA = {"head_dim": 64, "sliding_window": 50, "query_pre_attn_scalar": 40}
GEMMA3 = GEMMA | {"sliding_window_pattern": 2}
LOCAL_AND_GLOBAL = {"sliding_attention": {"rope_type": "default", "rope_theta": 100.0}, "full_attention": LINEAR}
QWEN_MOE = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1}
HYBRID = GRANITE | {"shared_intermediate_size": 128, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 32}
JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4, "use_mamba_kernels": False}
# A name, the family, what to change in its config, and whether the fused step runs it.
MODELS = [
    ("llama", "llama", {}, True),
    ("biases and a tied head", "llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, True),
    ("llama3 rope", "llama", {"rope_parameters": LLAMA3}, True),
    ("linear rope", "llama", {"rope_parameters": LINEAR}, True),
    ("odd sizes", "llama", {"hidden_size": 96, "head_dim": 24, "intermediate_size": 160, "vocab_size": 323}, True),
    ("one kv head", "llama", {"num_attention_heads": 32, "num_key_value_heads": 1, "head_dim": 8}, True),
    ("yarn", "llama", {"rope_parameters": YARN}, True),
    ("yarn, tuned", "llama", {"rope_parameters": YARN | {"beta_fast": 8}}, False),
    ("mistral", "mistral", {"sliding_window": 70}, True),
    ("mixtral", "mixtral", {"num_local_experts": 4, "sliding_window": 70}, True),
    ("scout", "llama4", SCOUT, True),
    ("maverick", "llama4_text", MAVERICK, True),
    ("qwen2", "qwen2", {"use_sliding_window": True, "sliding_window": 30, "max_window_layers": 1}, True),
    ("qwen3", "qwen3", {"head_dim": 128}, True),
    ("qwen3-moe", "qwen3_moe", QWEN_MOE | {"mlp_only_layers": [0]}, True),
    ("qwen3-moe, normalised", "qwen3_moe", QWEN_MOE | {"norm_topk_prob": True}, True),
    ("gemma", "gemma", {"head_dim": 64}, True),
    ("gemma2", "gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}, True),
    ("gemma3 text", "gemma3_text", GEMMA3 | {"rope_parameters": LOCAL_AND_GLOBAL}, True),
    ("gemma3", "gemma3", GEMMA3, True),
    ("phi3", "phi3", {"sliding_window": 70}, True),
    ("phi3, longrope", "phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 1024}, True),
    ("granite", "granite", GRANITE | {"attention_bias": True, "mlp_bias": True}, True),
    ("granite hybrid", "granitemoehybrid", HYBRID | {"layer_types": ["linear_attention", "full_attention"]}, False),
    ("granite, attention only", "granitemoehybrid", HYBRID | {"layer_types": ["full_attention"] * 2}, True),
    ("jamba", "jamba", JAMBA, False),
    ("mamba", "mamba", {"tie_word_embeddings": False}, False),
    ("starcoder2", "starcoder2", {"sliding_window": 70}, True),
    ("gpt2", "gpt2", {"scale_attn_by_inverse_layer_idx": True}, True),
]
TOKENS = random_tokens(560)  # more than one step


def usual_error(actual, expected):
    """Of nine tokens in ten: rounding sends a near tie to another expert now and then."""
    return np.quantile(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1), 0.9)


@pytest.mark.parametrize(("family", "changes", "fused"), [pytest.param(*own[1:], id=own[0]) for own in MODELS])
def test_each_family_matches_transformers_before_and_after_quantizing(family, changes, fused, rows, tmp_path):
    model, out = make_model(tmp_path / "model", family, **changes), tmp_path / "out"
    expected = transformers_logits(model, TOKENS)
    assert ("fused" in open_backend(Checkpoint(model), "cpu").kernel) == fused
    assert relative_error(our_logits(model, TOKENS, "reference"), expected) < 1e-4
    assert usual_error(our_logits(model, TOKENS, "cpu"), expected) < 1e-3

    quantkit.quantize(model, out, "int8", held_out_tokens=0)
    assert usual_error(our_logits(out, TOKENS, "cpu"), expected) < 0.04

    text, kls = write_lines(tmp_path / "text.jsonl", [{"input_ids": TOKENS}]), []
    for method in ("rtn", "gptq"):
        quantkit.quantize(model, out, method=method, calibration=rows, held_out_tokens=0)
        kls.append(quantkit.evaluate(out, model, text=text, backend="reference", replies=0).kl)
    assert kls[1] < kls[0]
    rounded = our_logits(out, TOKENS, "reference")
    # int8 inputs, on a narrow model. The tokens after one that went to another expert attend to it.
    assert usual_error(our_logits(out, TOKENS, "cpu"), rounded) < (0.06 if Checkpoint(out).anatomy.routers else 0.04)
    p, q = (own - np.logaddexp.reduce(own, 1, keepdims=True) for own in (expected, rounded))
    assert kls[1] == pytest.approx((np.exp(p) * (p - q)).sum(1).mean(), rel=0.01)
    assert quantkit.load(out).generate("The tide", max_new_tokens=3, ignore_eos=True).new_tokens == 3


@pytest.mark.parametrize("name", ["jamba", "granite hybrid", "scout", "gemma2", "gpt2"])
def test_calibrating_in_bfloat16_is_as_good_as_in_float32(name, rows, tmp_path, monkeypatch):
    """The CPU decides which of them the other tests take."""
    _, family, changes, _ = next(own for own in MODELS if own[0] == name)
    model, kls = make_model(tmp_path / "model", family, **changes), []
    text = write_lines(tmp_path / "text.jsonl", [{"input_ids": TOKENS}])
    for dtype in (torch.float32, torch.bfloat16):
        monkeypatch.setattr(run, "compute_dtype", lambda dtype=dtype: dtype)
        quantkit.quantize(model, tmp_path / "out", calibration=rows, samples=4, seq_len=128, fisher=True, rescale=True)
        kls.append(quantkit.evaluate(tmp_path / "out", model, text=text, replies=0).kl)
    assert kls[1] == pytest.approx(kls[0], rel=0.2)


@pytest.mark.parametrize("name", ["granite hybrid", "jamba", "scout"])
def test_decoding_side_by_side_matches_each_text_read_whole(name, tmp_path):
    _, family, changes, _ = next(own for own in MODELS if own[0] == name)
    model = quantkit.load(make_model(tmp_path, family, **changes), "reference")
    prompts, options = ["The tide came in over the flats " * 9, "herons"], {"max_new_tokens": 6, "ignore_eos": True}
    jobs = [model.job(prompt, options) for prompt in prompts * 2]
    list(model.run(jobs, batch_size=2))
    for job in jobs:
        best = transformers_logits(tmp_path, job.tokens).argmax(1)
        assert job.tokens[job.prompt_tokens :] == best[job.prompt_tokens - 1 : -1].tolist()


def test_a_recurrent_model_refuses_what_would_rewind_it(tiny, tmp_path):
    model = make_model(tmp_path, "mamba")
    with pytest.raises(QuantkitError, match="without recurrent layers"):
        quantkit.load(model, draft=tiny)
    runner, context = Runner(open_backend(Checkpoint(model))), Context()
    runner.extend(context, [1, 2, 3])
    context.length = 2
    with pytest.raises(ValueError, match="cannot go back"):
        runner.extend(context, [4])
