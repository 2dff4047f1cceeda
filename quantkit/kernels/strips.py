"""Lay a linear's weights out in the strips that the tiles read."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numba import types

from quantkit.kernels.compiler import native
from quantkit.kernels.emitter import FLOAT32, INT8, LANES, STORED
from quantkit.kernels.lanes import (
    INTEGER,
    floats,
    largest,
    load_stored,
    magnitude,
    maximum,
    nearest,
    splat,
    store_whole,
)
from quantkit.kernels.program import aligned_zeros
from quantkit.kernels.tiles import HALVES, LINE, WIDTH
from quantkit.weights import BFLOAT16, PER_CHANNEL, QuantizedWeight, Scheme, Weight

LONGEST_BLOCK = 128


class Encoding(NamedTuple):
    """What a kernel is compiled for. `bits` is 0 for floats of the type `kind`."""

    bits: int
    block: int
    asymmetric: int = 0
    kind: int = FLOAT32


@dataclass(frozen=True)
class Strips:
    encoding: Encoding
    data: np.ndarray  # uint8 [strips, blocks, bytes]; rows and columns are padded with zeros
    rows: int
    columns: int
    order: np.ndarray | None = None


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def to_strips(weight: Weight) -> Strips:
    if isinstance(weight, np.ndarray):
        return _float_strips(weight if weight.dtype in STORED else weight.astype(np.float32))
    if not weight.has_kernel:
        return _float_strips(weight.dequantize().astype(BFLOAT16))
    return _integer_strips(weight, math.gcd(weight.scheme.group_width(round_up(weight.shape[1], WIDTH)), LONGEST_BLOCK))


def joined_strips(parts: Iterator[Strips], rows: int) -> Strips:
    """From slices of a matrix, all but the last of whole tiles. Only one is held at a time."""
    first, start = next(parts), 0
    data = aligned_zeros((round_up(rows, WIDTH) // LANES, *first.data.shape[1:]), np.uint8)
    for part in chain([first], parts):
        data[start : (start := start + len(part.data))] = part.data
    return replace(first, data=data, rows=rows)


def _padded(matrix: np.ndarray, rows: int, columns: int) -> np.ndarray:
    if matrix.shape == (rows, columns):
        return matrix
    return np.pad(matrix, [(0, rows - matrix.shape[0]), (0, columns - matrix.shape[1])])


def _fill(lines: np.ndarray, matrix: np.ndarray) -> None:
    """Copy a matrix into [strips, blocks, lines, 16 rows], in an order that keeps the source in cache."""
    strips, blocks, count, _ = lines.shape
    source = _padded(matrix, strips * LANES, blocks * count).reshape(strips, LANES, blocks, count).transpose(0, 2, 3, 1)
    if matrix.strides[0] < matrix.strides[1]:
        for block in range(blocks):
            lines[:, block] = source[:, block]
    else:
        lines[:] = source


def _float_strips(matrix: np.ndarray) -> Strips:
    rows, columns = matrix.shape
    shape = round_up(rows, WIDTH) // LANES, round_up(columns, WIDTH) // WIDTH
    lines = aligned_zeros((*shape, WIDTH, LANES), f"u{matrix.itemsize}")
    _fill(lines, matrix.view(lines.dtype))
    encoding = Encoding(0, WIDTH, kind=STORED.index(matrix.dtype))
    return Strips(encoding, lines.reshape(*shape, -1).view(np.uint8), rows, columns)


def _integer_strips(weight: QuantizedWeight, block: int) -> Strips:
    (rows, columns), scheme = weight.shape, weight.scheme
    strips, blocks = round_up(rows, WIDTH) // LANES, round_up(columns, block) // block
    code_bytes = LINE * block * scheme.bits // 32
    tails = [weight.scales] if weight.zeros is None else [weight.scales, weight.zeros]
    data = aligned_zeros((strips, blocks, code_bytes + HALVES * len(tails)), np.uint8)
    _fill(data[..., :code_bytes].view(np.int32).reshape(strips, blocks, -1, LANES), weight.words)
    groups = np.arange(blocks) * block // scheme.group_width(columns)
    halves = data[..., code_bytes:].view(np.float16).reshape(strips, blocks, len(tails), LANES)
    for index, tail in enumerate(tails):
        _fill(halves[:, :, index : index + 1], tail.astype(np.float16, copy=False)[:, groups])
    order = None if weight.order is None else np.ascontiguousarray(weight.order, np.int32)
    return Strips(Encoding(scheme.bits, block, len(tails) - 1), data, rows, columns, order)


def narrowed(matrix: np.ndarray) -> Weight:
    """Round a 16-bit head to int8, which halves what each token reads of it."""
    rows, columns = matrix.shape
    group = math.gcd(columns, LONGEST_BLOCK)
    if group < 2 * LANES or matrix.dtype not in STORED:
        return matrix
    matrix = np.ascontiguousarray(matrix)
    codes, scales = np.empty((rows, columns), np.uint8), np.empty((rows, columns // group), np.float32)
    kernel = _narrow_kernel(STORED.index(matrix.dtype))
    kernel.ctypes(matrix.ctypes.data, scales.size, group, codes.ctypes.data, scales.ctypes.data)
    return QuantizedWeight(Scheme(8, PER_CHANNEL if group == columns else group), codes.view(np.int32), scales)


@cache
def _narrow_kernel(kind: int) -> Any:
    size = STORED[kind].itemsize

    def narrow(source: int, groups: int, group: int, codes: int, scales: int) -> None:
        for index in range(groups):
            peaks = splat(1e-30)
            for i in range(index * group, (index + 1) * group, LANES):
                peaks = maximum(magnitude(load_stored(kind, source + size * i)), peaks)
            scale = largest(peaks) / 127
            floats(scales, 0)[index] = scale
            for i in range(index * group, (index + 1) * group, LANES):
                code = nearest(load_stored(kind, source + size * i) * splat(1 / scale))
                store_whole(INT8, codes + i, code + splat(128))

    return native(narrow, types.void(*[INTEGER] * 5), kind)
