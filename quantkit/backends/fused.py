"""A whole step of a Llama-shaped model as compiled programs. Only routing runs in Python between its kernels."""

from collections.abc import Sequence
from functools import cached_property
from itertools import product

import numpy as np

from quantkit.backends.base import STEP_ROWS, pages_in_memory, runs, spans
from quantkit.backends.block_ops import BlockOps
from quantkit.kernels import attention, onednn
from quantkit.kernels.linear import LinearBuilder, row_buffer
from quantkit.kernels.program import Program, aligned_zeros
from quantkit.kernels.tiles import TOKENS


class FusedBackend:
    name, compiled, rewinds = "cpu", True, True

    def __init__(self, ops: BlockOps, builder: LinearBuilder, weight_bytes: int, kernel: str) -> None:
        self.ops, self.builder, self.weight_bytes, self.kernel = ops, builder, weight_bytes, kernel
        checkpoint, model = ops.checkpoint, ops.checkpoint.anatomy
        self.page_bytes = checkpoint.blocks * ops.block_bytes
        self.pages: dict[int, np.ndarray] = {}
        self.addresses: dict[int, int] = {}
        dense = [name for branch in model.branches if branch.dense for name in branch.dense.linears]
        self.weights = sum(rows * columns for rows, columns in map(checkpoint.linear_shape, dense))

        # Past the last attention only the rows that give logits matter, so a second program runs on those alone.
        self.body = self._body(builder)
        self.tail = Program(ops.feed_forward(builder, checkpoint.blocks - 1) + ops.head(builder), builder.workers)
        self.most_pages = pages_in_memory(self.page_bytes)

    def _body(self, builder: LinearBuilder) -> Program:
        halves = product(range(self.ops.checkpoint.blocks), (self.ops.attention, self.ops.feed_forward))
        return Program([op for block, half in list(halves)[:-1] for op in half(builder, block)], builder.workers)

    @cached_property
    def _long_body(self) -> Program:
        return self._body(onednn.OneDnnBuilder(self.builder.workers, STEP_ROWS))

    def _address(self, page: int) -> int:
        if page not in self.addresses:
            self.pages[page] = aligned_zeros((self.page_bytes,), np.uint8)
            self.addresses[page] = self.pages[page].ctypes.data
        return self.addresses[page]

    def read_page(self, page: int) -> np.ndarray:
        return self.pages[page]

    def write_page(self, page: int, data: np.ndarray) -> None:
        self._address(page)
        self.pages[page][:] = data

    def drop_pages(self, pages: Sequence[int]) -> None:
        for page in self.pages.keys() & pages:
            del self.pages[page], self.addresses[page]

    def step(
        self,
        tokens: np.ndarray,
        positions: np.ndarray,
        sequences: np.ndarray,
        page_tables: Sequence[Sequence[int]],
        logit_rows: np.ndarray,
    ) -> np.ndarray:
        rows, ops = len(tokens), self.ops
        shape, table, residual = ops.shape, ops.table, ops.residual[:, : ops.shape.hidden]
        residual[:rows] = ops.vectors.embedded(tokens, positions)
        ops.rotations.update(positions)
        addresses = [np.array([self._address(page) for page in own], np.int64) for own in page_tables]
        table[:rows, attention.POSITION] = positions
        table[:rows, attention.RUN] = runs(sequences, max(1, TOKENS * shape.kv_heads // shape.heads))
        for start, stop in spans(sequences):
            pages = addresses[sequences[start]]
            if positions[stop - 1] >= attention.PAGE * len(pages):
                raise ValueError("a page table is too short for its sequence")
            table[start:stop, attention.PAGES] = pages.ctypes.data
        self.builder.workers.reserve(attention.scratch_bytes(ops.dim_blocks, max(map(len, addresses))))
        (self._long_body if onednn.is_worthwhile(rows, self.weights, self.builder.workers) else self.body).run(rows)

        wanted = len(logit_rows)
        logits = row_buffer(wanted, shape.vocabulary)
        if wanted:
            residual[:wanted], ops.attended[:wanted] = residual[logit_rows], ops.attended[logit_rows]
            self.tail.ops[-1].arguments.update(out=logits)
            self.tail.run(wanted)
        return shape.model.shaped_logits(logits[:, : shape.vocabulary], np.tanh)
