"""Weights stored a byte each under their own name, with scales per tensor, channel or block: FP8 and W8A8."""

from collections.abc import Sequence

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.formats.layout import Layout, PackedLinear, Parts, Settings, require_tensor, stored_group_size
from quantkit.weights import FLOAT8, Activations, QuantizedWeight, Scheme, pack

SCALES = ("weight_scale", "weight_scale_inv")  # despite its name, the second multiplies too
SUFFIXES = ("weight", *SCALES, "input_scale", "input_zero_point")


def holds(parts: Parts) -> bool:
    return "weight" in parts and parts["weight"].dtype in (FLOAT8, np.int8)


def describe_bytes(name: str, parts: Parts, block: Sequence[int] | None, activations: Activations) -> PackedLinear:
    rows, columns = require_tensor(name, parts, "weight", None, None)
    if columns % 4 or not any(suffix in parts for suffix in SCALES):
        raise QuantkitError(f"{name} has 8-bit weights, but no scales or a width that is not a multiple of 4.")
    scale_rows, groups = _scales(parts).shape
    height, width = block or (1, None)
    if scale_rows not in (1, -(-rows // height)):
        raise QuantkitError(f"{name} has {scale_rows} rows of scales for {rows} outputs in blocks of {height}.")
    scheme = Scheme(
        bits=8,
        group_size=stored_group_size(name, columns, groups, width),
        number="float" if parts["weight"].dtype == FLOAT8 else "int",
        activations=activations,
        group_rows=height,
    )
    return PackedLinear(rows, columns, scheme)


def describe(name: str, parts: Parts, settings: Settings) -> PackedLinear:
    activations: Activations = "static" if "input_scale" in parts else "dynamic"
    return describe_bytes(name, parts, settings.get("weight_block_size"), activations)


def read(parts: Parts, linear: PackedLinear, settings: Settings) -> QuantizedWeight:
    codes, scales = parts["weight"].read().view(np.uint8), _scales(parts)
    if linear.scheme.number == "int":
        codes = codes ^ np.uint8(0x80)
    height = linear.rows if len(scales) == 1 else linear.scheme.group_rows
    return QuantizedWeight(linear.scheme, pack(codes, 8), scales.repeat(height, axis=0)[: linear.rows])


def _scales(parts: Parts) -> np.ndarray:
    scales = next(parts[suffix] for suffix in SCALES if suffix in parts).read()
    return scales if scales.ndim == 2 else scales.reshape(-1, 1)


def tensors(weight: QuantizedWeight) -> dict[str, np.ndarray]:
    codes = weight.codes()
    stored = codes.view(FLOAT8) if weight.scheme.number == "float" else (codes ^ np.uint8(0x80)).view(np.int8)
    return {"weight": stored, "weight_scale": weight.scales[:: weight.scheme.group_rows]}


LAYOUT = Layout(SUFFIXES, holds, describe, read)
