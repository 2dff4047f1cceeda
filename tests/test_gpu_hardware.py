"""What only a GPU can show."""

import numpy as np
import pytest
import torch

import quantkit
from quantkit.backends import why_unavailable
from quantkit.backends.self_test import random_weight, run_self_test
from quantkit.weights import Scheme
from tests.gpu import DEVICE, NO_GPU
from tests.test_families import MODELS
from tests.tiny import (
    make_model,
    our_logits,
    random_tokens,
    relative_error,
    replace_tensors,
    tensors_of,
    write_lines,
)

# isort: split
from quantkit.backends import gpu
from quantkit.kernels.gpu.matmul import Packed
from quantkit.kernels.gpu.torch_int4 import TorchInt4

pytestmark = pytest.mark.skipif(bool(NO_GPU), reason=f"cuda cannot run: {NO_GPU}")
NO_EXLLAMAV2 = why_unavailable("exllamav2")
BACKENDS = ["cuda", pytest.param("exllamav2", marks=pytest.mark.skipif(bool(NO_EXLLAMAV2), reason=str(NO_EXLLAMAV2)))]


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_self_test_passes(backend):
    trials = [own for own in run_self_test([backend]) if own.backend == backend]
    assert trials
    assert [own for own in trials if not own.passed] == []


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_long_prompt_matches_the_reference(int4, backend):
    tokens = random_tokens(4096)
    assert relative_error(our_logits(int4, tokens, backend), our_logits(int4, tokens, "reference")) < 0.03


@pytest.mark.parametrize("backend", BACKENDS)
def test_activations_past_the_fp16_range_stay_finite(tiny, copy_of, tmp_path, backend):
    model, tensors, tokens = copy_of(tiny), tensors_of(tiny), random_tokens(40)
    for name in ("up_proj", "down_proj"):
        tensors[f"model.layers.0.mlp.{name}.weight"] *= np.array(2048, tensors["lm_head.weight"].dtype)
    replace_tensors(model, tensors)
    quantkit.quantize(model, out := tmp_path / "out", method="rtn", held_out_tokens=0)
    assert relative_error(our_logits(out, tokens, backend), our_logits(out, tokens, "reference")) < 0.05


@pytest.mark.parametrize("rows", [1, 32, 33])
def test_torchs_kernel_matches_the_expanded_weights(rows):
    weight = random_weight(Scheme(4, 128, symmetric=False), 64, 1152, np.random.default_rng(0))
    x = torch.randn(rows, 1152, generator=torch.Generator().manual_seed(0)).bfloat16()
    actual = TorchInt4(weight, Packed.of(weight, DEVICE))(x.to(DEVICE)).float().cpu().numpy()
    assert relative_error(actual, x.float().numpy() @ weight.dequantize().T) < 0.01


def test_auto_decodes_in_graphs_what_it_would_without(int4):
    texts = []
    for replays in (True, False):
        model = quantkit.load(int4)
        (stage,) = model.runner.backend.stages
        stage.replays = replays
        texts.append(model.generate(["The tide", "herons"], max_new_tokens=80, ignore_eos=True)[0].text)
        assert bool(stage.graphs) == replays
    assert texts[0] == texts[1]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_a_model_too_large_for_one_gpu_takes_two(int4, monkeypatch):
    expected = our_logits(int4, random_tokens(70), "cuda")
    monkeypatch.setattr(gpu, "_placed", lambda _: {0: range(1), 1: range(1, 2)})
    assert relative_error(our_logits(int4, random_tokens(70), "cuda"), expected) < 1e-3


@pytest.mark.parametrize(
    ("name", "options"),
    [("llama", {}), ("llama", {"target_bits": 5.5, "fisher": True, "rescale": True}), ("scout", {}), ("jamba", {})],
)
def test_quantizing_on_the_gpu_is_as_good_as_on_the_cpu(name, options, rows, tmp_path):
    _, family, changes, _ = next(own for own in MODELS if own[0] == name)
    model, kls = make_model(tmp_path / "model", family, **changes), []
    text = write_lines(tmp_path / "text.jsonl", [{"input_ids": random_tokens(2000)}])
    for device in ("cpu", "cuda"):
        assert quantkit.quantize(model, tmp_path / device, calibration=rows, device=device, **options).fallbacks == []
        kls.append(quantkit.evaluate(tmp_path / device, model, text=text, backend="reference", replies=0).kl)
    assert kls[1] < 1.15 * kls[0]
