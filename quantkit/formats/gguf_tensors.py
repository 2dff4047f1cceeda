"""Quantized weights as GGUF blocks of 32. The codes are repacked and each scale repeated, so no value changes."""

import numpy as np

from quantkit.architectures.families import FAMILIES
from quantkit.architectures.llama_shape import why_not_llama_shaped
from quantkit.errors import QuantkitError
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.layout import Contents
from quantkit.weights import QuantizedWeight, Scheme

BLOCK = 32


def obstacle(contents: Contents, source: Checkpoint) -> str | None:
    model = source.known
    if model is None or model.family.gguf is None:
        return f"quantkit writes it for {', '.join(name for name, own in FAMILIES.items() if own.gguf)} models only"
    untranslated = model["hidden_act"] != "silu" or model.rope()["rope_type"] in ("longrope", "yarn")
    if reason := why_not_llama_shaped(model) or "it has LongRoPE, YaRN or another activation than SiLU" * untranslated:
        return f"{reason}, which quantkit does not translate for llama.cpp"
    for name, linear in contents.packed.items():
        scheme = linear.scheme
        if scheme.number == "float" or (scheme.bits > 4 and not scheme.symmetric):
            return f"it has no block type for {scheme}"
        if scheme.act_order or linear.columns % BLOCK or scheme.group_width(linear.columns) % BLOCK:
            return f"its blocks are 32 consecutive inputs, and {name} has {linear.columns} in {scheme}"
    return None


def block_type(scheme: Scheme) -> str:
    """Q4_1 would round each group's offset, so asymmetric int4 takes a fifth bit instead."""
    return "Q8_0" if scheme.bits > 4 else "Q4_0" if scheme.symmetric else "Q5_0"


def block_bytes(scheme: Scheme) -> int:
    return {"Q4_0": 18, "Q5_0": 22, "Q8_0": 34}[block_type(scheme)]


def blocks(name: str, weight: QuantizedWeight) -> np.ndarray:
    """Return uint8 [rows, bytes]."""
    (rows, columns), kind = weight.shape, block_type(weight.scheme)
    scales = weight.scales.astype(np.float16, copy=False)
    if scales.dtype != weight.scales.dtype and not np.array_equal(scales.astype(weight.scales.dtype), weight.scales):
        raise QuantkitError(
            f"The gguf format cannot hold this checkpoint exactly: its scales are fp16, and those of {name} need "
            f"{weight.scales.dtype}. Use --format compressed-tensors or gptq."
        )
    groups = np.arange(0, columns, BLOCK) // weight.scheme.group_width(columns)
    codes = weight.codes().reshape(rows, -1, BLOCK)
    result = np.empty((rows, len(groups), block_bytes(weight.scheme)), np.uint8)
    result[..., :2].view(np.float16)[..., 0] = scales[:, groups]
    if kind == "Q8_0":
        result[..., 2:] = codes ^ np.uint8(0x80)
        return result.reshape(rows, -1)
    if kind == "Q5_0":
        codes = codes + (np.uint8(16) - weight.zero_points()[:, groups, None])
        result[..., 2:6] = np.packbits(codes >= 16, bitorder="little").reshape(rows, -1, 4)
        codes &= np.uint8(15)
    quarters = codes.view(np.uint64)  # a byte holds codes j and j + 16; eight bytes at a time
    nibbles = result[..., -16:].view(np.uint64)
    for index in (0, 1):
        nibbles[..., index] = quarters[..., index] | quarters[..., index + 2] << np.uint64(4)
    return result.reshape(rows, -1)
