"""Compute a linear's input row and write it into the tiles' slots.

Rounding inputs to int8 would add a tenth or more to an int4 model's KL divergence, nearly all of it because a few huge
values set their blocks' scales. So those outliers, about 0.2% of the values, are set aside and multiplied in floats.
Against 8-bit weights each value takes two 7-bit terms, in consecutive slots. A row's result depends on that row alone.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from quantkit.kernels.compiler import helper, native
from quantkit.kernels.emitter import INT8, LANES
from quantkit.kernels.lanes import (
    evens_first,
    exp,
    floats,
    keep,
    largest,
    load,
    magnitude,
    maximum,
    minimum,
    nearest,
    splat,
    store,
    store_whole,
    total,
    words,
)
from quantkit.kernels.program import record, task_signature
from quantkit.kernels.tiles import SLOT_TAIL, TOKENS, WIDTH

COPY, RMS_NORM, LAYER_NORM, SILU, GELU = range(5)
OUTLIER_RATIO = 10  # to the row's root mean square, itself taken with the largest values clipped
MOST_OUTLIERS = 127
OUTLIER_BYTES = 8 * (MOST_OUTLIERS + 1)  # per row: a count, then pairs of a column and its value

PREPARE = record(
    "function",
    "source",
    "stride",
    "other",  # the norm's weights, or any rows that the activation multiplies
    "shift",  # the norm's bias
    "out",  # this and the next are for `norm_kernel`
    "accumulate",
    "columns",
    "order",
    "bits",
    "block",
    "blocks",
    "slots",
    "outliers",
    epsilon=np.float32,
)


@helper
def mean_square(row: Any, columns: int, ceiling: float) -> float:
    """`row` is padded with zeros to whole vectors."""
    squares, limit = splat(0), splat(ceiling)
    for i in range(0, columns, LANES):
        value = minimum(magnitude(load(row, i)), limit)
        squares += value * value
    return total(squares) / columns


@helper
def rms_norm(source: Any, weights: Any, columns: int, epsilon: float, out: Any) -> None:
    factor = splat(1 / math.sqrt(mean_square(source, columns, math.inf) + epsilon))
    for i in range(0, columns, LANES):
        store(out, i, load(source, i) * factor * load(weights, i))


@helper
def _compute_row(op: Any, index: int, out: Any) -> None:
    source = floats(op.source, index * op.stride)
    if op.function == RMS_NORM:
        rms_norm(source, floats(op.other, 0), op.columns, op.epsilon, out)
    elif op.function == LAYER_NORM:
        sums = splat(0)
        for i in range(0, op.columns, LANES):
            sums += load(source, i)
        mean = splat(total(sums) / op.columns)
        for i in range(0, op.columns, LANES):
            store(out, i, keep(load(source, i) - mean, 0, op.columns - i, 0))
        rms_norm(out, floats(op.other, 0), op.columns, op.epsilon, out)
        for i in range(0, op.columns, LANES):
            store(out, i, load(out, i) + load(floats(op.shift, 0), i))
    elif op.function != COPY:
        # Each is x times the sigmoid of a polynomial.
        linear, cubic = (splat(-1), splat(0)) if op.function == SILU else (splat(-1.59576912), splat(-0.07135482))
        for i in range(0, op.columns, LANES):
            x = load(source, i)
            value = x / (splat(1) + exp(x * (linear + cubic * x * x)))
            store(out, i, value * load(floats(op.other, index * op.stride), i) if op.other else value)
    else:
        for i in range(0, op.columns, LANES):
            store(out, i, load(source, i))
    for i in range(op.columns - op.columns % LANES, op.blocks * op.block, LANES):
        store(out, i, keep(load(out, i), 0, op.columns - i, 0))


@helper
def _peak(row: Any, start: int, stop: int) -> float:
    peaks = splat(1e-30)
    for i in range(start, stop, LANES):
        peaks = maximum(magnitude(load(row, i)), peaks)
    return largest(peaks)


@helper
def _set_aside(row: Any, start: int, stop: int, limit: float, outliers: int) -> None:
    columns, values = words(outliers), floats(outliers, 0)
    for first in range(start, stop, LANES):
        if largest(magnitude(load(row, first))) > limit:
            for i in range(first, first + LANES):
                if abs(row[i]) > limit and columns[0] < MOST_OUTLIERS:
                    columns[0] += 1
                    columns[2 * columns[0]], values[2 * columns[0] + 1] = i, row[i]
                    row[i] = 0


@helper
def _round_row(op: Any, index: int, row: Any) -> None:
    terms, levels = (1, 127) if op.bits == 4 else (2, 63)
    slot_bytes, token = op.block + SLOT_TAIL, index * terms
    slots = op.slots + (token // TOKENS * op.blocks * TOKENS + token % TOKENS) * slot_bytes
    outliers = op.outliers + index * OUTLIER_BYTES
    words(outliers)[0] = 0
    ceiling = 3 * math.sqrt(mean_square(row, op.columns, math.inf))
    limit = OUTLIER_RATIO * math.sqrt(mean_square(row, op.columns, ceiling))
    for block in range(op.blocks):
        start, stop = block * op.block, (block + 1) * op.block
        peak = _peak(row, start, stop)
        if peak > limit:
            _set_aside(row, start, stop, limit, outliers)
            peak = _peak(row, start, stop)
        scale = max(peak, 1e-20) / levels
        for term in range(terms):
            slot = slots + (block * TOKENS + term) * slot_bytes
            sums, step, inverse = splat(0), splat(scale), splat(1 / scale)
            for i in range(start, stop, LANES):
                codes = nearest(load(row, i) * inverse)
                sums += codes
                if terms == 1:
                    codes = evens_first(codes)
                else:
                    store(row, i, load(row, i) - codes * step)
                store_whole(INT8, slot + i - start, codes)
            tail = floats(slot + op.block, 0)
            tail[0], tail[1] = scale, -scale * total(sums)
            scale /= 2 * levels


@helper
def fill_float_slots(row: Any, blocks: int, slots: int, token: int) -> None:
    for block in range(blocks):
        slot = floats(slots, ((token // TOKENS * blocks + block) * TOKENS + token % TOKENS) * WIDTH)
        for i in range(0, WIDTH, LANES):
            store(slot, i, load(row, block * WIDTH + i))


@cache
def prepare_kernel() -> Any:
    def prepare(op: Any, start: int, stop: int, rows: int, scratch: int) -> None:
        row, unordered = floats(scratch, 0), floats(scratch, op.blocks * op.block)
        for index in range(start, stop):
            _compute_row(op, index, unordered if op.order else row)
            if op.order:
                order = words(op.order)
                for i in range(op.blocks * op.block):
                    row[i] = unordered[order[i]] if i < op.columns else 0
            if op.bits:
                _round_row(op, index, row)
            else:
                fill_float_slots(row, op.blocks, op.slots, index)

    return native(prepare, task_signature(PREPARE))


@cache
def norm_kernel() -> Any:
    """Write the computed rows to `out` as floats, or add them there."""

    def norm(op: Any, start: int, stop: int, rows: int, scratch: int) -> None:
        row = floats(scratch, 0)
        for index in range(start, stop):
            _compute_row(op, index, row)
            out = floats(op.out, index * op.stride)
            for i in range(0, op.columns, LANES):
                store(out, i, load(out, i) + load(row, i) if op.accumulate else load(row, i))

    return native(norm, task_signature(PREPARE))
