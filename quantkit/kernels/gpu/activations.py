"""Triton kernels for what lies between a block's products."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 1024


class Norm(NamedTuple):
    weights: Tensor
    shift: Tensor | None  # a layer norm has one
    epsilon: float

    def __call__(self, x: Tensor, dtype: torch.dtype, added: Tensor | None = None, factor: float = 1.0) -> Tensor:
        """First adds `factor * added` to x, in place."""
        out, width = torch.empty_like(x, dtype=dtype), triton.next_power_of_2(x.shape[1])
        _norm[(len(x),)](x, added, out, *self, factor, x.shape[1], width, num_warps=min(max(width // 512, 1), 16))
        return out


def activated(x: Tensor, gelu: bool, gated: bool) -> Tensor:
    """If it is gated, each row is a gate and then what that multiplies."""
    out = x.new_empty(len(x), x.shape[1] // (1 + gated))
    _activate[(triton.cdiv(out.numel(), TILE),)](x, out, len(x), out.shape[1], gelu, gated, TILE)
    return out


@triton.jit
def _norm(x, added, out, weights, shift, epsilon, factor, COLUMNS: tl.constexpr, WIDTH: tl.constexpr):
    column = tl.arange(0, WIDTH)
    place, inside = tl.program_id(0) * COLUMNS + column, column < COLUMNS
    values = tl.load(x + place, inside, 0.0).to(tl.float32)
    if added is not None:
        values += factor * tl.load(added + place, inside, 0.0).to(tl.float32)
        tl.store(x + place, values, inside)
    if shift is not None:
        values = tl.where(inside, values - tl.sum(values) / COLUMNS, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / COLUMNS + epsilon) * tl.load(weights + column, inside, 0.0)
    if shift is not None:
        values += tl.load(shift + column, inside, 0.0)
    tl.store(out + place, values, inside)


@triton.jit(do_not_specialize=["rows"])
def _activate(x, out, rows, COLUMNS: tl.constexpr, GELU: tl.constexpr, GATED: tl.constexpr, TILE: tl.constexpr):
    place = tl.program_id(0) * TILE + tl.arange(0, TILE)
    source, inside = place + GATED * (place // COLUMNS * COLUMNS), place < rows * COLUMNS
    gate = tl.load(x + source, inside, 0.0).to(tl.float32)
    values = gate * tl.sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate) if GELU else gate)
    if GATED:
        values *= tl.load(x + source + COLUMNS, inside, 0.0).to(tl.float32)
    tl.store(out + place, values, inside)
