"""What the format modules share: descriptions of a checkpoint that need none of its weights."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from quantkit.architectures.blocks import block_of, is_head
from quantkit.errors import QuantkitError
from quantkit.formats.tensors import StoredTensor
from quantkit.weights import PER_CHANNEL, QuantizedWeight, Scheme, pack, unpack

Parts = Mapping[str, StoredTensor]
"""One linear's tensors, by the last part of their names."""

Settings = Mapping[str, Any]
"""A quantization config."""


@dataclass(frozen=True)
class PackedLinear:
    """A quantized linear. The scheme is the stored one, which may have fewer than 4 bits."""

    rows: int
    columns: int
    scheme: Scheme


@dataclass(frozen=True)
class Contents:
    """Which linears of a checkpoint are quantized, and how, whether it exists yet or not."""

    packed: Mapping[str, PackedLinear]
    dense: tuple[str, ...]  # the other linears, the head among them

    @cached_property
    def schemes(self) -> list[Scheme]:
        """Every scheme in use, the commonest first."""
        return [scheme for scheme, _ in Counter(linear.scheme for linear in self.packed.values()).most_common()]

    @property
    def skipped(self) -> list[str]:
        return [name for name in self.dense if not is_head(name)]

    @property
    def block_lists(self) -> list[str]:
        """The modules that hold the quantized blocks, such as `model.layers`."""
        return sorted({name.partition(f".{block_of(name)}.")[0] for name in self.packed if block_of(name) is not None})

    def widened(self) -> "Contents":
        packed = {name: replace(linear, scheme=widened(linear.scheme)) for name, linear in self.packed.items()}
        return replace(self, packed=packed)


@dataclass(frozen=True)
class Layout:
    """How to read one way of packing a linear. The tensors decide wherever they can; the config fills the gaps."""

    suffixes: tuple[str, ...]
    holds: Callable[[Parts], bool]
    describe: Callable[[str, Parts, Settings], PackedLinear]
    read: Callable[[Parts, PackedLinear, Settings], QuantizedWeight]


@dataclass(frozen=True)
class Format:
    """How to write one kind of checkpoint folder."""

    obstacle: Callable[[Contents], str | None]  # why it cannot hold these weights exactly
    tensors: Callable[[QuantizedWeight, Contents], dict[str, np.ndarray]]
    settings: Callable[[Contents], dict[str, Any]]
    sidecar: str | None = None  # a file that repeats the settings


def widened(scheme: Scheme) -> Scheme:
    return replace(scheme, bits=4 if scheme.bits <= 4 else 8)


def integer_weight(
    linear: PackedLinear, words: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None, order: np.ndarray | None
) -> QuantizedWeight:
    """Bring stored codes to 4 or 8 bits, and the columns of each group together. No value changes."""
    scheme = widened(linear.scheme)
    shift = scheme.middle - linear.scheme.middle
    if shift or order is not None:
        codes = unpack(words, linear.scheme.bits) + np.uint8(shift)
        words = pack(codes if order is None else codes.take(order, axis=1), scheme.bits)
    zeros = None if scheme.symmetric or zeros is None else zeros + np.uint8(shift)
    return QuantizedWeight(scheme, words, scales, zeros, order)


def group_order(name: str, groups: np.ndarray, width: int) -> np.ndarray | None:
    """From the group of each input to the order that makes groups contiguous, or None if they are."""
    contiguous = np.arange(len(groups)) // width
    if np.array_equal(groups, contiguous):
        return None
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], contiguous):
        raise QuantkitError(f"{name} is damaged: its g_idx does not put {width} inputs in each group.")
    return order


def stored_group_size(name: str, columns: int, groups: int, declared: object) -> int:
    """The group size that gives this many groups. Only the config can tell when the last group is short."""
    if isinstance(declared, int) and declared > 0 and -(-columns // declared) == groups:
        return declared
    if groups == 1:
        return PER_CHANNEL
    if not groups or columns % groups:
        raise QuantkitError(f"{name} is damaged: its {columns} inputs do not make {groups} equal groups.")
    return columns // groups


def require_tensor(name: str, parts: Parts, suffix: str, *shape: int | None, words: bool = False) -> tuple[int, ...]:
    """Return a tensor's shape, having checked it. None matches any size."""
    if suffix not in parts:
        raise QuantkitError(f"The checkpoint lacks {name}.{suffix}. Download or copy it again.")
    found = parts[suffix]
    fits = len(found.shape) == len(shape) and all(want in (None, size) for want, size in zip(shape, found.shape))  # noqa: B905
    if not fits or not all(found.shape) or (words and found.dtype != np.int32):
        raise QuantkitError(
            f"{name}.{suffix} is {found.dtype} {list(found.shape)}, which does not fit that layer's other tensors or "
            "the format that the config names."
        )
    return found.shape
