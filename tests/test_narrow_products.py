"""Calibration's arithmetic in bfloat16, which any CPU can emulate."""

import pytest
import torch

from quantkit.architectures import causal
from quantkit.architectures.causal import Reach, causal_attention
from quantkit.architectures.modules import PlainLinear
from quantkit.pipeline import statistics
from tests.tiny import relative_error


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("reach", [Reach(), Reach(0.3, window=50), Reach(chunk=100), Reach(softcap=2.0)], ids=str)
@pytest.mark.parametrize("tokens", [1, 128, 301])
def test_attention_by_products_matches_float32(reach, tokens, monkeypatch):
    monkeypatch.setattr(causal, "bfloat16_without_amx", lambda: True)
    q, k, v = random(6, tokens, 24), random(2, tokens, 24), random(2, tokens, 32)[..., :24]
    k = k + (0 if reach.softcap else 20)  # real keys share a large offset
    narrow = causal_attention(q, k, v.bfloat16(), reach).float()
    assert relative_error(narrow.numpy(), causal_attention(q, k, v, reach).numpy()) < 0.02


def test_uneven_rows_give_onednn_few_shapes(monkeypatch):
    linear, shapes, multiply = (
        PlainLinear(random(16, 32).numpy(), None, torch.bfloat16),
        set(),
        torch.nn.functional.linear,
    )
    monkeypatch.setattr("torch.nn.functional.linear", lambda x, *rest: shapes.add(x.shape) or multiply(x, *rest))
    for tokens in range(1, 129):
        x = random(1, tokens, 32)
        assert relative_error(linear(x).float().numpy(), (x @ random(16, 32).T).numpy()) < 0.02
    assert len(shapes) == 2


def test_the_rounding_of_moments_does_not_add_up(monkeypatch):
    monkeypatch.setattr(statistics, "PRODUCT_NUMBERS", 2**14)
    x, y, moments = random(6400, 300), random(6400, 70), statistics.Moments(300, 70, torch.bfloat16)
    for own in zip(x.split(50), y.split(50), strict=True):
        moments.add(*own)
    hessian, cross = moments.totals()
    assert relative_error(hessian.numpy(), (x.T @ x).numpy()) < 0.002
    assert relative_error(cross.numpy(), (y.T @ x).numpy()) < 0.005


def test_quick_products_keep_the_precision_of_float32():
    a, b = random(128, 512), random(512, 64)
    with statistics.quick_float32_products():
        assert relative_error((a @ b).numpy(), (a.double() @ b.double()).numpy()) < 1e-5
