"""Triton kernels for attention over a paged KV cache. All that changes between steps is read from the GPU's memory.

A step's table holds three numbers for each row, and then the sequences' pages: the row's position, how many rows
from it on attend together (0 if an earlier row takes it along), and where in the table its sequence's pages start.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

COLUMNS = tl.constexpr(3)
NOTHING = tl.constexpr(-1e30)
FEW_ROWS = 16  # with no more than these, several programs share each row's pages
SPLITS, HEADS_AT_ONCE = 16, 8


def lines_for(rows: int, group: int) -> int:
    """How many pairs of a row and a head one program takes."""
    return max(16 if rows <= FEW_ROWS else 64, triton.next_power_of_2(group))


@dataclass
class Attention:
    heads: int
    cache: Tensor  # [pages, kv heads, 2, tokens of a page, head_dim]
    cache_scales: Tensor | None  # of an int8 cache: one for each of its vectors
    norms: Tensor | None  # the weights of the queries' and the keys' norm
    rotations: Tensor | None  # [rows, 2, frequencies]: cosines and sines
    temperatures: Tensor | None
    interleaved: bool
    epsilon: float
    scale: float
    softcap: float
    window: int
    chunk: int

    def grow(self, pages: int) -> None:
        for name in ("cache", "cache_scales"):
            if (old := getattr(self, name)) is not None:
                setattr(self, name, old.new_empty(pages, *old.shape[1:]))
                getattr(self, name)[: len(old)] = old

    def __call__(self, projected: Tensor, table: Tensor) -> Tensor:
        """From rows of queries, keys and values side by side."""
        rows, (_, kv_heads, _, page, size) = len(projected), self.cache.shape
        padded, splits = max(16, triton.next_power_of_2(size)), SPLITS if rows <= FEW_ROWS else 1
        shared = table, self.cache, self.cache_scales, self.heads, kv_heads, page, size, padded
        queries = projected.new_empty(rows, self.heads * size)
        rotary = 0 if self.rotations is None else 2 * self.rotations.shape[2]
        _remember[(triton.cdiv(rows * (self.heads + 2 * kv_heads), HEADS_AT_ONCE),)](
            projected, queries, rows, self.norms, self.rotations, self.temperatures, self.epsilon,
            *shared, rotary, self.interleaved, HEADS_AT_ONCE,
        )  # fmt: skip
        parts = queries.new_empty(rows, self.heads, splits, size, dtype=torch.float32 if splits > 1 else None)
        weights = queries.new_empty(rows, self.heads, splits, dtype=torch.float32)
        _attend[rows, kv_heads, splits](
            queries, parts, weights, self.scale, self.window, self.chunk,
            *shared, self.softcap, lines_for(rows, self.heads // kv_heads), splits, num_stages=1 + (padded <= 128),
        )  # fmt: skip
        if splits == 1:
            return parts.flatten(1)
        _merge[(rows * self.heads,)](parts, weights, queries, size, padded, splits)
        return queries


@triton.jit
def _normalized(values, norms, head, dimension, scale, HEADS: tl.constexpr, SIZE: tl.constexpr):
    return values * scale * tl.load(norms + (head >= HEADS) * SIZE + dimension, dimension < SIZE, 0.0)


@triton.jit(do_not_specialize=["rows"])
def _remember(
    projected, queries, rows, norms, rotations, temperatures, epsilon, table, cache, cache_scales,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Normalize and rotate the queries and keys, and store the keys and values."""
    ALL: tl.constexpr = HEADS + 2 * KV_HEADS
    vector = tl.minimum(tl.program_id(0) * TILE + tl.arange(0, TILE), rows * ALL - 1)[:, None]
    row, head, dimension = vector // ALL, vector % ALL, tl.arange(0, PADDED)[None, :]
    plain = tl.load(projected + vector * SIZE + dimension, dimension < SIZE, 0.0).to(tl.float32)
    values = plain
    if norms is not None:
        scale = tl.rsqrt(tl.sum(plain * plain, 1, keep_dims=True) / SIZE + epsilon)
        values = _normalized(plain, norms, head, dimension, scale, HEADS, SIZE)
    if ROTARY:
        if INTERLEAVED:
            partner, angle = dimension ^ 1, dimension // 2
        else:
            partner, angle = (dimension + ROTARY // 2) % ROTARY, dimension % (ROTARY // 2)
        others = tl.load(projected + vector * SIZE + partner, dimension < ROTARY, 0.0).to(tl.float32)
        if norms is not None:
            others = _normalized(others, norms, head, partner, scale, HEADS, SIZE)
        cosine = tl.load(rotations + row * ROTARY + angle, dimension < ROTARY, 1.0)
        sine = tl.load(rotations + row * ROTARY + ROTARY // 2 + angle, dimension < ROTARY, 0.0)
        values = values * cosine + tl.where(partner > dimension, -others, others) * sine
    sharpened = values if temperatures is None else values * tl.load(temperatures + row)
    tl.store(queries + (row * HEADS + head) * SIZE + dimension, sharpened, (head < HEADS) & (dimension < SIZE))

    is_value, position = head >= HEADS + KV_HEADS, tl.load(table + row * COLUMNS)
    page = tl.load(table + tl.load(table + row * COLUMNS + 2) + position // PAGE).to(tl.int64)
    slot = ((page * KV_HEADS + head % KV_HEADS) * 2 + is_value) * PAGE + position % PAGE
    values = tl.where(is_value, plain, values)
    if cache_scales is not None:
        step = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-9) / 127
        tl.store(cache_scales + slot, step, head >= HEADS)
        values = tl.floor(values / step + 0.5)
    tl.store(cache + slot * SIZE + dimension, values, (head >= HEADS) & (dimension < SIZE))


@triton.jit(do_not_specialize=["window", "chunk"])
def _attend(
    queries, parts, weights, scale, window, chunk, table, cache, cache_scales,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    SOFTCAP: tl.constexpr, LINES: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    run = tl.load(table + row * COLUMNS + 1)
    if run > 0:
        position, pages = tl.load(table + row * COLUMNS), table + tl.load(table + row * COLUMNS + 2)
        line, token, dimension = tl.arange(0, LINES), tl.arange(0, PAGE), tl.arange(0, PADDED)[None, :]
        later = tl.minimum(line // GROUP, run - 1)
        vector, last = (row + later) * HEADS + kv_head * GROUP + line % GROUP, (position + later)[:, None]
        first = tl.maximum(last + 1 - window, last - last % chunk)
        asked = tl.load(queries + vector[:, None] * SIZE + dimension, dimension < SIZE, 0.0)
        peak, total = tl.full((LINES,), NOTHING, tl.float32), tl.zeros((LINES,), tl.float32)
        sums = tl.zeros((LINES, PADDED), tl.float32)
        for index in range(tl.min(first) // PAGE + split, tl.cdiv(position + run, PAGE), SPLITS):
            place, slot = index * PAGE + token, (tl.load(pages + index).to(tl.int64) * KV_HEADS + kv_head) * 2 * PAGE
            written, source = place < position + run, cache + (slot + token)[:, None] * SIZE + dimension
            keys = tl.load(source, written[:, None] & (dimension < SIZE), 0).to(asked.dtype)
            values = tl.load(source + PAGE * SIZE, written[:, None] & (dimension < SIZE), 0).to(asked.dtype)
            scores = tl.dot(asked, tl.trans(keys)) * scale
            if cache_scales is not None:
                scores *= tl.load(cache_scales + slot + token, written, 0.0)[None, :]
                values = (values * tl.load(cache_scales + slot + PAGE + token, written, 0.0)[:, None]).to(asked.dtype)
            if SOFTCAP > 0:
                scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
            visible = (place[None, :] >= first) & (place[None, :] <= last)
            higher = tl.maximum(peak, tl.max(tl.where(visible, scores, NOTHING), 1))
            shares, kept = tl.exp(tl.where(visible, scores - higher[:, None], NOTHING)), tl.exp(peak - higher)
            sums = tl.dot(shares.to(asked.dtype), values, sums * kept[:, None])
            peak, total = higher, total * kept + tl.sum(shares, 1)
        total, part, own = tl.maximum(total, 1e-30), vector * SPLITS + split, line < run * GROUP
        tl.store(parts + part[:, None] * SIZE + dimension, sums / total[:, None], own[:, None] & (dimension < SIZE))
        tl.store(weights + part, peak + tl.log(total), own)


@triton.jit
def _merge(parts, weights, out, SIZE: tl.constexpr, PADDED: tl.constexpr, SPLITS: tl.constexpr):
    part, dimension = tl.program_id(0) * SPLITS + tl.arange(0, SPLITS), tl.arange(0, PADDED)
    logarithms = tl.load(weights + part)
    shares = tl.exp(logarithms - tl.max(logarithms))
    sums = tl.load(parts + part[:, None] * SIZE + dimension[None, :], dimension[None, :] < SIZE, 0.0) * shares[:, None]
    tl.store(out + tl.program_id(0) * SIZE + dimension, tl.sum(sums, 0) / tl.sum(shares), dimension < SIZE)
