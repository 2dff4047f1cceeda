"""GPTQ, aimed at the original model's outputs.

With H the inputs' second moments and D the drift, it rounds W* = W + D H⁻¹ so that ‖(W* - Q) L‖ is small, where
H = L Lᵀ. Column j of that product involves only columns j and later of Q, so rounding runs from the last column to the
first, and one Cholesky factorisation serves both the correction and the error feedback. No inverse is formed.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantkit.kernels.emitter import LANES
from quantkit.kernels.program import Workers
from quantkit.kernels.rounding import round_group
from quantkit.methods.grid import Grid, assemble, full_range, least_error, trials
from quantkit.weights import QuantizedWeight, Scheme

MEAN_DAMPING, OWN_DAMPING = 0.03, 0.05  # shares of H's mean diagonal, and of each entry of it
PER_CHANNEL_SPAN = 128


def solve(
    weight: Tensor, hessian: Tensor, drift: Tensor, scheme: Scheme, positive: bool, workers: Workers
) -> QuantizedWeight | None:
    """Return None if the statistics are unusable: empty, not finite or not positive definite."""
    rows, columns = weight.shape
    width = scheme.group_width(columns)
    order = _lightest_first(hessian.diagonal(), width)
    L = _factor(hessian, order)
    if L is None or not drift.isfinite().all():
        return None
    W = weight[:, order]
    carried = torch.linalg.solve_triangular(L.T, drift[:, order], upper=True, left=False)
    fixed = least_error(W, hessian.diagonal()[order], scheme, positive) if width == columns > PER_CHANNEL_SPAN else None
    span = PER_CHANNEL_SPAN if fixed else width
    codes = torch.empty(rows, columns, dtype=torch.uint8)
    result = Grid(torch.empty(rows, columns // width), torch.empty(rows, columns // width))
    for start in reversed(range(0, columns, span)):
        here, later = slice(start, start + span), slice(start + span, None)
        # W's finished columns hold their rounding errors.
        push = torch.addmm(carried[:, here], W[:, later], L[later, here])
        target = W[:, here] + torch.linalg.solve_triangular(L[here, here], push, upper=False, left=False)
        tried = Grid(*(part.expand(-1, LANES) for part in fixed)) if fixed else trials(target, scheme, positive)
        arrays = target.numpy(), L[here, here].numpy(), tried.scales.numpy(), tried.zeros.numpy()
        rounded, choice = map(torch.from_numpy, round_group(*arrays, scheme.top, workers))
        grid = Grid(*(part.gather(1, choice[:, None]) for part in tried))
        W[:, here] -= grid.values(rounded)
        codes[:, here] = rounded
        group = int(order[start]) // width
        result.scales[:, group], result.zeros[:, group] = grid.scales[:, 0], grid.zeros[:, 0]
    return assemble(codes[:, order.argsort()], result, scheme)


def expected_error(weight: Tensor, hessian: Tensor, schemes: Sequence[Scheme]) -> list[Tensor]:
    """Under each scheme, about what `solve` would leave of each row's loss, without rounding anything."""
    order = hessian.diagonal().argsort(stable=True)
    L = _factor(hessian, order)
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


def _factor(hessian: Tensor, order: Tensor) -> Tensor | None:
    # Its transpose is the same matrix, in the memory order that LAPACK factorises in place.
    damped = hessian[order[:, None], order].T
    diagonal = damped.diagonal()
    diagonal += MEAN_DAMPING * diagonal.mean() + OWN_DAMPING * diagonal
    _, failed = torch.linalg.cholesky_ex(damped, out=(damped, torch.empty((), dtype=torch.int32)))
    return None if failed or not diagonal.isfinite().all() else damped
