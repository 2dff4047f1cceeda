"""compressed-tensors: the transposes of GPTQ version 2's tensors, or a byte a weight for W8A8 and FP8."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit.architectures.blocks import TEXT_PREFIX, VISION, is_head
from quantkit.errors import QuantkitError
from quantkit.formats import fp8
from quantkit.formats.layout import (
    Contents,
    Format,
    Layout,
    PackedLinear,
    Parts,
    Settings,
    group_order,
    integer_weight,
    require_tensor,
    stored_group_size,
)
from quantkit.weights import PER_CHANNEL, Activations, QuantizedWeight, Scheme, pack, unpack

STORAGE = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
SUFFIXES = ("weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx", *fp8.SUFFIXES)


def holds(parts: Parts) -> bool:
    return "weight_packed" in parts or fp8.holds(parts)


def describe(name: str, parts: Parts, settings: Settings) -> PackedLinear:
    group = _config_group(name, settings)
    declared, activations = group.get("weights") or {}, _activations(name, group.get("input_activations"))
    if "weight_packed" not in parts:
        if "weight_zero_point" in parts and parts["weight_zero_point"].read().view(np.uint8).any():
            raise QuantkitError(f"{name} has unpacked asymmetric weights, which are not implemented.")
        return fp8.describe_bytes(name, parts, declared.get("block_structure"), activations)
    rows, words = require_tensor(name, parts, "weight_packed", None, None, words=True)
    require_tensor(name, parts, "weight_shape", 2)
    columns = int(parts["weight_shape"].read()[1])
    bits = 32 * words // max(columns, 1)
    if bits not in (2, 4, 8) or bits * columns != 32 * words or activations != "unquantized":
        raise QuantkitError(
            f"{name} is packed in a way that is not implemented ({declared.get('num_bits')} bits, {columns} inputs, "
            f"{activations} activations). quantkit reads whole words of 2, 4 or 8 bits with 16-bit activations."
        )
    _, groups = require_tensor(name, parts, "weight_scale", rows, None)
    scheme = Scheme(bits, stored_group_size(name, columns, groups, declared.get("group_size")))
    if "weight_zero_point" in parts or not declared.get("symmetric", True):
        require_tensor(name, parts, "weight_zero_point", -(-rows * bits // 32), groups, words=True)
        scheme = replace(scheme, symmetric=bool((_zeros(parts, bits) == scheme.middle).all()))
    if "weight_g_idx" in parts:
        require_tensor(name, parts, "weight_g_idx", columns)
        order = group_order(name, parts["weight_g_idx"].read(), scheme.group_width(columns))
        scheme = replace(scheme, act_order=order is not None)
    return PackedLinear(rows, columns, scheme)


def _config_group(name: str, settings: Settings) -> Settings:
    """The group that targets a module. A name or a pattern wins over a class."""
    by_class: Settings = {}
    for group in (settings.get("config_groups") or {}).values():
        for target in group.get("targets", ()):
            if target == name or (target.startswith("re:") and _pattern(target).match(name)):
                return group
            if target == "Linear":
                by_class = group
    return by_class


def _pattern(target: str) -> re.Pattern[str]:
    try:
        return re.compile(target.removeprefix("re:"))
    except re.error as error:
        raise QuantkitError(
            f"The quantization config's target {target!r} is no regular expression: {error}."
        ) from error


def _activations(name: str, declared: Settings | None) -> Activations:
    if not declared:
        return "unquantized"
    if declared.get("num_bits") != 8 or (declared.get("dynamic") and not declared.get("symmetric", True)):
        raise QuantkitError(f"{name} has input_activations that are not implemented: {dict(declared)}.")
    return "dynamic" if declared.get("dynamic") else "static"


def read(parts: Parts, linear: PackedLinear, settings: Settings) -> QuantizedWeight:
    if "weight_packed" not in parts:
        return fp8.read(parts, linear, settings)
    scheme = linear.scheme
    zeros = None if scheme.symmetric else _zeros(parts, scheme.bits)
    order = group_order("", parts["weight_g_idx"].read(), scheme.group_size) if scheme.act_order else None
    return integer_weight(linear, parts["weight_packed"].read(), parts["weight_scale"].read(), zeros, order)


def _zeros(parts: Parts, bits: int) -> np.ndarray:
    return unpack(parts["weight_zero_point"].read().T, bits).T[: parts["weight_packed"].shape[0]]


def obstacle(contents: Contents) -> str | None:
    if any(scheme.act_order for scheme in contents.schemes):
        return "its current loaders reject act-order groups"
    return None


def storage(scheme: Scheme) -> str:
    if scheme.number == "float":
        return "float-quantized"
    return "pack-quantized" if scheme.activations == "unquantized" else "int-quantized"


def tensors(weight: QuantizedWeight, contents: Contents) -> dict[str, np.ndarray]:
    if storage(weight.scheme) != "pack-quantized":
        return fp8.tensors(weight)
    shape = np.array(weight.shape, np.int64)
    result = {"weight_packed": weight.words, "weight_scale": weight.scales, "weight_shape": shape}
    if weight.zeros is not None:
        result["weight_zero_point"] = pack(weight.zeros.T, weight.scheme.bits).T
    return result


def settings(contents: Contents) -> dict[str, Any]:
    groups = {}
    for index, scheme in enumerate(contents.schemes):
        names = [name for name, linear in contents.packed.items() if linear.scheme == scheme]
        # The head is no Linear in vLLM.
        targets = _portable(names if len(contents.schemes) > 1 else ["Linear", *filter(is_head, names)])
        groups[f"group_{index}"] = {"targets": targets, **_group_settings(scheme)}
    kinds = {storage(scheme) for scheme in contents.schemes}
    return {
        "quant_method": "compressed-tensors",
        "format": kinds.pop() if len(kinds) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": _portable(contents.dense),
    }


def _portable(names: Iterable[str]) -> list[str]:
    """Each loader nests the halves of a multimodal model in its own way, so their modules are named by patterns."""

    def pattern(name: str) -> str:
        if VISION.match(name):
            return f"re:.*{re.escape(name.removeprefix('model.').partition('.')[0])}.*"
        inner = name.removeprefix(TEXT_PREFIX)
        return name if inner == name else f"re:.*{re.escape(inner.removeprefix('model.'))}$"

    return list(dict.fromkeys(map(pattern, names)))


def _group_settings(scheme: Scheme) -> dict[str, Any]:
    number = {"num_bits": scheme.bits, "type": scheme.number, "symmetric": scheme.symmetric}
    grouped: dict[str, Any] = {"strategy": "group", "group_size": scheme.group_size}
    weights, inputs = grouped, {"strategy": "token"}
    if scheme.group_rows > 1:
        weights, inputs = {"strategy": "block", "block_structure": [scheme.group_rows, scheme.group_size]}, grouped
    elif scheme.group_size == PER_CHANNEL:
        weights = {"strategy": "channel"}
    return {
        "format": storage(scheme),
        "weights": number | weights | {"dynamic": False},
        "input_activations": number | inputs | {"dynamic": True} if scheme.activations == "dynamic" else None,
    }


LAYOUT = Layout(SUFFIXES, holds, describe, read)
FORMAT = Format(obstacle, tensors, settings)
