"""A whole step of a Llama-shaped model as compiled programs, with no Python between its kernels."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import product

import numpy as np

from quantkit.architectures.families import HEAD
from quantkit.architectures.llama_shape import LlamaShape
from quantkit.backends.base import STEP_ROWS, spans
from quantkit.formats.checkpoint import Checkpoint, require_finite
from quantkit.kernels import attention, onednn
from quantkit.kernels.activations import GATED_SILU, RMS_NORM
from quantkit.kernels.emitter import INT8, INT16
from quantkit.kernels.linear import LinearBuilder, Product, padded_vector, row_buffer
from quantkit.kernels.program import Arguments, Call, Op, Program, aligned_zeros
from quantkit.kernels.strips import Strips
from quantkit.kernels.tiles import TOKENS, WIDTH

NO_WINDOW = 2**30


class FusedBackend:
    name, compiled = "cpu", True

    def __init__(
        self, checkpoint: Checkpoint, strips: Mapping[str, Strips], builder: LinearBuilder, kv_bits: int, kernel: str
    ) -> None:
        self.checkpoint, self.strips, self.builder, self.kernel = checkpoint, strips, builder, kernel
        shape = self.shape = LlamaShape.read(checkpoint.config)
        self.embedding = checkpoint.tensor("model.embed_tokens.weight", (shape.vocabulary, shape.hidden))
        self.frequencies = (shape.plain_frequencies() / shape.frequency_divisors()).astype(np.float32)
        self.kind, self.dim_blocks = INT8 if kv_bits == 8 else INT16, -(-shape.head_dim // WIDTH)
        self.block_bytes = shape.kv_heads * attention.head_bytes(self.kind, self.dim_blocks)
        self.page_bytes = checkpoint.blocks * self.block_bytes
        self.pages: dict[int, np.ndarray] = {}
        self.addresses: dict[int, int] = {}

        self.residual = row_buffer(STEP_ROWS, shape.hidden)
        self.queries, self.attended = (row_buffer(STEP_ROWS, shape.heads * shape.head_dim) for _ in range(2))
        self.keys, self.values = (row_buffer(STEP_ROWS, shape.kv_heads * shape.head_dim) for _ in range(2))
        self.gate, self.up = (row_buffer(STEP_ROWS, shape.intermediate) for _ in range(2))
        self.rotations = aligned_zeros((STEP_ROWS, 2, shape.head_dim // 2), np.float32)
        self.table = np.zeros((STEP_ROWS, attention.COLUMNS), np.int64)

        self.weight_bytes = sum(own.data.nbytes for own in strips.values())
        self.weights = sum(own.rows * own.columns for name, own in strips.items() if name != HEAD)

        # Past the last attention only the rows that give logits matter, so a second program runs on those alone.
        self.body = self._body(builder)
        head = self._product(HEAD, (shape.vocabulary, shape.hidden), row_buffer(1, shape.vocabulary))
        last = self._feed_forward(builder, checkpoint.blocks - 1)
        self.tail = Program(last + self._normed(builder, "model.norm", [head]), builder.workers)

    def _body(self, builder: LinearBuilder) -> Program:
        halves = product(range(self.checkpoint.blocks), (self._attention, self._feed_forward))
        return Program([op for block, half in list(halves)[:-1] for op in half(builder, block)], builder.workers)

    @cached_property
    def _long_body(self) -> Program:
        return self._body(onednn.OneDnnBuilder(self.builder.workers, STEP_ROWS))

    def _vector(self, name: str, size: int, required: bool = True) -> np.ndarray | None:
        vector = self.checkpoint.tensor(name, (size,)) if required else self.checkpoint.optional(name, (size,))
        if vector is not None:
            require_finite(f"{name} in {self.checkpoint}", vector)
        return padded_vector(vector)

    def _product(self, name: str, shape: tuple[int, int], out: np.ndarray) -> Product:
        strips = self.strips[name]
        self.checkpoint.require_shape(name, (strips.rows, strips.columns), shape)
        bias = self._vector(f"{name}.bias", strips.rows, required=self.checkpoint.expects_bias(name))
        return Product(strips, bias, out, accumulate=out is self.residual)

    def _products(self, block: int, module: str, **outs: np.ndarray) -> list[Product]:
        shapes = self.shape.linear_shapes()
        return [
            self._product(f"model.layers.{block}.{module}.{linear}", shapes[f"{module}.{linear}"], out)
            for linear, out in outs.items()
        ]

    def _normed(self, builder: LinearBuilder, norm: str, products: list[Product]) -> list[Op | Call]:
        weights = self._vector(f"{norm}.weight", self.shape.hidden)
        return builder.ops(self.residual, products, RMS_NORM, other=weights, epsilon=self.shape.epsilon)

    def _attention(self, builder: LinearBuilder, block: int) -> list[Op | Call]:
        shape, prefix = self.shape, f"model.layers.{block}"
        query_norm, key_norm = (
            self._vector(f"{prefix}.self_attn.{norm}.weight", shape.head_dim)
            if self.checkpoint.family.head_norms
            else None
            for norm in ("q_norm", "k_norm")
        )
        arguments = Arguments(
            attention.ATTENTION,
            queries=self.queries,
            keys=self.keys,
            values=self.values,
            out=self.attended,
            query_stride=self.queries.shape[1],
            key_stride=self.keys.shape[1],
            query_norm=query_norm,
            key_norm=key_norm,
            rotations=self.rotations,
            table=self.table,
            group=shape.heads // shape.kv_heads,
            head_dim=shape.head_dim,
            blocks=self.dim_blocks,
            offset=block * self.block_bytes,
            window=min(shape.windows[block] or NO_WINDOW, NO_WINDOW),
            epsilon=shape.epsilon,
        )
        products = self._products(block, "self_attn", q_proj=self.queries, k_proj=self.keys, v_proj=self.values)
        return [
            *self._normed(builder, f"{prefix}.input_layernorm", products),
            Op(attention.remember_kernel(self.kind), arguments, shape.kv_heads, per_row=True, grain=STEP_ROWS),
            Op(attention.attend_kernel(self.kind), arguments, shape.kv_heads, per_row=True, grain=STEP_ROWS // 4),
        ]

    def _feed_forward(self, builder: LinearBuilder, block: int) -> list[Op | Call]:
        """Everything from the attention's result to the end of the block."""
        widening = self._products(block, "mlp", gate_proj=self.gate, up_proj=self.up)
        narrowing = self._products(block, "mlp", down_proj=self.residual)
        return [
            *builder.ops(self.attended, self._products(block, "self_attn", o_proj=self.residual)),
            *self._normed(builder, f"model.layers.{block}.post_attention_layernorm", widening),
            *builder.ops(self.gate, narrowing, GATED_SILU, other=self.up),
        ]

    def _address(self, page: int) -> int:
        if page not in self.addresses:
            self.pages[page] = aligned_zeros((self.page_bytes,), np.uint8)
            self.addresses[page] = self.pages[page].ctypes.data
        return self.addresses[page]

    def step(
        self,
        tokens: np.ndarray,
        positions: np.ndarray,
        sequences: np.ndarray,
        page_tables: Sequence[Sequence[int]],
        logit_rows: np.ndarray,
    ) -> np.ndarray:
        rows, shape = len(tokens), self.shape
        self.residual[:rows, : shape.hidden] = self.embedding[tokens]
        angles = positions.astype(np.float32)[:, None] * self.frequencies
        self.rotations[:rows, 0], self.rotations[:rows, 1] = np.cos(angles), np.sin(angles)
        addresses = [np.array([self._address(page) for page in table], np.int64) for table in page_tables]
        self.table[:rows, attention.POSITION], self.table[:rows, attention.RUN] = positions, 0
        run = max(1, TOKENS * shape.kv_heads // shape.heads)
        for start, stop in spans(sequences):
            pages = addresses[sequences[start]]
            if positions[stop - 1] >= attention.PAGE * len(pages):
                raise ValueError("a page table is too short for its sequence")
            self.table[start:stop, attention.PAGES] = pages.ctypes.data
            self.table[start:stop:run, attention.RUN] = [min(run, stop - row) for row in range(start, stop, run)]
        self.builder.workers.reserve(attention.scratch_bytes(self.dim_blocks, max(map(len, addresses))))
        (self._long_body if onednn.is_worthwhile(rows, self.weights, self.builder.workers) else self.body).run(rows)

        wanted = len(logit_rows)
        logits = row_buffer(wanted, shape.vocabulary)
        if wanted:
            self.residual[:wanted], self.attended[:wanted] = self.residual[logit_rows], self.attended[logit_rows]
            self.tail.ops[-1].arguments.update(out=logits)
            self.tail.run(wanted)
        return logits[:, : shape.vocabulary]
