"""GPTQ: `qweight` [inputs packed, outputs], `qzeros` [groups, outputs packed], `scales` and `g_idx`.

Version 1 stores each zero point minus one, so it has no portable encoding of zero. Asymmetric weights are written as
version 2, which stores them as they are.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from quantkit.architectures.blocks import is_head
from quantkit.errors import QuantkitError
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
from quantkit.weights import QuantizedWeight, Scheme, pack, unpack

MISLABELLED = "quantkit_mislabelled"  # a setting: the zero points are of the other version
FUSED_IN_VLLM = {"q_proj": "qkv_proj", "gate_proj": "gate_up_proj"}


def describe(name: str, parts: Parts, settings: Settings) -> PackedLinear:
    groups, rows = require_tensor(name, parts, "scales", None, None)
    bits = 32 * require_tensor(name, parts, "qzeros", groups, None, words=True)[1] // rows
    words, _ = require_tensor(name, parts, "qweight", None, rows, words=True)
    if bits not in (2, 3, 4, 8) or 32 * words % bits:
        raise QuantkitError(f"{name} has {bits}-bit codes. quantkit reads GPTQ with 2, 3, 4 or 8 bits.")
    columns = 32 * words // bits
    group_size = stored_group_size(name, columns, groups, settings.get("group_size"))
    if "g_idx" in parts or (settings.get("desc_act") and groups > 1 and not settings.get("static_groups")):
        require_tensor(name, parts, "g_idx", columns)
    order = _order(name, parts, Scheme(bits, group_size).group_width(columns))
    symmetric = bool((_zeros(parts, bits, settings) == 2 ** (bits - 1)).all())
    return PackedLinear(rows, columns, Scheme(bits, group_size, symmetric, act_order=order is not None))


def read(parts: Parts, linear: PackedLinear, settings: Settings) -> QuantizedWeight:
    scheme = linear.scheme
    zeros = None if scheme.symmetric else _zeros(parts, scheme.bits, settings).T
    order = _order("", parts, scheme.group_width(linear.columns)) if scheme.act_order else None
    return integer_weight(linear, parts["qweight"].read().T, parts["scales"].read().T, zeros, order)


def _order(name: str, parts: Parts, width: int) -> np.ndarray | None:
    return group_order(name, parts["g_idx"].read(), width) if "g_idx" in parts else None


def _zeros(parts: Parts, bits: int, settings: Settings) -> np.ndarray:
    words, rows, middle = parts["qzeros"].read(), parts["scales"].shape[1], 2 ** (bits - 1)
    stored = unpack(words, bits)[:, :rows]
    # Symmetric files often name the wrong version, and their zeros give it away.
    if settings.get("sym", True) and any((stored == value).all() for value in (middle, middle - 1)):
        return np.full_like(stored, middle)
    if _holds_version_2(settings):
        return stored
    if bits != 3 and "gptqmodel" in str(settings.get("meta")):
        # gptqmodel subtracts from whole words, so a zero point of 0 has borrowed from its neighbour.
        return unpack(words.view(np.uint32) + np.uint32(0xFFFFFFFF // (2**bits - 1)), bits)[:, :rows]
    return (stored + np.uint8(1)) & np.uint8(2**bits - 1)


def _holds_version_2(settings: Settings) -> bool:
    return bool(settings["checkpoint_format"] == "gptq_v2") != (MISLABELLED in settings)


def is_mislabelled(parts: Mapping[str, Parts], linears: Mapping[str, PackedLinear], settings: Settings) -> bool:
    """A trained row's weights average close to zero. Under the wrong version they average a whole step, in every layer.

    A step of 8-bit codes is too small to tell by.
    """
    names = [name for name, own in linears.items() if not own.scheme.symmetric and own.scheme.bits <= 4]

    def is_off(name: str) -> bool:
        bits = linears[name].scheme.bits
        codes = unpack(parts[name]["qweight"].read()[:, :64].T, bits)
        steps = codes.mean(1) - _zeros(parts[name], bits, settings)[:, :64].mean(0)
        return bool(np.median(np.abs(steps - (1 if _holds_version_2(settings) else -1))) < 0.25)

    return bool(names) and all(map(is_off, names[:: -(-len(names) // 8)]))


def names_wrong_version(parts: Parts, linear: PackedLinear, settings: Settings) -> bool:
    """Would a loader that trusts the config read this layer's zero points one off?"""
    stored = int(unpack(parts["qzeros"].read()[:1], linear.scheme.bits)[0, 0])
    zero = stored + (settings["checkpoint_format"] == "gptq")
    return zero != linear.scheme.middle if linear.scheme.symmetric else MISLABELLED in settings


def obstacle(contents: Contents) -> str | None:
    if any(scheme.number == "float" for scheme in contents.schemes):
        return "it holds integers, and these weights are FP8"
    for name, linear in contents.packed.items():
        if linear.rows % (32 // linear.scheme.bits):
            return f"it packs {32 // linear.scheme.bits} outputs to a word, and {name} has {linear.rows}"
    return None


def is_version_1(contents: Contents) -> bool:
    return all(scheme.symmetric for scheme in contents.schemes)


def tensors(weight: QuantizedWeight, contents: Contents) -> dict[str, np.ndarray]:
    bits, columns = weight.scheme.bits, weight.shape[1]
    words, groups = weight.words, np.arange(columns, dtype=np.int32) // weight.scheme.group_width(columns)
    if weight.order is not None:
        places = np.argsort(weight.order)
        words, groups = pack(weight.codes().take(places, axis=1), bits), groups[places]
    zeros = weight.zero_points() - np.uint8(is_version_1(contents))
    return {"qweight": words.T, "qzeros": pack(zeros.T, bits), "scales": weight.scales.T, "g_idx": groups}


def scheme_settings(scheme: Scheme) -> dict[str, Any]:
    return {"bits": scheme.bits, "group_size": scheme.group_size, "sym": scheme.symmetric}


def settings(contents: Contents) -> dict[str, Any]:
    usual = contents.schemes[0]
    result = {
        "quant_method": "gptq",
        **scheme_settings(usual),
        "desc_act": any(scheme.act_order for scheme in contents.schemes),
        "checkpoint_format": "gptq" if is_version_1(contents) else "gptq_v2",
        "lm_head": any(map(is_head, contents.packed)),
    }
    overrides: dict[str, Any] = {f"-:{_pattern(name)}": {} for name in contents.skipped}
    for name, linear in contents.packed.items():
        if scheme_settings(linear.scheme) != scheme_settings(usual):
            overrides[f"+:{_pattern(name)}"] = scheme_settings(linear.scheme)
    if overrides:
        result["dynamic"] = overrides
    if contents.skipped:
        # optimum matches these as suffixes and vLLM as substrings. Only whole names mean the same to both.
        result["modules_in_block_to_quantize"] = [list(contents.packed)]
    return result


def _pattern(name: str) -> str:
    """Match one module, and the fused module that it begins in vLLM."""
    parent, dot, leaf = name.rpartition(".")
    leaves = f"({leaf}|{FUSED_IN_VLLM[leaf]})" if leaf in FUSED_IN_VLLM else re.escape(leaf)
    return f"{re.escape(parent + dot)}{leaves}$"


LAYOUT = Layout(("qweight", "qzeros", "scales", "g_idx"), lambda parts: "qweight" in parts, describe, read)
FORMAT = Format(obstacle, tensors, settings, sidecar="quantize_config.json")
