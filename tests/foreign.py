"""Checkpoints as other tools write them, packed here bit by bit with none of quantkit's code."""

import shutil

import numpy as np

from quantkit.weights import BFLOAT16, FLOAT8
from tests.tiny import read_json, replace_tensors, tensors_of, write_json


def words(codes, bits):
    """Pack the last axis as one stream of bits."""
    stream = (codes[..., None] >> np.arange(bits) & 1).astype(np.uint8).reshape(*codes.shape[:-1], -1)
    return np.ascontiguousarray(np.packbits(stream, axis=-1, bitorder="little")).view(np.int32)


def integers(shape, bits=4, group=64, symmetric=True, shuffled=False, dtype=np.float16):
    """Random codes, zeros, scales and group indices, and the weights that they stand for."""
    random, (rows, columns) = np.random.default_rng(shape), shape
    groups = np.arange(columns, dtype=np.int32) // (columns if group == -1 else group)
    groups = random.permutation(groups) if shuffled else groups
    grid = rows, groups.max() + 1
    codes = random.integers(2**bits, size=shape)
    zeros = np.full(grid, 2 ** (bits - 1)) if symmetric else random.integers(2**bits, size=grid)
    scales = (random.uniform(0.05, 0.15, grid) * random.choice([-1, 1], grid) / 2**bits).astype(dtype)
    return (
        codes,
        zeros,
        scales,
        groups,
        ((codes - zeros[:, groups]) * scales.astype(np.float32)[:, groups]).astype(np.float32),
    )


def gptq(version=1, g_idx=True, zero_bias=False, bits=4, **options):
    def make(shape):
        codes, zeros, scales, groups, weights = integers(shape, bits, **options)
        stored = words(zeros.T if version != 1 else (zeros.T - 1) % 2**bits, bits)
        if version == "borrowing":
            stored = (stored.view(np.uint32) - np.uint32(0x11111111)).view(np.int32)
        parts = {"qweight": words(codes, bits).T, "qzeros": stored, "scales": scales.T}
        parts |= {"g_idx": groups} if g_idx else {}
        return parts | ({"bias": np.zeros(shape[0], np.float16)} if zero_bias else {}), weights

    return make


def awq(**options):
    def interleaved(codes):
        return words(
            codes.T.reshape(codes.shape[1], -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(codes.shape[1], -1), 4
        )

    def make(shape):
        codes, zeros, scales, _, weights = integers(shape, symmetric=False, **options)
        return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, weights

    return make


def packed(bits=4, **options):
    def make(shape):
        codes, zeros, scales, groups, weights = integers(shape, bits, dtype=BFLOAT16, **options)
        parts = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": np.array(shape)}
        parts |= {} if options.get("symmetric", True) else {"weight_zero_point": words(zeros.T, bits).T}
        return parts | ({"weight_g_idx": groups} if options.get("shuffled") else {}), weights

    return make


def int8(shape):
    codes, _, scales, _, weights = integers(shape, 8, -1, dtype=BFLOAT16)
    return {"weight": (codes - 128).astype(np.int8), "weight_scale": scales}, weights


def fp8(block=None):
    def make(shape):
        random = np.random.default_rng(shape)
        codes = random.normal(0, 50, shape).astype(FLOAT8)
        if block is None:
            parts = {"weight_scale": np.array(1e-3, np.float32), "input_scale": np.array(0.1, np.float32)}
            return parts | {"weight": codes}, codes.astype(np.float32) * np.float32(1e-3)
        scales = random.uniform(5e-4, 1e-3, [-(-size // block) for size in shape]).astype(np.float32)
        spread = scales.repeat(block, 0).repeat(block, 1)[: shape[0], : shape[1]]
        return {"weight": codes, "weight_scale_inv": scales}, codes.astype(np.float32) * spread

    return make


def write(original, folder, make, settings, place="config.json", only="_proj", file="model.safetensors"):
    """Replace a model's linears, and return the weights that a reader should find."""
    shutil.copytree(original, folder)
    tensors, expected = tensors_of(original), {}
    for name in [name.removesuffix(".weight") for name in tensors if "_proj" in name and only in name]:
        parts, expected[name] = make(tensors.pop(f"{name}.weight").shape)
        tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in parts.items()}
    replace_tensors(folder, tensors, file)
    if place.endswith("_config.json"):
        write_json(folder / place, settings)
    else:
        own = {
            "config.json": {"quantization_config": settings},
            "text_config": {"text_config": {"quantization_config": settings}},
        }
        write_json(folder / "config.json", read_json(folder / "config.json") | own.get(place, {place: settings}))
    return expected
