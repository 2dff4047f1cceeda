"""How fast this machine does each kind of the driver's work, from about a second of trials."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from quantkit.architectures.causal import Reach, causal_attention
from quantkit.architectures.modules import on_tensors
from quantkit.kernels.linear import Linear, LinearBuilder
from quantkit.kernels.program import Workers
from quantkit.kernels.strips import to_strips
from quantkit.machine import timings
from quantkit.methods.gptq import Statistics, solve
from quantkit.methods.rtn import round_to_nearest
from quantkit.pipeline.statistics import Moments, compute_dtype
from quantkit.weights import Scheme

TOKENS, WIDTH, NARROW, HEAD = 1024, 2048, 256, 64


@dataclass(frozen=True)
class Rates:
    """Seconds for each multiplication, or for each number handled."""

    product: float
    int4_product: float
    float32_product: float
    moment: float
    attention: float
    number: float
    solved_weight: float
    rounded_weight: float


def _seconds(work: Callable[[], object]) -> float:
    return timings(work)[1]


@torch.no_grad()
def measure_rates() -> Rates:
    dtype, workers, scheme = compute_dtype(), Workers(torch.get_num_threads()), Scheme(4, 128)
    noise = torch.Generator().manual_seed(0)
    x, W = (torch.randn(rows, WIDTH, generator=noise) for rows in (TOKENS, WIDTH))
    cast, heads, moments = W.to(dtype), x.to(dtype).view(-1, 512, HEAD)[:16], Moments(WIDTH, 0, dtype)
    kernel = on_tensors(Linear(to_strips(round_to_nearest(W, scheme)), None, LinearBuilder(workers, TOKENS)))
    narrow = W.view(-1, NARROW)[:WIDTH]

    def solve_narrow() -> None:
        solve(narrow, Statistics(torch.eye(NARROW), torch.zeros_like(narrow), TOKENS), scheme, False, workers)

    return Rates(
        product=_seconds(lambda: x.to(dtype) @ cast.T) / (TOKENS * W.numel()),
        int4_product=_seconds(lambda: kernel(x)) / (TOKENS * W.numel()),
        float32_product=_seconds(lambda: x @ W.T) / (TOKENS * W.numel()),
        moment=_seconds(lambda: moments.add(x, x[:, :0])) / (TOKENS * W.numel() / 2),
        attention=_seconds(lambda: causal_attention(heads, heads, heads, Reach())) / (heads.numel() * 512),
        number=_seconds(lambda: (x * x).sigmoid() + x) / (3 * x.numel()),
        solved_weight=_seconds(solve_narrow) / narrow.numel(),
        rounded_weight=_seconds(lambda: round_to_nearest(W, scheme)) / W.numel(),
    )
