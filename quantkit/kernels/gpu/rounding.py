"""GPTQ's column loop through one group as one Triton kernel. Each thread rounds one row under one trial grid."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

THREADS, MOST_AT_ONCE = 128, 8


def round_group(target: Tensor, factor: Tensor, scales: Tensor, zeros: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """As `kernels.rounding.round_group`."""
    (rows, width), trials, pivots = target.shape, scales.shape[1], factor.diagonal()
    codes, losses = target.new_empty(rows, width, trials, dtype=torch.uint8), target.new_empty(rows, trials)
    inputs = (own.contiguous() for own in (target, factor / pivots, pivots.square(), scales, zeros))
    sizes = width, trials, math.gcd(width, MOST_AT_ONCE), THREADS
    _round[(triton.cdiv(losses.numel(), THREADS),)](*inputs, codes, losses, losses.numel(), top, *sizes)
    choice = losses.argmin(1)
    return codes.take_along_dim(choice[:, None, None], 2)[..., 0].float(), choice


@triton.jit
def _pushed(values, error, feedback, AT_ONCE: tl.constexpr):
    pushed = ()
    for k in tl.static_range(AT_ONCE):
        pushed += (values[k] + error * tl.load(feedback + k),)
    return pushed


@triton.jit(do_not_specialize=["count"])
def _round(
    target, feedback, variance, scales, zeros, codes, losses, count,
    TOP: tl.constexpr, WIDTH: tl.constexpr, TRIALS: tl.constexpr, AT_ONCE: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    """A few columns at a time wait in registers. The errors of those that are finished come from their codes."""
    lane = tl.minimum(tl.program_id(0) * THREADS + tl.arange(0, THREADS), count - 1)
    scale, zero, loss = tl.load(scales + lane), tl.load(zeros + lane), tl.zeros((THREADS,), tl.float32)
    first = (lane // TRIALS).to(tl.int64) * WIDTH
    wanted, tried = target + first, codes + first * TRIALS + lane % TRIALS
    for done in range(0, WIDTH, AT_ONCE):
        start, values = WIDTH - AT_ONCE - done, ()
        for k in tl.static_range(AT_ONCE):
            values += (tl.load(wanted + start + k),)
        for i in range(start + AT_ONCE, WIDTH):
            error = tl.load(wanted + i) - (tl.load(tried + i * TRIALS).to(tl.float32) - zero) * scale
            values = _pushed(values, error, feedback + i * WIDTH + start, AT_ONCE)
        for k in tl.static_range(AT_ONCE - 1, -1, -1):
            code = tl.clamp(tl.floor(values[k] / scale + 0.5) + zero, 0.0, TOP * 1.0)
            tl.store(tried + (start + k) * TRIALS, code)
            rounded = (code - zero) * scale
            loss += (values[k] - rounded) * (values[k] - rounded) * tl.load(variance + start + k)
            values = _pushed(
                values, tl.load(wanted + start + k) - rounded, feedback + (start + k) * WIDTH + start, AT_ONCE
            )
        tl.debug_barrier()
    tl.store(losses + lane, loss)
