"""Build the ops of linears that read one input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.kernels.activations import COPY, OUTLIER_BYTES, PREPARE, prepare_kernel
from quantkit.kernels.matmul import MATMUL, matmul_kernel, slot_bytes, slots_per_row
from quantkit.kernels.program import Arguments, Call, Op, Program, Workers, aligned_zeros
from quantkit.kernels.strips import LONGEST_BLOCK, Encoding, Strips, round_up
from quantkit.kernels.tiles import STREAMS, TOKENS, WIDTH

TASK_BYTES = 2**18  # of weights: they stay in the second-level cache while every row passes them


def row_buffer(rows: int, columns: int) -> np.ndarray:
    """Float rows with room for the kernels' padding, and a stride that does not map them all to one cache set."""
    return aligned_zeros((rows, round_up(columns, WIDTH) + WIDTH + 16), np.float32)


def padded_vector(vector: np.ndarray | None) -> np.ndarray | None:
    if vector is None:
        return None
    padded = row_buffer(1, len(vector))[0]
    padded[: len(vector)] = vector
    return padded


@dataclass(frozen=True)
class Product:
    """`out = factor * (input @ weights.T + bias)`, or `out +=` that."""

    weights: Strips
    bias: np.ndarray | None
    out: np.ndarray
    accumulate: bool = False
    factor: float = 1.0


class LinearBuilder:
    """Its ops share their slots, so their programs must not run at the same time."""

    def __init__(self, workers: Workers, rows: int) -> None:
        self.workers, self.rows = workers, rows
        self._buffers: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]] = {}

    def ops(
        self, source: np.ndarray, products: Sequence[Product], function: int = COPY, **arguments: Any
    ) -> list[Op | Call]:
        """Apply `function` to `source`, once for each form that the products need it in, then multiply."""
        preparing: dict[tuple[int, int, bytes], Op] = {}
        multiplying: list[Op] = []
        for product in products:
            weights = product.weights
            form = (
                weights.encoding.bits,
                weights.encoding.block,
                b"" if weights.order is None else weights.order.tobytes(),
            )
            if form not in preparing:
                layout = weights.encoding, weights.data.shape[1], weights.columns, weights.order
                own = self._prepare(*layout, len(preparing))
                own.update(source=source, stride=source.shape[1], function=function, **arguments)
                preparing[form] = Op(prepare_kernel(), own, 1, per_row=True, grain=TOKENS, waits=not preparing)
            multiplying.append(_multiply(product, preparing[form].arguments, waits=not multiplying))
        return [*preparing.values(), *multiplying]

    def _prepare(
        self, encoding: Encoding, blocks: int, columns: int, order: np.ndarray | None, place: int
    ) -> Arguments:
        self.workers.reserve(max(8 * (columns + LONGEST_BLOCK), 4 * TOKENS * WIDTH))
        key = encoding.bits, encoding.block, blocks, place
        if key not in self._buffers:
            tokens = round_up(self.rows * slots_per_row(encoding), TOKENS)
            slots = aligned_zeros((tokens, blocks, slot_bytes(encoding)), np.uint8)
            self._buffers[key] = slots, aligned_zeros((self.rows, OUTLIER_BYTES), np.uint8)
        slots, outliers = self._buffers[key]
        layout = {"columns": columns, "order": order, "bits": encoding.bits, "block": encoding.block}
        return Arguments(PREPARE, blocks=blocks, slots=slots, outliers=outliers, **layout)


def _multiply(product: Product, prepared: Arguments, waits: bool) -> Op:
    data = product.weights.data
    arguments = Arguments(
        MATMUL,
        weights=data,
        strip_bytes=data[0].nbytes,
        bias=padded_vector(product.bias),
        out=product.out,
        stride=product.out.shape[1],
        accumulate=product.accumulate,
        factor=product.factor,
        **{name: prepared.values[name] for name in ("blocks", "slots", "outliers")},
    )
    grain = max(1, TASK_BYTES // (STREAMS * data[0].nbytes))
    return Op(matmul_kernel(product.weights.encoding), arguments, len(data) // STREAMS, False, grain, waits)


class Linear:
    """One linear as a function of float32 rows."""

    def __init__(self, weights: Strips, bias: np.ndarray | None, builder: LinearBuilder) -> None:
        self.weights, self.chunk = weights, builder.rows
        nowhere = np.empty((0, 0), np.float32)
        self.program = Program(builder.ops(nowhere, [Product(weights, bias, nowhere)]), builder.workers)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        source, out = row_buffer(len(x), self.weights.columns), row_buffer(len(x), self.weights.rows)
        source[:, : self.weights.columns] = x
        prepare, multiply = (op.arguments for op in self.program.ops)
        for start in range(0, len(x), self.chunk):
            prepare.record["source"], prepare.record["stride"] = source[start:].ctypes.data, source.shape[1]
            multiply.record["out"], multiply.record["stride"] = out[start:].ctypes.data, out.shape[1]
            self.program.run(min(self.chunk, len(x) - start))
        return out[:, : self.weights.rows]
