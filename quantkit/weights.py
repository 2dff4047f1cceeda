"""The one type in the middle: methods produce it, formats store it and backends multiply by it.

It holds NumPy arrays, so that exporting, checking and generating start without importing torch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Literal

import ml_dtypes
import numpy as np

PER_CHANNEL = -1
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT8_MAX, FLOAT16_MAX = 448.0, 65504.0

Number = Literal["int", "float"]
Activations = Literal["unquantized", "dynamic", "static"]


@dataclass(frozen=True)
class Scheme:
    """How a linear's weights are rounded. Quantized activations have 8 bits, of the weights' number type."""

    bits: int = 4
    group_size: int = PER_CHANNEL
    symmetric: bool = True
    number: Number = "int"
    activations: Activations = "unquantized"
    act_order: bool = False  # a group's inputs are scattered over the row
    group_rows: int = 1  # rows that share a scale: more than one in block-wise FP8

    @property
    def middle(self) -> int:
        """The code that stands for zero in a symmetric scheme."""
        return 2 ** (self.bits - 1)

    @property
    def top(self) -> int:
        return 2**self.bits - 1

    @property
    def has_kernel(self) -> bool:
        """FP8, and groups that no vector of 16 divides, are widened to 16 bits for multiplying."""
        return self.number == "int" and max(self.group_size, 0) % 16 == 0

    def group_width(self, columns: int) -> int:
        return columns if self.group_size == PER_CHANNEL else self.group_size

    def groups(self, columns: int) -> int:
        return math.ceil(columns / self.group_width(columns))

    def __str__(self) -> str:
        parts = [f"int{self.bits}" if self.number == "int" else "FP8"]
        if self.group_rows > 1:
            parts.append(f"{self.group_rows}x{self.group_size} blocks")
        else:
            parts.append("per channel" if self.group_size == PER_CHANNEL else f"group {self.group_size}")
        parts += ["asymmetric"] * (not self.symmetric) + ["act-order"] * self.act_order
        parts += [f"{self.activations} 8-bit activations"] * (self.activations != "unquantized")
        return ", ".join(parts)


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix [rows, columns] whose entries are `(code - zero) * scale`; in FP8, `code * scale`.

    The arrays may be transposed views of a mapped file. Scales may be negative.
    """

    scheme: Scheme
    words: np.ndarray  # int32 [rows, columns * bits / 32]: unsigned codes, the first in the lowest bits
    scales: np.ndarray  # float [rows, groups]
    zeros: np.ndarray | None = None  # uint8 [rows, groups], if asymmetric
    order: np.ndarray | None = None  # with act-order, the input that each stored column reads

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.words), self.words.shape[1] * 32 // self.scheme.bits

    @property
    def has_kernel(self) -> bool:
        """Kernels hold scales in float16."""
        return self.scheme.has_kernel and bool(np.abs(self.scales.astype(np.float32)).max() <= FLOAT16_MAX)

    def codes(self) -> np.ndarray:
        return unpack(self.words, self.scheme.bits)

    def zero_points(self) -> np.ndarray:
        return np.full(self.scales.shape, self.scheme.middle, np.uint8) if self.zeros is None else self.zeros

    def rows(self, which: slice) -> "QuantizedWeight":
        zeros = None if self.zeros is None else self.zeros[which]
        return replace(self, words=self.words[which], scales=self.scales[which], zeros=zeros)

    def split(self, rows: Sequence[int]) -> list["QuantizedWeight"]:
        """Cut it into matrices with these numbers of rows."""
        return [self.rows(slice(start, stop)) for start, stop in pairwise(accumulate(rows, initial=0))]

    def dequantize(self) -> np.ndarray:
        """Return the float32 matrix, with its columns in the model's order."""
        codes, (rows, columns) = self.codes(), self.shape
        width = self.scheme.group_width(columns)
        values = np.zeros((rows, self.scales.shape[1], width), np.float32)  # the last group may be short
        matrix = values.reshape(rows, -1)[:, :columns]
        if self.scheme.number == "float":
            matrix[:] = codes.view(FLOAT8)
        else:
            matrix[:] = codes
            values -= self.zero_points()[..., None]
        values *= self.scales.astype(np.float32)[..., None]
        return matrix if self.order is None else matrix.take(np.argsort(self.order), axis=1)


Weight = QuantizedWeight | np.ndarray


def stacked(parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """The inverse of `split`."""
    if len(parts) == 1:
        return parts[0]
    fields = ["words", "scales"] + ["zeros"] * (parts[0].zeros is not None)
    joined: dict[str, Any] = {name: np.concatenate([getattr(own, name) for own in parts]) for name in fields}
    return replace(parts[0], **joined)


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """Join 4-bit or 8-bit codes along the last axis into int32 words, padding the last word with zeros."""
    codes = codes.astype(np.uint8, copy=False)
    if padding := -codes.shape[-1] % (32 // bits):
        codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, padding)])
    codes = np.ascontiguousarray(codes)
    if bits == 4:
        pairs = codes.view(np.uint16)
        codes = (pairs | pairs >> 4).astype(np.uint8)
    return codes.view(np.int32)


def unpack(words: np.ndarray, bits: int) -> np.ndarray:
    """Split the last axis, read as one little-endian stream of bits, into uint8 codes."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    if bits == 4:
        pairs = data.astype(np.uint16)
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(np.uint8)
    stream = np.unpackbits(data, axis=-1, bitorder="little")
    return np.packbits(stream.reshape(*data.shape[:-1], -1, bits), axis=-1, bitorder="little")[..., 0]
