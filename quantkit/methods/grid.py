"""Choose the scale and zero point of a group of weights, the last axis of a tensor."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from quantkit.weights import QuantizedWeight, Scheme, pack

SMALLEST_SCALE = 2.0**-24
# Where a group's largest weight may land on an int4 grid, in steps past its end. The negative end is the longer one.
PAST_NEGATIVE_END, PAST_POSITIVE_END = (-1.0, 2.2, 22), (-0.4, 1.6, 10)  # from, to, and how many


class Grid(NamedTuple):
    scales: Tensor
    zeros: Tensor

    def codes(self, weights: Tensor, scheme: Scheme) -> Tensor:
        return (weights / self.scales).round_().add_(self.zeros).clamp_(0, scheme.top)

    def values(self, codes: Tensor) -> Tensor:
        return (codes - self.zeros) * self.scales


def storable(scales: Tensor) -> Tensor:
    """Round to values that both fp16 and bf16 hold exactly, so that no engine's cast changes a weight."""
    return scales.abs().bfloat16().half().float().clamp_min(SMALLEST_SCALE).copysign(scales)


def _extremes(weights: Tensor) -> tuple[Tensor, Tensor]:
    return weights.amin(-1, keepdim=True).clamp_max(0), weights.amax(-1, keepdim=True).clamp_min(0)


def _symmetric(scales: Tensor, scheme: Scheme) -> Grid:
    return Grid(storable(scales), torch.full_like(scales, scheme.middle))


def full_range(weights: Tensor, scheme: Scheme, positive: bool) -> Grid:
    """The grid that just holds the weights. A negative scale turns the grid's longer end toward the largest."""
    low, high = _extremes(weights)
    if not scheme.symmetric:
        scales = storable((high - low) / scheme.top)
        return Grid(scales, (-low / scales).round().clamp(0, scheme.top))
    if positive:
        return _symmetric(torch.maximum(low.abs() / scheme.middle, high / (scheme.middle - 1)).abs(), scheme)
    return _symmetric(torch.where(high > -low, high, low) / -scheme.middle, scheme)


def trials(weights: Tensor, scheme: Scheme, positive: bool) -> Grid:
    """32 grids around the full range, most of them clipping a little."""
    low, high = _extremes(weights)
    reach = math.sqrt(scheme.middle / 8)
    if not scheme.symmetric:
        scales = storable((high - low) / (scheme.top + reach * torch.linspace(-0.75, 3.0, 16)))
        centred = (scheme.top - (high + low) / scales) / 2
        zeros = torch.cat([centred.floor(), centred.floor() + 1], -1).clamp(0, scheme.top)
        return Grid(torch.cat([scales, scales], -1), zeros)
    if positive:
        steps = scheme.middle + reach * torch.linspace(-1.0, 2.2, 32)
        return _symmetric(torch.maximum(low.abs() / steps, high / (steps - 1)).abs(), scheme)
    below, above = (reach * torch.linspace(*own) for own in (PAST_NEGATIVE_END, PAST_POSITIVE_END))
    levels = torch.cat([-scheme.middle - below, scheme.middle - 1 + above])
    return _symmetric(torch.where(high > -low, high, low) / levels, scheme)


def least_error(weights: Tensor, importance: Tensor, scheme: Scheme, positive: bool) -> Grid:
    """Of ever narrower ranges, the one whose plain rounding errs least. A whole row gains from heavy clipping."""
    shares = torch.linspace(1.0, 0.5 if scheme.bits == 4 else 0.9, 11)
    ends = torch.cat(_extremes(weights), -1)
    grids = [full_range(ends * share, scheme, positive) for share in shares]
    losses = [(grid.values(grid.codes(weights, scheme)) - weights).square_() @ importance for grid in grids]
    best = torch.stack(losses, -1).argmin(-1, keepdim=True)
    return Grid(*(torch.cat(part, -1).gather(-1, best) for part in zip(*grids, strict=True)))


def assemble(codes: Tensor, grid: Grid, scheme: Scheme) -> QuantizedWeight:
    """From codes [rows, columns] and a grid [rows, groups]."""
    whole, zeros, scales = (own.cpu().numpy() for own in (codes.byte(), grid.zeros.byte(), grid.scales.half()))
    return QuantizedWeight(scheme, pack(whole, scheme.bits), scales, None if scheme.symmetric else zeros)
