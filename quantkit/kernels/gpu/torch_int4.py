"""torch's own int4 kernel, which takes bfloat16 inputs and a layout of its own."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.kernels.gpu.matmul import Packed, codes_of
from quantkit.weights import QuantizedWeight

INNER_TILES, MOST_ROWS = 8, 32


def takes(weight: QuantizedWeight, dtype: torch.dtype) -> bool:
    (rows, columns), scheme = weight.shape, weight.scheme
    fits = rows % 8 == 0 and columns % (16 * INNER_TILES) == 0 and scheme.group_size in (32, 64, 128)
    return fits and scheme.bits == 4 and dtype == torch.bfloat16


def pairs_of(codes: Tensor) -> Tensor:
    return (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8)


def grids_of(packed: Packed) -> Tensor:
    """[groups, rows, 2]: it computes (code - 8) * scale + offset."""
    scales = packed.scales.float()
    offsets = torch.zeros_like(scales) if packed.zeros is None else (8 - packed.zeros.float()) * scales
    return torch.stack([scales.T, offsets.T], -1).bfloat16()


class TorchInt4:
    def __init__(self, weight: QuantizedWeight, packed: Packed) -> None:
        pairs = torch.cat(list(map(pairs_of, codes_of(weight, packed.words.device))))
        self.tiled = replace(packed, words=torch._convert_weight_to_int4pack(pairs, INNER_TILES))
        self.grids = grids_of(packed)

    def __call__(self, x: Tensor) -> Tensor:
        if len(x) > MOST_ROWS:
            return F.linear(x, self.tiled.expanded(x.dtype, torch_tiles=True))
        return torch._weight_int4pack_mm(x.contiguous(), self.tiled.words, self.tiled.block, self.grids)
