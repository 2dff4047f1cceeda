import numpy as np
import pytest
import torch

from quantkit.kernels.program import Workers
from quantkit.kernels.rounding import round_group
from quantkit.methods.gptq import Statistics, solve
from quantkit.methods.rtn import round_to_nearest
from quantkit.pipeline.statistics import Moments
from quantkit.weights import BFLOAT16, Scheme

SCHEMES = [Scheme(bits, group, symmetric) for bits in (4, 8) for group in (32, -1) for symmetric in (True, False)]


@pytest.fixture
def layer():
    """Weights, and inputs that are correlated as real ones are."""
    torch.manual_seed(0)
    mixing = torch.randn(320, 320) * torch.logspace(0, -1.5, 320)[:, None]
    return torch.randn(48, 320) * 0.05, torch.randn(2000, 320) @ mixing


def gptq(weight, x, scheme, drift=None, positive=False, metric=None):
    statistics = Statistics(x.T @ x, torch.zeros_like(weight) if drift is None else drift, 10**6, metric)
    return solve(weight, statistics, scheme, positive, Workers(2))


def loss(result, x, wanted):
    return (x @ torch.from_numpy(result.dequantize()).T - wanted).square().mean().item()


def test_the_rounding_kernel_matches_a_plain_loop():
    random = np.random.default_rng(0)
    x = random.normal(size=(100, 24))
    factor, target = np.linalg.cholesky(x.T @ x), random.normal(size=(5, 24))
    scales, zeros = random.uniform(0.2, 0.5, (5, 32)), random.integers(6, 10, (5, 32)).astype(float)
    codes, errors = np.zeros((5, 32, 24)), np.zeros((5, 32, 24))
    for j in reversed(range(24)):
        value = target[:, j, None] + errors @ factor[:, j] / factor[j, j]
        codes[..., j] = np.clip(np.rint(value / scales) + zeros, 0, 15)
        errors[..., j] = target[:, j, None] - (codes[..., j] - zeros) * scales
    best = np.square(errors @ factor).sum(-1).argmin(1)
    found, choice = round_group(target, factor, scales, zeros, 15, Workers(2))
    assert choice.tolist() == best.tolist()
    assert np.array_equal(found, codes[np.arange(5), best])


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_gptq_errs_far_less_than_plain_rounding(layer, scheme):
    weight, x = layer
    assert loss(gptq(weight, x, scheme), x, x @ weight.T) < 0.6 * loss(
        round_to_nearest(weight, scheme), x, x @ weight.T
    )


@pytest.mark.parametrize("scheme", [Scheme(4, 32), Scheme(4, -1, symmetric=False)], ids=str)
def test_rows_pass_their_errors_on_under_an_output_metric(layer, scheme):
    weight, x = layer
    readers = torch.randn(2, 24, 3)  # each block of 24 outputs is read in only three directions

    def seen(result):
        errors = x @ (torch.from_numpy(result.dequantize()) - weight).T
        return (errors.unflatten(1, (2, 24)).transpose(0, 1) @ readers).square().mean()

    assert seen(gptq(weight, x, scheme, metric=readers @ readers.mT)) < 0.6 * seen(gptq(weight, x, scheme))
    unread = gptq(weight, x, scheme, metric=torch.zeros(2, 24, 24))
    assert np.array_equal(unread.dequantize(), gptq(weight, x, scheme).dequantize())


def test_few_tokens_are_not_overfitted():
    torch.manual_seed(0)
    weight, x, scheme = torch.randn(48, 320), torch.randn(2200, 320), Scheme(4, 32)
    few, unseen = x[:200], x[200:]
    damped = solve(weight, Statistics(few.T @ few, torch.zeros(48, 320), 200), scheme, False, Workers(2))
    assert loss(damped, unseen, unseen @ weight.T) < 0.6 * loss(gptq(weight, few, scheme), unseen, unseen @ weight.T)


def test_the_correction_undoes_an_error_in_the_inputs(layer):
    weight, x = layer
    shrunk, wanted, scheme = 0.8 * x, x @ weight.T, Scheme(4, 32)
    drift = weight @ (x - shrunk).T @ shrunk
    assert loss(gptq(weight, shrunk, scheme, drift), shrunk, wanted) < 0.2 * loss(
        gptq(weight, shrunk, scheme), shrunk, wanted
    )


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_scales_are_exact_in_bf16_and_positive_on_request(layer, scheme):
    weight, x = layer
    for result in (gptq(weight, x, scheme, positive=True), round_to_nearest(weight, scheme, positive=True)):
        assert (result.scales > 0).all()
        assert np.array_equal(result.scales.astype(np.float32), result.scales.astype(BFLOAT16).astype(np.float32))


@pytest.mark.parametrize("symmetric", [True, False])
def test_dead_groups_stay_finite_and_unused_inputs_keep_their_weights(layer, symmetric):
    weight, x = layer
    weight[:, :32], weight[:, 32:64], x[:, 100] = 0, 1e-9, 0
    scheme = Scheme(4, 32, symmetric)
    for result in (gptq(weight, x, scheme), round_to_nearest(weight, scheme)):
        assert np.isfinite(result.dequantize()).all()
        assert result.scales.all()
        assert np.corrcoef(result.dequantize()[:, 100], weight[:, 100])[0, 1] > 0.98


@pytest.mark.parametrize("value", [0.0, float("nan"), float("inf")])
def test_unusable_statistics_are_reported(layer, value):
    assert gptq(layer[0], torch.full((4, 320), value), Scheme(4, 32)) is None


def test_moments_sum_over_chunks():
    torch.manual_seed(0)
    x, y, moments = torch.randn(90, 600), torch.randn(90, 7), Moments(600, 7, torch.float32)
    moments.add(x[:50], y[:50])
    moments.add(x[50:], y[50:])
    torch.testing.assert_close(moments.totals(), (x.T @ x, y.T @ x), atol=1e-4, rtol=1e-4)
