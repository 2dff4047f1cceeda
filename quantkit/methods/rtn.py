"""Round to nearest: no calibration."""

import torch
from torch import Tensor

from quantkit.methods.grid import Grid, assemble, full_range, storable
from quantkit.weights import FLOAT8_MAX, QuantizedWeight, Scheme


def round_to_nearest(weight: Tensor, scheme: Scheme, positive: bool = False) -> QuantizedWeight:
    groups = weight.unflatten(1, (-1, scheme.group_width(weight.shape[1])))
    if scheme.number == "float":
        scales = storable(groups.abs().amax(-1, keepdim=True) / FLOAT8_MAX)
        grid = Grid(scales, torch.zeros_like(scales))
        codes = (groups / scales).clamp_(-FLOAT8_MAX, FLOAT8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        grid = full_range(groups, scheme, positive)
        codes = grid.codes(groups, scheme)
    return assemble(codes.flatten(1), Grid(grid.scales[..., 0], grid.zeros[..., 0]), scheme)
