"""Routed experts in the fused step. A step reads only the chosen ones, and those that do not fit stay on disk."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from quantkit.architectures.blocks import Part, Routed
from quantkit.architectures.routing import Routing, route
from quantkit.backends.base import STEP_ROWS
from quantkit.kernels.dispatch import DISPATCH, dispatch_kernel
from quantkit.kernels.program import ROWS, Arguments, Call, Op, Workers, table_of
from quantkit.kernels.tiles import TOKENS

Build = Callable[[Part], tuple[list[Op], int]]
"""An expert's ops from the `inputs` to the `outputs`, and the bytes that they hold."""


class Rows(NamedTuple):
    """Buffers of one shape."""

    normed: np.ndarray
    inputs: np.ndarray
    outputs: np.ndarray
    residual: np.ndarray
    columns: int


class _Held(NamedTuple):
    ops: list[Op]  # they keep alive what the table points to
    table: np.ndarray
    size: int


class ExpertPool:
    def __init__(self, build: Build, routed: Routed, rows: Rows, workers: Workers, budget: float) -> None:
        """`routed` is any block's: their sizes are the same."""
        self.build, self.rows, self.workers, self.room = build, rows, workers, budget
        self._held: OrderedDict[str, _Held] = OrderedDict()
        places = STEP_ROWS * routed.top_k
        self._routing = Routing(
            np.zeros(routed.count + 1, np.int64), np.zeros(places, np.int64), *np.zeros((2, places), np.float32)
        )

    def _dispatch(self, index: int, returns: bool) -> Op:
        rows, routing = self.rows, self._routing
        arguments = Arguments(
            DISPATCH,
            tokens=rows.residual if returns else rows.normed,
            own=rows.outputs if returns else rows.inputs,
            stride=rows.residual.shape[1],
            columns=rows.columns,
            rows=routing.rows,
            factors=routing.after if returns else routing.before,
            first=routing.starts[index:],
            returns=returns,
        )
        return Op(dispatch_kernel(), arguments, 1, per_row=True, grain=TOKENS, waits=returns)

    def _table(self, expert: Part, index: int) -> np.ndarray:
        """Repacked from its mapped file if it is not held. The one used longest ago makes room."""
        if expert.module not in self._held:
            ops, size = self.build(expert)
            ops = [self._dispatch(index, False), *ops, self._dispatch(index, True)]
            self._held[expert.module] = _Held(ops, table_of(ops), size)
            self.room -= size
            while self.room < 0 and len(self._held) > 1:
                self.room += self._held.popitem(last=False)[1].size
        self._held.move_to_end(expert.module)
        return self._held[expert.module].table

    def call(self, routed: Routed, logits: np.ndarray, scale: float) -> Call:
        return partial(self._chosen, routed, routed.experts, logits[:, : routed.count], scale)

    def _chosen(
        self, routed: Routed, experts: list[Part], logits: np.ndarray, scale: float, count: int
    ) -> list[np.ndarray]:
        routing, tables = route(routed, logits[:count]), []
        for shared, own in zip(self._routing, routing._replace(after=routing.after * scale), strict=True):
            shared[: len(own)] = own
        for index, span in routing.spans():
            table = self._table(experts[index], index).copy()  # a thread that wakes late may still read the last
            table[:, ROWS] = span.stop - span.start
            if self.room == np.inf:
                tables.append(table)
            else:  # before the next can take its room
                self.workers.run([table], count)
        return tables
