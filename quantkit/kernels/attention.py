"""Rotary positions, the paged KV cache and attention over it.

A page holds 64 tokens. For each block and KV head it has the keys as four strips of 16 tokens, the values as strips of
16 dimensions, then a scale per token for each. They are int16 or int8: unlike fp16 that cannot overflow.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from quantkit.kernels import PAGE_TOKENS
from quantkit.kernels.activations import fill_float_slots, rms_norm
from quantkit.kernels.compiler import helper, native
from quantkit.kernels.emitter import LANES, STORED
from quantkit.kernels.lanes import (
    exp,
    floats,
    integers,
    keep,
    largest,
    load,
    magnitude,
    maximum,
    nearest,
    scatter_whole,
    splat,
    store,
    store_whole,
    total,
)
from quantkit.kernels.matmul import clear
from quantkit.kernels.program import record, task_signature
from quantkit.kernels.tiles import TOKENS, WIDTH, float_tile

PAGE = PAGE_TOKENS
assert PAGE == WIDTH
TILE_BYTES = 4 * TOKENS * WIDTH
# The columns of the table that describes a step's rows. PAGES is the address of the sequence's list of page
# addresses. RUN is how many consecutive rows of one sequence attend together, on the first of them, and else 0.
POSITION, PAGES, RUN, COLUMNS = range(4)

ATTENTION = record(
    "queries",
    "keys",
    "values",
    "out",
    "query_stride",  # of the output too
    "key_stride",  # of the values too
    "query_norm",
    "key_norm",
    "rotations",  # per row, the cosines and then the sines
    "rotary",  # how many dimensions of a head rotate
    "interleaved",  # in pairs of neighbours, not one from each half
    "temperatures",  # if any, a factor for each row's queries
    "table",
    "group",  # query heads for each KV head
    "head_dim",
    "blocks",  # of 64 dimensions
    "offset",  # of this model block within a page
    "window",
    "chunk",
    epsilon=np.float32,
    scale=np.float32,
    softcap=np.float32,
)


def head_bytes(kind: int, blocks: int) -> int:
    """What one KV head of one model block takes in a page."""
    return 2 * PAGE * (blocks * WIDTH * STORED[kind].itemsize + 4)


def scratch_bytes(blocks: int, pages: int) -> int:
    return TILE_BYTES * (2 * blocks + pages + 1)


@helper
def _copy_head(source: Any, op: Any, out: Any) -> None:
    for i in range(0, op.blocks * WIDTH, LANES):
        store(out, i, keep(load(source, i), 0, op.head_dim - i, 0))


@helper
def _rotate(source: Any, norm: int, op: Any, row: int, out: Any) -> None:
    _copy_head(source, op, out)
    if norm:
        rms_norm(out, floats(norm, 0), op.head_dim, op.epsilon, out)
    half, angles = op.rotary // 2, floats(op.rotations, row * op.rotary)
    if op.interleaved:
        for i in range(half):
            cosine, sine, even, odd = angles[i], angles[half + i], out[2 * i], out[2 * i + 1]
            out[2 * i], out[2 * i + 1] = even * cosine - odd * sine, odd * cosine + even * sine
        return
    for i in range(0, half - half % LANES, LANES):
        cosines, sines, low, high = load(angles, i), load(angles, half + i), load(out, i), load(out, half + i)
        store(out, i, low * cosines - high * sines)
        store(out, half + i, high * cosines + low * sines)
    for i in range(half - half % LANES, half):
        cosine, sine = angles[i], angles[half + i]
        out[i], out[half + i] = out[i] * cosine - out[half + i] * sine, out[half + i] * cosine + out[i] * sine


@helper
def _round_head(head: Any, size: int, levels: int) -> float:
    peaks = splat(1e-9)
    for i in range(0, size, LANES):
        peaks = maximum(magnitude(load(head, i)), peaks)
    scale = largest(peaks) / levels
    for i in range(0, size, LANES):
        store(head, i, nearest(load(head, i) * splat(1 / scale)))
    return scale


@cache
def remember_kernel(kind: int) -> Any:
    """Write keys and values into their pages. Items go through the rows for each KV head."""
    size = STORED[kind].itemsize
    line, levels = LANES * size, 2 ** (8 * size - 1) - 1

    def remember(op: Any, start: int, stop: int, rows: int, scratch: int) -> None:
        head, dims = floats(scratch, 0), op.blocks * WIDTH
        half = PAGE * dims * size
        for item in range(start, stop):
            row, kv_head = item % rows, item // rows
            entry, source = integers(op.table + 8 * COLUMNS * row), row * op.key_stride + kv_head * op.head_dim
            page, token = integers(entry[PAGES])[entry[POSITION] // PAGE], entry[POSITION] % PAGE
            keys = page + op.offset + kv_head * 2 * (half + 4 * PAGE)
            scales = floats(keys + 2 * half, token)
            _rotate(floats(op.keys, source), op.key_norm, op, row, head)
            scales[0] = _round_head(head, dims, levels)
            for i in range(0, dims, LANES):
                scatter_whole(
                    kind, keys + (token // LANES * dims + i) * line + token % LANES * size, line, load(head, i)
                )
            _copy_head(floats(op.values, source), op, head)
            scales[PAGE] = _round_head(head, dims, levels)
            for i in range(0, dims, LANES):
                store_whole(kind, keys + half + (i // LANES * PAGE + token) * line, load(head, i))

    return native(remember, task_signature(ATTENTION), kind)


@helper
def _first_seen(op: Any, position: int) -> int:
    return max(position + 1 - op.window, position - position % op.chunk)


@helper
def _weigh(op: Any, scores: int, pages: Any, scales: int, base: int, last: int, stop: int, factor: float) -> float:
    """Turn one query's products with the stored keys into weights for the stored values, and return their sum."""
    peaks, start = splat(-math.inf), _first_seen(op, stop - 1)
    for page in range(base, last + 1):
        own, key_scales = floats(scores + (page - base) * TILE_BYTES, 0), floats(pages[page] + scales, 0)
        for i in range(0, PAGE, LANES):
            first = page * PAGE + i
            logits = load(own, i) * load(key_scales, i) * splat(factor)
            if op.softcap:
                growth = exp(logits * splat(2 / op.softcap))
                logits = splat(op.softcap) * (growth - splat(1)) / (growth + splat(1))
            logits = keep(logits, start - first, stop - first, -math.inf)
            store(own, i, logits)
            peaks = maximum(logits, peaks)
    peak, sums = splat(largest(peaks)), splat(0)
    for page in range(base, last + 1):
        own, value_scales = floats(scores + (page - base) * TILE_BYTES, 0), floats(pages[page] + scales, PAGE)
        for i in range(0, PAGE, LANES):
            first = page * PAGE + i
            weights = keep(exp(load(own, i) - peak), start - first, stop - first, 0)
            sums += weights
            store(own, i, weights * load(value_scales, i))
    return total(sums)


@cache
def attend_kernel(kind: int) -> Any:
    """Items go through the rows for each KV head. The queries that share a run and that head share each read."""
    size = STORED[kind].itemsize
    line = LANES * size

    def attend(op: Any, start: int, stop: int, rows: int, scratch: int) -> None:
        sums, head = floats(scratch, 0), floats(scratch, TOKENS)
        queries, results = scratch + TILE_BYTES, scratch + (1 + op.blocks) * TILE_BYTES
        scores, dims = results + op.blocks * TILE_BYTES, op.blocks * WIDTH
        half = PAGE * dims * size
        for item in range(start, stop):
            row, kv_head = item % rows, item // rows
            entry = integers(op.table + 8 * COLUMNS * row)
            pages, position = integers(entry[PAGES]), entry[POSITION]
            base, last = _first_seen(op, position) // PAGE, (position + entry[RUN] - 1) // PAGE
            keys = op.offset + kv_head * 2 * (half + 4 * PAGE)
            for first in range(0, entry[RUN] * op.group, TOKENS):
                count = min(TOKENS, entry[RUN] * op.group - first)
                for query in range(count):
                    own = row + (first + query) // op.group
                    place = own * op.query_stride + (kv_head * op.group + (first + query) % op.group) * op.head_dim
                    _rotate(floats(op.queries, place), op.query_norm, op, own, head)
                    fill_float_slots(head, op.blocks, queries, query)
                for page in range(base, last + 1):
                    ahead = pages[page + 1] - pages[page] if page < last else pages[base] + half - pages[page]
                    tile = scores + (page - base) * TILE_BYTES
                    clear(tile, count)
                    float_tile(kind, pages[page] + keys, dims * line, ahead, op.blocks, queries, count, tile)
                for query in range(count):
                    seen = position + (first + query) // op.group + 1
                    factor = op.scale
                    if op.temperatures:
                        factor *= floats(op.temperatures, row + (first + query) // op.group)[0]
                    sums[query] = _weigh(
                        op, scores + 4 * WIDTH * query, pages, keys + 2 * half, base, last, seen, factor
                    )
                for block in range(op.blocks):
                    clear(results + block * TILE_BYTES, count)
                for page in range(base, last + 1):
                    # After the last values come the next head's first keys.
                    ahead = (
                        pages[page + 1] - pages[page] if page < last else pages[base] + half + 8 * PAGE - pages[page]
                    )
                    for block in range(op.blocks):
                        values = pages[page] + keys + half + block * WIDTH * PAGE * size
                        tile = scores + (page - base) * TILE_BYTES
                        float_tile(kind, values, PAGE * line, ahead, 1, tile, count, results + block * TILE_BYTES)
                for query in range(count):
                    own = row + (first + query) // op.group
                    place = own * op.query_stride + (kv_head * op.group + (first + query) % op.group) * op.head_dim
                    _write_head(results, query, 1 / sums[query], op.head_dim, floats(op.out, place))

    return native(attend, task_signature(ATTENTION), kind)


@helper
def _write_head(results: int, query: int, factor: float, head_dim: int, out: Any) -> None:
    for i in range(0, head_dim, LANES):
        source = floats(results + i // WIDTH * TILE_BYTES, query * WIDTH + i % WIDTH)
        if i + LANES <= head_dim:
            store(out, i, load(source, 0) * splat(factor))
        else:  # a whole vector would reach into the next head
            for lane in range(head_dim - i):
                out[i + lane] = source[lane] * factor
