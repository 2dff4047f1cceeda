"""Long prompts on CPUs with AMX: expand the weights to bfloat16 a panel at a time, and let oneDNN multiply."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numba import types

from quantkit.kernels.activations import COPY, prepare_kernel
from quantkit.kernels.compiler import cache_folder, cpu_features, native
from quantkit.kernels.emitter import FLOAT16, LANES
from quantkit.kernels.lanes import INTEGER, load_field, load_stored, splat, store_brain
from quantkit.kernels.linear import LinearBuilder, Product, row_buffer
from quantkit.kernels.program import Call, Op, Program, Workers, aligned_zeros
from quantkit.kernels.strips import Encoding, to_strips
from quantkit.kernels.tiles import HALVES, LINE, TOKENS, WIDTH
from quantkit.machine import timings, torch_threads
from quantkit.weights import QuantizedWeight, Scheme

LEAST_ROWS = 256
LEAST_PRODUCTS = 5e11  # in a step: fewer cannot repay the second that importing torch takes
PANEL_STRIPS = 16
LEAD = 1.2  # by which it must win, so that noise does not decide


def is_worthwhile(rows: int, weights: int, workers: Workers) -> bool:
    return rows >= LEAST_ROWS and rows * weights >= LEAST_PRODUCTS and "amx-bf16" in cpu_features() and wins(workers)


def wins(workers: Workers) -> bool:
    """Race both ways once. The verdict is kept, so that a prompt gives the same result on each run."""
    verdict = cache_folder() / f"onednn-wins-on-{workers.threads}-threads"
    if not verdict.exists():
        ours, theirs = (_seconds(kind(workers, 2 * LEAST_ROWS)) for kind in (LinearBuilder, OneDnnBuilder))
        verdict.write_text(str(LEAD * theirs < ours), encoding="ascii")
    return verdict.read_text(encoding="ascii") == "True"


def _seconds(builder: LinearBuilder, size: int = 4096) -> float:
    weight = QuantizedWeight(Scheme(4, 128), np.ones((size, size // 8), np.int32), np.ones((size, size // 128)))
    source, out = row_buffer(builder.rows, size), row_buffer(builder.rows, size)
    source[:, :size] = 1
    program = Program(builder.ops(source, [Product(to_strips(weight), None, out)]), builder.workers)
    return timings(lambda: program.run(builder.rows))[0]


class OneDnnBuilder(LinearBuilder):
    def ops(
        self, source: np.ndarray, products: Sequence[Product], function: int = COPY, **arguments: Any
    ) -> list[Op | Call]:
        if any(not own.weights.encoding.bits or own.weights.order is not None for own in products):
            return super().ops(source, products, function, **arguments)
        columns = products[0].weights.columns
        prepared = self._prepare(Encoding(0, WIDTH), -(-columns // WIDTH), columns, None, 0)
        prepared.update(source=source, stride=source.shape[1], function=function, **arguments)
        multiply = partial(_multiply, prepared.values["slots"], products, self.workers)
        return [Op(prepare_kernel(), prepared, 1, per_row=True, grain=TOKENS), multiply]


def _multiply(slots: np.ndarray, products: Sequence[Product], workers: Workers, rows: int) -> None:
    import torch

    def panel(product: Product, first: int) -> None:
        torch.set_num_threads(1)  # idle threads of torch's own would spin on the cores that attention needs next
        weights, data = product.weights, product.weights.data[first : first + PANEL_STRIPS]
        matrix = aligned_zeros((data.shape[1] * weights.encoding.block, len(data) * LANES), np.int16)
        _expand_kernel(weights.encoding).ctypes(data.ctypes.data, *data.shape[:2], matrix.ctypes.data)
        here = slice(first * LANES, min((first + PANEL_STRIPS) * LANES, weights.rows))
        result = x @ torch.from_numpy(matrix).view(torch.bfloat16)[: weights.columns, : here.stop - here.start]
        out = torch.from_numpy(product.out)[:rows, here]
        if not product.accumulate:
            out.zero_()
        out.add_(result, alpha=product.factor)
        if product.bias is not None:
            out.add_(torch.from_numpy(product.bias[here].astype(np.float32)), alpha=product.factor)

    with torch_threads(1):
        tiles = torch.from_numpy(slots.view(np.float32)).view(-1, slots.shape[1], TOKENS, WIDTH).transpose(1, 2)
        x = tiles.to(torch.bfloat16, memory_format=torch.contiguous_format).view(len(slots), -1)
        x = x[:rows, : products[0].weights.columns]
        tasks = [(own, first) for own in products for first in range(0, len(own.weights.data), PANEL_STRIPS)]
        list(workers.pool.map(panel, *zip(*tasks, strict=True)))


@cache
def _expand_kernel(encoding: Encoding) -> Any:
    """Write strips as a bfloat16 matrix, [inputs, outputs]."""
    bits, block, asymmetric, _ = encoding
    per_word = 32 // bits
    code_bytes = LINE * block // per_word

    def expand(weights: int, strips: int, blocks: int, out: int) -> None:
        for index in range(blocks):
            for strip in range(strips):
                codes = weights + (strip * blocks + index) * (code_bytes + HALVES * (1 + asymmetric))
                scale = load_stored(FLOAT16, codes + code_bytes)
                zero = load_stored(FLOAT16, codes + code_bytes + HALVES) if asymmetric else splat(2**bits // 2)
                for column in range(block):
                    code = load_field(codes + column // per_word * LINE, column % per_word * bits, (1 << bits) - 1)
                    store_brain(out + ((index * block + column) * strips + strip) * HALVES, (code - zero) * scale)

    return native(expand, types.void(*[INTEGER] * 4), *encoding)
