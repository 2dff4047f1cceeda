import numpy as np
import pytest

import quantkit
from quantkit import QuantkitError
from quantkit.backends import open_backend
from quantkit.formats.checkpoint import Checkpoint
from quantkit.inference.runner import Context, Runner, Work
from quantkit.kernels.gpu import why_no_gpu
from tests.tiny import (
    edit_json,
    expanded,
    our_logits,
    random_tokens,
    relative_error,
    replace_tensors,
    tensors_of,
    transformers_logits,
)

TOKENS = random_tokens(600)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_long_prompt_matches_transformers(tiny, backend):
    tokens = random_tokens(4096)
    assert relative_error(our_logits(tiny, tokens, backend)[-600:], transformers_logits(tiny, tokens)[-600:]) < 1e-3


@pytest.mark.parametrize(("backend", "tolerance"), [("cpu", 0), ("reference", 1e-4)])
def test_a_ragged_batch_on_reused_pages_matches_each_sequence_alone(int4, backend, tolerance):
    runner = Runner(open_backend(Checkpoint(int4), backend))
    texts = [random_tokens(length, seed) for seed, length in enumerate((150, 3, 70))]
    alone = [np.concatenate(list(runner.score(text))) for text in texts]
    contexts = [Context() for _ in texts]
    runner.advance(
        [Work(context, text[:cut], 0) for context, text, cut in zip(contexts, texts, (63, 1, 69), strict=True)]
    )
    batch = [
        Work(own, text[own.length :], min(len(text) - own.length, 5)) for own, text in zip(contexts, texts, strict=True)
    ]
    for logits, expected in zip(runner.advance(batch), alone, strict=True):
        assert relative_error(logits, expected[-len(logits) :]) <= tolerance


def test_the_int8_cache_is_half_the_size_and_close_to_the_reference(tiny):
    wide, narrow = (open_backend(Checkpoint(tiny), "cpu", kv_bits=bits).page_bytes for bits in (16, 8))
    assert narrow < 0.55 * wide
    exact, rounded = our_logits(tiny, TOKENS), our_logits(tiny, TOKENS, kv_bits=8)
    assert 1e-3 < relative_error(rounded, exact) < 0.02
    assert relative_error(rounded, our_logits(tiny, TOKENS, "reference", kv_bits=8)) < 0.3 * relative_error(
        rounded, exact
    )


def test_int8_weights_lose_nothing_to_the_cpu_backend(tiny, tmp_path):
    quantkit.quantize(tiny, tmp_path, "int8", held_out_tokens=0)
    original, reference = our_logits(tiny, TOKENS, "reference"), our_logits(tmp_path, TOKENS, "reference")
    assert relative_error(our_logits(tmp_path, TOKENS), reference) < 0.05 * relative_error(reference, original)


def test_activations_past_the_fp16_range_stay_finite(tiny, rows, copy_of, tmp_path):
    model, tensors = copy_of(tiny), tensors_of(tiny)
    for name in ("up_proj", "down_proj"):
        tensors[f"model.layers.0.mlp.{name}.weight"] *= np.array(2048, tensors["lm_head.weight"].dtype)
    replace_tensors(model, tensors)
    out = tmp_path / "out"
    assert quantkit.quantize(model, out, calibration=rows).fallbacks == []
    expected = transformers_logits(model, TOKENS[:50], expanded(out))
    for backend in ("cpu", "reference"):
        assert relative_error(our_logits(out, TOKENS[:50], backend), expected) < 0.05
    assert Checkpoint(out).config["dtype"] == "bfloat16"


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 512}, "config.json implies"),
        ({"num_key_value_heads": 4}, "config.json implies"),
        ({"num_hidden_layers": 3}, "names 3 blocks, and its tensors make 2"),
        ({"num_hidden_layers": 1}, "names 1 blocks"),
        ({"attention_bias": True}, "lacks"),
        ({"model_type": "falcon"}, "'falcon' is not supported"),
    ],
)
def test_a_config_that_does_not_fit_the_tensors_is_refused(int4, copy_of, backend, changes, message):
    folder = copy_of(int4)
    edit_json(folder / "config.json", **changes)
    with pytest.raises(QuantkitError, match=message):
        quantkit.load(folder, backend)


@pytest.mark.skipif(not why_no_gpu(), reason="there is a GPU")
def test_what_needs_a_gpu_says_all_that_is_missing(int4, tiny, tmp_path, monkeypatch, cli):
    with pytest.raises(QuantkitError, match="cuda backend cannot run: it needs an NVIDIA GPU"):
        quantkit.load(int4, "cuda")
    with pytest.raises(QuantkitError, match="--device cuda:1 cannot be used: it needs an NVIDIA GPU"):
        quantkit.quantize(tiny, tmp_path, device="cuda:1")
    assert "Backend: cpu" in (said := cli("generate", int4, "Hi", "--max-new-tokens", 1).err)
    assert "since there is no NVIDIA GPU" in said
    for name in ("PATH", "CUDA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    with pytest.raises(QuantkitError, match=r"NVIDIA GPU.*pip install \".\[exllamav2\]\".*nvcc"):
        quantkit.load(int4, "exllamav2")


def test_the_cpu_backend_does_not_look_for_a_gpu(int4, monkeypatch):
    monkeypatch.setattr("quantkit.backends.why_no_gpu", lambda: pytest.fail("it looked"))
    assert quantkit.load(int4, "cpu").generate("Hi", max_new_tokens=1).backend == "cpu"


def test_a_head_that_is_loaded_in_slices_gives_the_same_logits(int4, monkeypatch):
    expected = our_logits(int4, TOKENS[:9])
    monkeypatch.setattr("quantkit.backends.cpu.HEAD_ROWS", 128)
    assert np.array_equal(our_logits(int4, TOKENS[:9]), expected)


def test_the_reference_gives_the_same_logits_when_the_weights_do_not_fit(int4, monkeypatch):
    expected = our_logits(int4, TOKENS, "reference")
    monkeypatch.setattr("quantkit.backends.modular.available_memory", lambda: 0)
    assert np.array_equal(our_logits(int4, TOKENS, "reference"), expected)
