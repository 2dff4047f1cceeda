"""AWQ's gemm packing: `qweight` [inputs, outputs packed], `qzeros` [groups, outputs packed] and `scales`."""

from typing import Any

import numpy as np

from quantkit.architectures.blocks import is_head
from quantkit.formats import gptq
from quantkit.formats.layout import (
    Contents,
    Format,
    Layout,
    PackedLinear,
    Parts,
    Settings,
    integer_weight,
    require_tensor,
    stored_group_size,
)
from quantkit.weights import QuantizedWeight, Scheme, pack, unpack

OUTPUT_OF_NIBBLE = np.array([0, 2, 4, 6, 1, 3, 5, 7])
NIBBLE_OF_OUTPUT = np.argsort(OUTPUT_OF_NIBBLE)


def describe(name: str, parts: Parts, settings: Settings) -> PackedLinear:
    columns, words = require_tensor(name, parts, "qweight", None, None, words=True)
    groups, rows = require_tensor(name, parts, "scales", None, 8 * words)
    require_tensor(name, parts, "qzeros", groups, words, words=True)
    group_size = stored_group_size(name, columns, groups, settings.get("group_size"))
    return PackedLinear(rows, columns, Scheme(4, group_size, symmetric=bool((_zeros(parts) == 8).all())))


def read(parts: Parts, linear: PackedLinear, settings: Settings) -> QuantizedWeight:
    stored = parts["qweight"].read()
    tiles = _transpose_nibbles(stored.reshape(-1, 8, stored.shape[1]).transpose(1, 0, 2))
    words = np.stack([tiles[nibble] for nibble in NIBBLE_OF_OUTPUT], axis=-1).reshape(-1, linear.rows)
    return integer_weight(linear, words.T, parts["scales"].read().T, _zeros(parts).T, None)


def _zeros(parts: Parts) -> np.ndarray:
    nibbles = unpack(parts["qzeros"].read(), 4)
    return nibbles.reshape(len(nibbles), -1, 8)[..., NIBBLE_OF_OUTPUT].reshape(len(nibbles), -1)


def _transpose_nibbles(words: np.ndarray) -> np.ndarray:
    """Given words [8, ...], make nibble j of word i nibble i of word j. This never unpacks, which is 5x slower."""
    tiles = words.view(np.uint32).copy()
    for distance, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        for low in (i for i in range(8) if not i & distance):
            swapped = ((tiles[low] >> 4 * distance) ^ tiles[low + distance]) & mask
            tiles[low + distance] ^= swapped
            tiles[low] ^= swapped << 4 * distance
    return tiles.view(np.int32)


def obstacle(contents: Contents) -> str | None:
    if any(scheme.bits != 4 for scheme in contents.schemes):
        return "it holds 4-bit weights only"
    if any(scheme.act_order for scheme in contents.schemes):
        return "it has no g_idx, which act-order weights need"
    if len({scheme.group_size for scheme in contents.schemes}) > 1:
        return "it has one group size for all layers"
    return gptq.obstacle(contents)


def tensors(weight: QuantizedWeight, contents: Contents) -> dict[str, np.ndarray]:
    rows, columns = weight.shape
    tiles = _transpose_nibbles(np.stack([weight.words.T[:, output::8] for output in OUTPUT_OF_NIBBLE]))
    zeros = weight.zero_points().T.reshape(-1, rows // 8, 8)[..., OUTPUT_OF_NIBBLE].reshape(-1, rows)
    return {
        "qweight": tiles.transpose(1, 0, 2).reshape(columns, -1),
        "qzeros": pack(zeros, 4),
        "scales": weight.scales.T,
    }


def settings(contents: Contents) -> dict[str, Any]:
    return {
        "quant_method": "awq",
        "bits": 4,
        "group_size": contents.schemes[0].group_size,
        "zero_point": True,  # also for symmetric weights: without it vLLM leaves Marlin
        "version": "gemm",
        "lm_head": any(map(is_head, contents.packed)),
        "modules_to_not_convert": list(contents.dense) if contents.skipped else None,
    }


LAYOUT = Layout(("qweight", "qzeros", "scales"), lambda parts: "qweight" in parts, describe, read)
FORMAT = Format(obstacle, tensors, settings)
