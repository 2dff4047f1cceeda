"""The ops of a Llama-shaped model's branches, and the buffers that they share."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from quantkit.architectures.blocks import Branch, Part, Routed
from quantkit.backends.base import STEP_ROWS
from quantkit.backends.experts import ExpertPool, Rows
from quantkit.backends.rotations import Rotations
from quantkit.backends.vectors import Vectors
from quantkit.formats.checkpoint import Checkpoint
from quantkit.kernels import activations, attention
from quantkit.kernels.emitter import INT8, INT16
from quantkit.kernels.linear import LinearBuilder, Product, padded_vector, row_buffer
from quantkit.kernels.program import Arguments, Call, Op
from quantkit.kernels.strips import Strips
from quantkit.kernels.tiles import TOKENS, WIDTH

Ops = list[Op | Call]


class BlockOps:
    def __init__(
        self,
        checkpoint: Checkpoint,
        strips: Callable[[str], Strips],
        builder: LinearBuilder,
        kv_bits: int,
        budget: float,
    ) -> None:
        """`budget` is the bytes of experts to hold."""
        self.checkpoint, self.strips, self.family = checkpoint, strips, checkpoint.anatomy.family
        self.vectors = Vectors(checkpoint)
        shape = self.shape = self.vectors.shape
        self.kind, self.dim_blocks = INT8 if kv_bits == 8 else INT16, -(-shape.head_dim // WIDTH)
        self.block_bytes = shape.kv_heads * attention.head_bytes(self.kind, self.dim_blocks)
        self.rotations, self.table = Rotations(shape), np.zeros((STEP_ROWS, attention.COLUMNS), np.int64)
        self._buffers: dict[tuple[str, int], np.ndarray] = {}
        self.residual = self._buffer("residual", shape.hidden)
        first = checkpoint.anatomy.branches[0].dense
        assert first is not None
        # Attention writes with the queries' stride, and those may share their rows with the keys and values.
        self.attended = self._buffer("attended", checkpoint.linear_shape(first.input_linears[0])[0])
        self.normed = self._buffer("normed", shape.hidden)
        routed = next((own.routed for own in checkpoint.anatomy.branches if own.routed), None)
        self.experts = self._expert_pool(routed, builder, budget) if routed else None

    def _expert_pool(self, routed: Routed, builder: LinearBuilder, budget: float) -> ExpertPool:
        inputs, outputs = (self._buffer(f"expert {name}", self.shape.hidden) for name in ("inputs", "outputs"))

        def build(expert: Part) -> tuple[list[Op], int]:
            products = self._inputs(expert), self._product(expert.output_linear, outputs)
            ops = [*builder.ops(inputs, products[0]), *self._narrowing(builder, *products)]
            return cast(list[Op], ops), sum(own.weights.data.nbytes for own in (*products[0], products[1]))

        rows = Rows(self.normed, inputs, outputs, self.residual, self.shape.hidden)
        return ExpertPool(build, routed, rows, builder.workers, budget)

    def _buffer(self, name: str, columns: int) -> np.ndarray:
        if (name, columns) not in self._buffers:
            self._buffers[name, columns] = row_buffer(STEP_ROWS, columns)
        return self._buffers[name, columns]

    def _norm(self, norm: str) -> dict[str, Any]:
        """The arguments of a kernel that applies it."""
        weights, shift = map(padded_vector, self.vectors.norm(norm))
        return {
            "function": activations.RMS_NORM if shift is None else activations.LAYER_NORM,
            "other": weights,
            "shift": shift,
            "epsilon": self.shape.epsilon,
        }

    def _product(self, name: str, out: np.ndarray | str, factor: float = 1.0) -> Product:
        strips = self.strips(name)
        out = self._buffer(out, strips.rows) if isinstance(out, str) else out
        return Product(strips, self.vectors.bias(name), out, accumulate=out is self.residual, factor=factor)

    def _inputs(self, part: Part) -> list[Product]:
        return [self._product(name, f"input {index}") for index, name in enumerate(part.input_linears)]

    def _apply_norm(self, norm: str, source: np.ndarray, out: np.ndarray) -> Op:
        layout = {"source": source, "out": out, "stride": source.shape[1], "columns": self.shape.hidden}
        arguments = Arguments(activations.PREPARE, accumulate=out is self.residual, **layout, **self._norm(norm))
        return Op(activations.norm_kernel(), arguments, 1, per_row=True, grain=TOKENS)

    def _output(self, branch: Branch, name: str) -> tuple[Product, Ops]:
        """A branch's last product, and the ops that then take it to the residual."""
        if not branch.post_norm:
            return self._product(name, self.residual, self.shape.residual_scale), []
        product = self._product(name, "result")
        return product, [self._apply_norm(branch.post_norm, product.out, self.residual)]

    def _narrowing(self, builder: LinearBuilder, inputs: list[Product], output: Product) -> Ops:
        gate, gelu = inputs[0].out, self.shape.gelu
        if not self.family.gated:
            return builder.ops(gate, [output], activations.GELU)
        up = inputs[1].out if len(inputs) > 1 else gate[:, output.weights.columns :]
        return builder.ops(gate, [output], activations.GELU if gelu else activations.SILU, other=up)

    def attention(self, builder: LinearBuilder, block: int) -> Ops:
        """Up to the attention's result."""
        shape, branch = self.shape, self.checkpoint.anatomy.blocks[block][0]
        assert branch.dense is not None
        products, rope = self._inputs(branch.dense), shape.rope(block)
        starts = 0, shape.heads * shape.head_dim, (shape.heads + shape.kv_heads) * shape.head_dim
        outs = [own.out for own in products] if len(products) > 1 else [products[0].out[:, at:] for at in starts]
        weights = self.vectors.head_norms(block)
        norms = [None, None] if weights is None else list(map(padded_vector, weights))
        arguments = Arguments(
            attention.ATTENTION,
            **dict(zip(("queries", "keys", "values", "query_norm", "key_norm"), (*outs, *norms), strict=True)),
            out=self.attended,
            query_stride=products[0].out.shape[1],
            key_stride=products[-1].out.shape[1],
            rotations=self.rotations.of(rope) if rope else None,
            rotary=rope.dimensions if rope else 0,
            temperatures=None if rope else self.rotations.temperatures,
            table=self.table,
            group=shape.heads // shape.kv_heads,
            head_dim=shape.head_dim,
            blocks=self.dim_blocks,
            offset=block * self.block_bytes,
            **self.vectors.attention(block),
        )
        return [
            *builder.ops(self.residual, products, **self._norm(branch.norm)),
            Op(attention.remember_kernel(self.kind), arguments, shape.kv_heads, per_row=True, grain=STEP_ROWS),
            Op(attention.attend_kernel(self.kind), arguments, shape.kv_heads, per_row=True, grain=STEP_ROWS // 4),
        ]

    def feed_forward(self, builder: LinearBuilder, block: int) -> Ops:
        """Everything from the attention's result to the end of the block."""
        first, branch = self.checkpoint.anatomy.blocks[block]
        assert first.dense is not None
        product, after = self._output(first, first.dense.output_linear)
        ops = [*builder.ops(self.attended, [product]), *after]
        inputs = self._inputs(branch.dense) if branch.dense else []
        if branch.routed:
            router = self._product(branch.routed.router_linear, "router")
            ops += [
                self._apply_norm(branch.norm, self.residual, self.normed),
                *builder.ops(self.normed, [router, *inputs]),
            ]
        else:
            ops += builder.ops(self.residual, inputs, **self._norm(branch.norm))
        if branch.dense:
            product, after = self._output(branch, branch.dense.output_linear)
            ops += [*self._narrowing(builder, inputs, product), *after]
        if branch.routed and self.experts:
            ops.append(self.experts.call(branch.routed, router.out, self.shape.residual_scale))
        return ops

    def head(self, builder: LinearBuilder) -> Ops:
        model = self.checkpoint.anatomy
        product = self._product(model.head, row_buffer(1, self.shape.vocabulary))
        return builder.ops(self.residual, [product], **self._norm(model.final_norm))
