"""Triton kernels that multiply by int4 and int8 weights: for one row, for a few, and expanded for cuBLAS.

A row of weights is cut into spans of 16 words. Field f of a span's word w holds its column 16 f + w, so one shift of
neighbouring words gives neighbouring columns.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from quantkit.weights import QuantizedWeight

WORDS = tl.constexpr(16)
ONE_BY_ONE, FEW_ROWS = 2, 64  # the most rows for each of the two kernels
ROW_TILE, DOT_TILE, EXPAND_TILE = 8, 32, 16  # outputs that one program takes
SPANS_AT_ONCE, DOT_SPLITS = 32, 4
EXPONENT = tl.constexpr(150 << 23)  # of the float 2**23
REPACKED_WORDS = 2**23  # at a time


@dataclass(frozen=True)
class Packed:
    """Its columns are in the stored order: with act-order, the caller reorders the inputs."""

    words: Tensor  # int32 [rows, spans * 16]
    scales: Tensor  # float16 [rows, blocks]
    zeros: Tensor | None  # uint8, as the scales
    bits: int
    block: int  # columns that share a scale, at most a span
    columns: int

    @classmethod
    def of(cls, weight: QuantizedWeight, device: torch.device) -> "Packed":
        (rows, columns), bits = weight.shape, weight.scheme.bits
        span = WORDS.value * 32 // bits
        width = triton.cdiv(columns, span) * span
        block = math.gcd(weight.scheme.group_width(width), span)
        words = torch.empty(rows, width * bits // 32, dtype=torch.int32, device=device)
        shifts, start = torch.arange(0, 32, bits, dtype=torch.int32, device=device), 0
        for codes in codes_of(weight, device):
            fields = F.pad(codes, (0, width - columns)).unflatten(1, (-1, len(shifts), WORDS.value)).mT
            words[start : (start := start + len(codes))] = (fields << shifts).sum(-1, dtype=torch.int32).flatten(1)
        groups = np.arange(0, width, block).clip(max=columns - 1) // weight.scheme.group_width(columns)
        scales, zeros = (
            None if own is None else torch.tensor(own[:, groups], device=device).contiguous()
            for own in (weight.scales.astype(np.float16), weight.zeros)
        )
        assert scales is not None
        return cls(words, scales, zeros, bits, block, columns)

    def rows(self, which: slice) -> "Packed":
        zeros = None if self.zeros is None else self.zeros[which]
        return replace(self, words=self.words[which], scales=self.scales[which], zeros=zeros)

    def __call__(self, x: Tensor) -> Tensor:
        if len(x) <= ONE_BY_ONE:
            return self.one_by_one(x, len(self.words))
        if len(x) > FEW_ROWS:
            return F.linear(x, self.expanded(x.dtype))
        sums = x.new_empty(DOT_SPLITS, len(x), len(self.words), dtype=torch.float32)
        grid = triton.cdiv(len(x), 16), triton.cdiv(len(self.words), DOT_TILE), DOT_SPLITS
        _few_rows[grid](
            x.contiguous(), sums, len(x), *self._layout(), len(self.words), *grid[2:], DOT_TILE, num_warps=2
        )
        return sums.sum(0).to(x.dtype)

    def one_by_one(self, x: Tensor, outputs: int, experts: Tensor | None = None) -> Tensor:
        """With `experts`, these are matrices of `outputs` rows each, and every row of x names its own."""
        out, spans = x.new_empty(len(x), outputs), self.words.shape[1] // WORDS.value
        at_once = min(SPANS_AT_ONCE, triton.next_power_of_2(spans))
        grid = (len(x) * triton.cdiv(outputs, ROW_TILE),)
        _one_row[grid](
            x.contiguous(),
            out,
            experts,
            len(x),
            EXPONENT.value,
            *self._layout(),
            outputs,
            at_once,
            ROW_TILE,
            num_warps=-(-at_once // 8),
        )
        return out

    def expanded(self, dtype: torch.dtype, torch_tiles: bool = False) -> Tensor:
        """With `torch_tiles`, the words are laid out for torch's int4 kernel."""
        out = self.words.new_empty(len(self.scales), self.columns, dtype=dtype)
        grid = triton.cdiv(len(out), EXPAND_TILE), triton.cdiv(self.columns, 128)
        _expand[grid](out, *self._layout(), len(out), torch_tiles, EXPAND_TILE)
        return out

    def _layout(self) -> tuple[Tensor, Tensor, Tensor | None, int, int, int, int]:
        spans = self.scales.shape[1] * self.block * self.bits // (32 * WORDS.value)
        return self.words, self.scales, self.zeros, self.bits, self.block, self.columns, spans


def codes_of(weight: QuantizedWeight, device: torch.device) -> Iterator[Tensor]:
    """int32 [rows, columns], some rows at a time. They are unpacked there: the words are an eighth as much to send."""
    shifts = torch.arange(0, 32, weight.scheme.bits, dtype=torch.int32, device=device)
    for words in torch.tensor(weight.words, device=device).split(REPACKED_WORDS // weight.words.shape[1]):
        yield (words.contiguous()[..., None] >> shifts & weight.scheme.top).flatten(1)


@triton.jit
def _grid_at(scales, zeros, place, BITS: tl.constexpr):
    if zeros is None:
        zero = 1 << (BITS - 1)
    else:
        zero = tl.load(zeros + place).to(tl.float32)
    return tl.load(scales + place).to(tl.float32), zero


@triton.jit
def _steps(words, zero, exponent, FIELD: tl.constexpr, BITS: tl.constexpr):
    """code - zero. A GPU converts integers slowly, so the code is made the end of a float's mantissa where it lies."""
    SHIFT: tl.constexpr = FIELD * BITS % 16
    if FIELD * BITS >= 16:
        words = words >> 16
    offset = (words & (((1 << BITS) - 1) << SHIFT) | (exponent - (SHIFT << 23))).to(tl.float32, bitcast=True)
    return offset - (zero + (1 << (23 - SHIFT)))


@triton.jit(do_not_specialize=["rows"])
def _one_row(
    x, out, experts, rows, exponent, words, scales, zeros,
    BITS: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr, SPANS: tl.constexpr,
    OUTPUTS: tl.constexpr, AT_ONCE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """As an argument the exponent stays in a register, which saves an instruction for each weight."""
    FIELDS: tl.constexpr = 32 // BITS
    BLOCKS: tl.constexpr = FIELDS * WORDS // BLOCK
    row = tl.program_id(0) % rows  # neighbouring programs read the same weights
    output = tl.program_id(0) // rows * TILE + tl.arange(0, TILE)
    stored = tl.minimum(output, OUTPUTS - 1).to(tl.int64)[:, None, None]
    if experts is not None:
        stored += tl.load(experts + row) * OUTPUTS
    word, sums = tl.arange(0, WORDS)[None, None, :], tl.zeros((TILE, AT_ONCE, WORDS), tl.float32)
    for first in range(0, SPANS, AT_ONCE):
        span = first + tl.arange(0, AT_ONCE)[None, :, None]
        place = stored * SPANS + tl.minimum(span, SPANS - 1)
        held = tl.load(words + place * WORDS + word)
        for block in tl.static_range(BLOCKS):
            scale, zero = _grid_at(scales, zeros, place * BLOCKS + block, BITS)
            part = tl.zeros_like(sums)
            for field in tl.static_range(block * BLOCK // WORDS, (block + 1) * BLOCK // WORDS):
                column = (span * FIELDS + field) * WORDS + word
                inputs = tl.load(x + row * COLUMNS + column, column < COLUMNS, 0.0).to(tl.float32)
                part += _steps(held, zero, exponent, field, BITS) * inputs
            sums += part * scale
    tl.store(out + row * OUTPUTS + output, tl.sum(tl.sum(sums, 2), 1), output < OUTPUTS)


@triton.jit(do_not_specialize=["rows"])
def _few_rows(
    x, out, rows, words, scales, zeros,
    BITS: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr, SPANS: tl.constexpr,
    OUTPUTS: tl.constexpr, SPLITS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    FIELDS: tl.constexpr = 32 // BITS
    BLOCKS: tl.constexpr = FIELDS * WORDS // BLOCK
    row = tl.program_id(0) * 16 + tl.arange(0, 16)[None, :]
    output = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    stored, word = tl.minimum(output, OUTPUTS - 1).to(tl.int64), tl.arange(0, WORDS)
    sums = tl.zeros((TILE, 16), tl.float32)
    for span in range(tl.program_id(2), SPANS, SPLITS):
        place = stored * SPANS + span
        held = tl.load(words + place * WORDS + word[None, :])
        for block in tl.static_range(BLOCKS):
            scale, zero = _grid_at(scales, zeros, place * BLOCKS + block, BITS)
            part = tl.zeros_like(sums)
            for field in tl.static_range(block * BLOCK // WORDS, (block + 1) * BLOCK // WORDS):
                column = (span * FIELDS + field) * WORDS + word[:, None]
                inputs = tl.load(x + row * COLUMNS + column, (row < rows) & (column < COLUMNS), 0.0)
                part = tl.dot(_steps(held, zero, EXPONENT, field, BITS).to(inputs.dtype), inputs, part)
            sums += part * scale
    tl.store(out + (tl.program_id(2) * rows + row) * OUTPUTS + output, sums, (row < rows) & (output < OUTPUTS))


@triton.jit
def _expand(
    out, words, scales, zeros,
    BITS: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr, SPANS: tl.constexpr,
    OUTPUTS: tl.constexpr, TORCH_TILES: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    SPAN: tl.constexpr = 32 // BITS * WORDS
    output = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    row = tl.minimum(output, OUTPUTS - 1).to(tl.int64)
    span = tl.minimum(column // SPAN, SPANS - 1)
    within = column % SPAN
    if TORCH_TILES:  # a span of eight rows at a time, in the order in which tensor cores take them
        place = ((row // 8 * SPANS + span) * 8 + row % 8) * WORDS + within % 8 // 2 * 4 + within // 32
        field = within % 32 // 8 + within % 2 * 4
    else:
        place, field = (row * SPANS + span) * WORDS + within % WORDS, within // WORDS
    scale, zero = _grid_at(scales, zeros, (row * SPANS + span) * (SPAN // BLOCK) + within // BLOCK, BITS)
    values = _steps(tl.load(words + place) >> (field * BITS), zero, EXPONENT, 0, BITS) * scale
    tl.store(out + row * COLUMNS + column, values, (output < OUTPUTS) & (column < COLUMNS))
