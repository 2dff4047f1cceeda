"""The loop nests of every matrix product: up to 16 tokens times four strips, added to 16 x 64 floats.

A strip is 16 rows of weights, cut into blocks along the inputs. A quantized block is its codes in 64-byte lines (one
word per row, as GPTQ packs them), then 16 fp16 scales, then 16 fp16 zero points if it is asymmetric. A float block
is 64 lines of 16 numbers. Four strips are read at once: one stream reaches two thirds of the memory bandwidth.

The tokens' inputs lie in slots, [block][16 tokens]. A quantized slot is the block's int8 values, their scale, and
minus their scaled sum, which takes the zero point off. A float slot is 64 floats.
"""

from collections.abc import Callable
from itertools import product

from numba import types

from quantkit.kernels.emitter import (
    BYTES,
    CONSTANT,
    F32,
    FLOAT16,
    FLOATS,
    I32,
    I64,
    INTS,
    LANES,
    STORED,
    Emitter,
    Value,
    constant,
    operation,
)
from quantkit.kernels.instruction_sets import choose

TOKENS, STREAMS, LINE = 16, 4, 64
WIDTH = STREAMS * LANES  # outputs of a tile, and inputs of a float block
SLOT_TAIL = 8
HALVES = 2 * LANES  # bytes in a block's scales, or its zero points
AHEAD = 1024  # how many bytes ahead each stream of weights is prefetched

Cells = list[tuple[int, int]]
Body = Callable[[Cells, list[Value], Value, Value], None]


def _cover(
    e: Emitter, body: Body, weights: Value, stride: Value, slots: Value, slot: int, tokens: Value, out: Value
) -> None:
    """Cover the tile with the smallest shape that holds its tokens, or with several of the largest.

    Tokens are rounded up to the shape, so a few slots and outputs beyond them are touched.
    """
    b, shapes = e.ir, choose(e.features).shapes
    smaller = 0
    for height, strips in shapes:
        chosen = b.icmp_signed(">", tokens, I64(smaller))
        if (height, strips) != shapes[-1]:
            chosen = b.and_(chosen, b.icmp_signed("<=", tokens, I64(height)))
        smaller = height
        repeats = b.udiv(e.offset(tokens, height - 1), I64(height))
        with b.if_then(chosen), e.loop(STREAMS // strips) as across, e.loop(repeats) as down:
            first = e.offset(weights, across, b.mul(stride, I64(strips)))
            corner = e.offset(e.offset(out, down, 4 * WIDTH * height), across, LINE * strips)
            streams = [e.offset(first, strip, stride) for strip in range(strips)]
            body(list(product(range(height), range(strips))), streams, e.offset(slots, down, slot * height), corner)


def emit_integer_tile(
    e: Emitter,
    bits: int,
    block: int,
    asymmetric: int,
    weights: Value,
    stride: Value,
    blocks: Value,
    slots: Value,
    tokens: Value,
    out: Value,
) -> None:
    b, isa = e.ir, choose(e.features)
    lines, slot = block * bits // 32, block + SLOT_TAIL
    run_lines = min(lines, 4) if bits == 4 else 1
    bias = isa.byte_bias if bits == 8 else 0

    def planes(line: Value) -> list[Value]:
        if bits == 8:
            return [b.xor(line, constant(BYTES, bias))]
        return [b.and_(nibbles, constant(BYTES, 15)) for nibbles in (line, b.lshr(line, constant(BYTES, 4)))]

    def multiply_block(cells: Cells, records: list[Value], x: Value) -> list[Value]:
        sums = [e.variable(INTS(None)) for _ in cells]
        with e.loop(lines // run_lines) as index:
            runs = [isa.begin(b.load(total)) for total in sums]
            for line in range(run_lines):
                number = e.offset(I64(line), index, run_lines)
                addresses, inputs = [e.offset(r, number, LINE) for r in records], e.offset(x, number, 32 // bits)
                for address in addresses:
                    e.prefetch(e.offset(address, AHEAD))
                for half, codes in enumerate(zip(*(planes(e.load(BYTES, a)) for a in addresses), strict=True)):
                    for cell, (token, strip) in enumerate(cells):
                        four = e.splat(e.load(I32, inputs, slot * token + 4 * half))
                        runs[cell] = isa.multiply(e, runs[cell], codes[strip], four)
            for total, run in zip(sums, runs, strict=True):
                b.store(isa.end(e, b.load(total), run), total)
        return [b.sitofp(b.load(total), FLOATS) for total in sums]

    def body(cells: Cells, streams: list[Value], slots: Value, out: Value) -> None:
        with e.loop(blocks) as index:
            records = [e.offset(stream, index, LINE * lines + HALVES * (1 + asymmetric)) for stream in streams]
            x = e.offset(slots, index, TOKENS * slot)
            sums = multiply_block(cells, records, x)
            scales = [e.load_stored(FLOAT16, record, LINE * lines) for record in records]
            zeros = [
                e.load_stored(FLOAT16, record, LINE * lines + HALVES)
                if asymmetric
                else constant(FLOATS, 2.0 ** (bits - 1))
                for record in records
            ]
            for (token, strip), products in zip(cells, sums, strict=True):
                scale, minus_sum = (e.splat(e.load(F32, x, slot * token + block + shift)) for shift in (0, 4))
                zero = b.fsub(zeros[strip], constant(FLOATS, float(bias)))
                centred = e.multiply_add(products, scale, b.fmul(minus_sum, zero))
                place = 4 * WIDTH * token + LINE * strip
                e.store(e.multiply_add(centred, scales[strip], e.load(FLOATS, out, place)), out, place)

    _cover(e, body, weights, stride, slots, slot, tokens, out)


def emit_float_tile(
    e: Emitter,
    kind: int,
    weights: Value,
    stride: Value,
    ahead: Value,
    blocks: Value,
    slots: Value,
    tokens: Value,
    out: Value,
) -> None:
    line_bytes, slot = LANES * STORED[kind].itemsize, 4 * WIDTH
    together = LINE // line_bytes  # lines in a cache line

    def body(cells: Cells, streams: list[Value], slots: Value, out: Value) -> None:
        places = [4 * WIDTH * token + LINE * strip for token, strip in cells]
        sums = [e.variable(e.load(FLOATS, out, place)) for place in places]
        with e.loop(blocks) as block, e.loop(WIDTH // together) as index:
            addresses = [e.offset(e.offset(stream, block, WIDTH * line_bytes), index, LINE) for stream in streams]
            x = e.offset(e.offset(slots, block, TOKENS * slot), index, 4 * together)
            for address in addresses:
                e.prefetch(e.offset(address, ahead))
            for line in range(together):
                values = [e.load_stored(kind, address, line * line_bytes) for address in addresses]
                for (token, strip), total in zip(cells, sums, strict=True):
                    factor = e.splat(e.load(F32, x, slot * token + 4 * line))
                    e.ir.store(e.multiply_add(values[strip], factor, e.ir.load(total)), total)
        for place, total in zip(places, sums, strict=True):
            e.store(e.ir.load(total), out, place)

    _cover(e, body, weights, stride, slots, slot, tokens, out)


integer_tile = operation(types.void, *[CONSTANT] * 3, *[types.int64] * 6)(emit_integer_tile)
float_tile = operation(types.void, CONSTANT, *[types.int64] * 7)(emit_float_tile)
