"""GPTQ, aimed at the original model's outputs.

With H the inputs' second moments and D the drift, it rounds W* = W + D H⁻¹ so that ‖Mᵀ (W* - Q) L‖ is small, where
H = L Lᵀ. Column j of that product involves only columns j and later of Q, so rounding runs from the last column to the
first, and one Cholesky factorisation serves both the correction and the error feedback. No inverse is formed.

M Mᵀ = G says how much errors in the outputs matter. Where it is given, rows pass their errors on as columns do.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from quantkit.kernels.emitter import LANES
from quantkit.kernels.program import Workers
from quantkit.kernels.rounding import round_group
from quantkit.methods.grid import Grid, assemble, full_range, least_error, trials
from quantkit.weights import QuantizedWeight, Scheme

MEAN_DAMPING, OWN_DAMPING = 0.03, 0.05  # shares of H's mean diagonal, and of each entry of it
SCARCITY_DAMPING = 4.0  # more of the latter, times inputs per token: few tokens show correlations that are not there
METRIC_DAMPING = 0.01, 0.3
ROW_STEPS = 16
PER_CHANNEL_SPAN = 128
PANEL = 256

Rounded = tuple[Tensor, Grid]  # codes, and each row's grid


@dataclass
class Statistics:
    """`solve` uses them up."""

    hessian: Tensor
    drift: Tensor
    tokens: int
    metric: Tensor | None = None  # G, as the blocks on its diagonal: [blocks, rows, rows]


def solve(W: Tensor, given: Statistics, scheme: Scheme, positive: bool, workers: Workers) -> QuantizedWeight | None:
    """Return None if the statistics are unusable: empty, not finite or not positive definite."""
    rows, columns = W.shape
    width, energy = scheme.group_width(columns), given.hessian.diagonal().clone()
    order = _lightest_first(energy, width)
    L = _factor(given.hessian, order, columns / max(given.tokens, 1))
    if L is None or not given.drift.sum().isfinite():
        return None
    carried = _reorder_columns(given.drift, order)
    torch.linalg.solve_triangular(L, carried.T, upper=False, out=carried.T)
    whole = least_error(W, energy, scheme, positive) if width == columns > PER_CHANNEL_SPAN else None
    span = PER_CHANNEL_SPAN if whole else width
    feedback = _row_feedback(given.metric, W)

    def round_rows(factor: Tensor, target: Tensor, which: Tensor | slice) -> Rounded:
        tried = Grid(*(part[which].expand(-1, LANES) for part in whole)) if whole else trials(target, scheme, positive)
        codes, choice = _round_group(target, factor, tried, scheme.top, workers)
        return codes, Grid(*(part.gather(1, choice[:, None]) for part in tried))

    codes = torch.empty(rows, columns, dtype=torch.uint8)
    result = Grid(torch.empty(rows, columns // width), torch.empty(rows, columns // width))
    for start in reversed(range(0, columns, span)):
        here, later = slice(start, start + span), slice(start + span, None)
        # The finished columns of `carried` hold their rounding errors.
        push, own = torch.addmm(carried[:, here], carried[:, later], L[later, here]), W[:, order[here]]
        target = own + torch.linalg.solve_triangular(L[here, here], push, upper=False, left=False)
        rounder = partial(round_rows, L[here, here])
        rounded, grid = _round_in_steps(target, rounder, *feedback) if feedback else rounder(target, slice(None))
        carried[:, here], codes[:, here] = own - grid.values(rounded), rounded
        group = int(order[start]) // width
        result.scales[:, group], result.zeros[:, group] = grid.scales[:, 0], grid.zeros[:, 0]
    return assemble(_reorder_columns(codes, order.argsort()), result, scheme)


def _round_group(target: Tensor, factor: Tensor, tried: Grid, top: int, workers: Workers) -> tuple[Tensor, Tensor]:
    if target.is_cuda:
        from quantkit.kernels.gpu import rounding

        return rounding.round_group(target, factor, *tried, top)
    codes, choice = round_group(target.numpy(), factor.numpy(), tried.scales.numpy(), tried.zeros.numpy(), top, workers)
    return torch.from_numpy(codes), torch.from_numpy(choice)


def _row_feedback(metric: Tensor | None, W: Tensor) -> tuple[Tensor, Tensor] | None:
    """Each block's rows, lightest first, and its factor M in that order."""
    if metric is None:
        return None
    blocks, size, _ = metric.shape
    order = (metric.diagonal(0, 1, 2) * W.norm(dim=1).square().view(blocks, size)).argsort(dim=1, stable=True)
    G = metric[torch.arange(blocks)[:, None, None], order[:, :, None], order[:, None, :]]
    _damp(G.diagonal(0, 1, 2), *METRIC_DAMPING)
    M, failed = torch.linalg.cholesky_ex(G)
    M[(failed > 0) | ~M.sum((1, 2)).isfinite()] = torch.eye(size)  # a head that changes nothing
    return order + size * torch.arange(blocks)[:, None], M


def _round_in_steps(target: Tensor, rounder: Callable[[Tensor, Tensor], Rounded], order: Tensor, M: Tensor) -> Rounded:
    """Round a few rows of every block at a time, from the last, each making up for the errors of those before."""
    codes, result = torch.empty_like(target), Grid(torch.empty(len(target), 1), torch.empty(len(target), 1))
    errors, size = target[order], order.shape[1]
    step = -(-size // ROW_STEPS)
    for start in reversed(range(0, size, step)):
        here, later = slice(start, start + step), slice(start + step, None)
        push = torch.linalg.solve_triangular(M[:, here, here].mT, M[:, later, here].mT @ errors[:, later], upper=True)
        which = order[:, here].flatten()
        rounded, grid = rounder((errors[:, here] + push).flatten(0, 1), which)
        errors[:, here] -= grid.values(rounded).view_as(push)
        codes[which], result.scales[which], result.zeros[which] = rounded, grid.scales, grid.zeros
    return codes, result


def expected_error(weight: Tensor, hessian: Tensor, schemes: Sequence[Scheme]) -> list[Tensor]:
    """Under each scheme, about what `solve` would leave of each row's loss, without rounding anything."""
    order = hessian.diagonal().argsort(stable=True)
    L = _factor(hessian, order, 0.0)
    pivots = torch.zeros(len(order)) if L is None else L.diagonal()[order.argsort()].square()
    errors = []
    for scheme in schemes:
        width = scheme.group_width(len(order))
        steps = full_range(weight.unflatten(1, (-1, width)), scheme, positive=False).scales[..., 0]
        errors.append(steps.square() @ pivots.view(-1, width).sum(1) / 12)
    return errors


def _lightest_first(energy: Tensor, width: int) -> Tensor:
    """Order the groups, and the columns within each. Groups stay contiguous, so no engine needs a `g_idx`."""
    groups = energy.view(-1, width)
    columns = groups.argsort(dim=1, stable=True) + width * torch.arange(len(groups))[:, None]
    return columns[groups.sum(1).argsort(stable=True)].flatten()


def _reorder_columns(matrix: Tensor, order: Tensor) -> Tensor:
    for panel in matrix.split(PANEL):
        panel.copy_(panel.gather(1, order.expand_as(panel)))
    return matrix


def _damp(diagonal: Tensor, of_mean: float, of_own: float) -> None:
    diagonal += of_mean * diagonal.mean(-1, keepdim=True) + of_own * diagonal


def _factor(H: Tensor, order: Tensor, inputs_per_token: float) -> Tensor | None:
    """Reorder, damp and factorise H where it lies: at 28,672 inputs a copy would take 3.3 GB."""
    _reorder_columns(H, order)
    for panel in H.split(PANEL, 1):
        panel.copy_(panel[order])
    _damp(H.diagonal(), MEAN_DAMPING, OWN_DAMPING + SCARCITY_DAMPING * inputs_per_token)
    # Its transpose is the same matrix, in the memory order that LAPACK factorises in place.
    L, failed = torch.linalg.cholesky_ex(H.T, out=(H.T, torch.empty((), dtype=torch.int32)))
    return None if failed or not L.diagonal().isfinite().all() else L
