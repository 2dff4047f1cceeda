"""Multiply prepared rows by strips of weights."""

from functools import cache
from typing import Any

import numpy as np

from quantkit.kernels.activations import OUTLIER_BYTES
from quantkit.kernels.compiler import helper, native
from quantkit.kernels.emitter import FLOAT16, LANES
from quantkit.kernels.lanes import floats, load, load_field, load_stored, splat, store, words
from quantkit.kernels.program import record, task_signature
from quantkit.kernels.strips import Encoding
from quantkit.kernels.tiles import AHEAD, HALVES, LINE, SLOT_TAIL, STREAMS, TOKENS, WIDTH, float_tile, integer_tile

MATMUL = record(
    "weights", "strip_bytes", "blocks", "slots", "outliers", "bias", "out", "stride", "accumulate", factor=np.float32
)


def slot_bytes(encoding: Encoding) -> int:
    return encoding.block + SLOT_TAIL if encoding.bits else 4 * WIDTH


def slots_per_row(encoding: Encoding) -> int:
    return 2 if encoding.bits == 8 else 1


@helper
def clear(address: int, tokens: int) -> None:
    """Zero the first rows of a tile."""
    tile = floats(address, 0)
    for i in range(0, tokens * WIDTH, LANES):
        store(tile, i, splat(0))


@cache
def matmul_kernel(encoding: Encoding) -> Any:
    """An item is four strips. Within a task each of the four streams runs on from one strip into the next."""
    bits, block, asymmetric, kind = encoding
    slot, terms = slot_bytes(encoding), slots_per_row(encoding)
    per_word = 32 // (bits or 32)
    code_bytes = LINE * block // per_word

    def matmul(op: Any, start: int, stop: int, rows: int, scratch: int) -> None:
        count, tile = stop - start, floats(scratch, 0)
        stride = count * op.strip_bytes
        for first in range(0, rows * terms, TOKENS):
            tokens, slots = min(TOKENS, rows * terms - first), op.slots + first * op.blocks * slot
            for strip in range(STREAMS * start, STREAMS * start + count):
                weights = op.weights + strip * op.strip_bytes
                clear(scratch, tokens)
                if bits:
                    integer_tile(bits, block, asymmetric, weights, stride, op.blocks, slots, tokens, scratch)
                else:
                    float_tile(kind, weights, stride, AHEAD, op.blocks, slots, tokens, scratch)
                for token in range(0, tokens, terms):
                    row = (first + token) // terms
                    outliers = op.outliers + row * OUTLIER_BYTES
                    for pair in range(2, 2 * words(outliers)[0] + 2 if bits else 0, 2):
                        column, value = words(outliers)[pair], splat(floats(outliers, 1)[pair])
                        for stream in range(STREAMS):
                            codes = (
                                weights + stream * stride + column // block * (code_bytes + HALVES * (1 + asymmetric))
                            )
                            line = codes + column % block // per_word * LINE
                            code = load_field(line, column % per_word * bits, (1 << bits) - 1)
                            code -= (
                                load_stored(FLOAT16, codes + code_bytes + HALVES) if asymmetric else splat(2**bits // 2)
                            )
                            place = token * WIDTH + stream * LANES
                            store(
                                tile, place, load(tile, place) + code * load_stored(FLOAT16, codes + code_bytes) * value
                            )
                    _write(op, floats(scratch, token * WIDTH), terms, row, strip, count)

    return native(matmul, task_signature(MATMUL), *encoding)


@helper
def _write(op: Any, sums: Any, terms: int, row: int, strip: int, count: int) -> None:
    out = floats(op.out, row * op.stride)
    for stream in range(STREAMS):
        column, value = (strip + stream * count) * LANES, load(sums, stream * LANES)
        if terms == 2:
            value += load(sums, WIDTH + stream * LANES)
        if op.bias:
            value += load(floats(op.bias, 0), column)
        value *= splat(op.factor)
        if op.accumulate:
            value += load(out, column)
        store(out, column, value)
