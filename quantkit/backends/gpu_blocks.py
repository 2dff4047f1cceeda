"""The branches of a Llama-shaped model as functions of tensors on one GPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantkit.architectures.blocks import Part, Routed
from quantkit.architectures.routing import factors_of
from quantkit.backends.base import PAGE_TOKENS, STEP_ROWS
from quantkit.backends.gpu_linears import GpuLinears, Multiply
from quantkit.backends.rotations import Rotations
from quantkit.backends.vectors import Vectors
from quantkit.kernels.gpu.activations import Norm, activated
from quantkit.kernels.gpu.attention import FEW_ROWS, Attention
from quantkit.kernels.gpu.matmul import Packed


class GpuBlocks:
    """Some consecutive blocks. They read the step from `table` and the tensors that `refresh` fills."""

    def __init__(
        self, vectors: Vectors, rotations: Rotations, linears: GpuLinears, blocks: range, kv_bits: int
    ) -> None:
        self.vectors, self.rotations, self.linears, self.kv_bits = vectors, rotations, linears, kv_bits
        self.shape, self.device, self.dtype = vectors.shape, linears.device, linears.dtype
        self.table = torch.empty(4 * STEP_ROWS, dtype=torch.int32, device=self.device)
        self.attentions: list[Attention] = []
        self.capturable = not len(linears.scratch)  # exllamav2 launches on the default stream, past any graph
        self._mirrors: dict[int, tuple[np.ndarray, Tensor]] = {}
        self._branches: list[tuple[Norm, list[Multiply], Norm | None]] = []
        for block in blocks:
            for branch in self.shape.model.blocks[block]:
                parts = [self._experts(branch.routed)] if branch.routed else []
                if part := branch.dense:
                    middle = self._attention(block) if part.kind == "attention" else self._activated
                    parts.append(self._part(part, middle))
                after = self.norm(branch.post_norm) if branch.post_norm else None
                self._branches.append((self.norm(branch.norm), parts, after))

    def __call__(self, residual: Tensor) -> Tensor:
        """Changes the float32 residual in place."""
        added, scale = None, self.shape.residual_scale
        for before, parts, after in self._branches:
            x = before(residual, self.dtype, added, scale)
            added = parts[0](x) if len(parts) == 1 else parts[0](x) + parts[1](x)
            added = after(added, self.dtype) if after else added
        assert added is not None
        return residual.add_(added, alpha=scale)

    def refresh(self, rows: int) -> None:
        for array, tensor in self._mirrors.values():
            tensor[:rows].copy_(torch.from_numpy(array[:rows]))

    def _tensor(self, array: np.ndarray | None) -> Any:
        return None if array is None else torch.tensor(array, device=self.device)

    def _mirror(self, array: np.ndarray | None) -> Tensor | None:
        return None if array is None else self._mirrors.setdefault(id(array), (array, self._tensor(array)))[1]

    def norm(self, name: str) -> Norm:
        weights, shift = map(self._tensor, self.vectors.norm(name))
        return Norm(weights, shift, self.shape.epsilon)

    def linear(self, *names: str) -> Multiply:
        weights = list(map(self.vectors.checkpoint.weight, names))
        return self.linears.side_by_side(weights, list(map(self.vectors.bias, names)))

    def _part(self, part: Part, middle: Multiply) -> Multiply:
        inputs, output = self.linear(*part.input_linears), self.linear(part.output_linear)
        return lambda x: output(middle(inputs(x)))

    def _activated(self, x: Tensor) -> Tensor:
        return activated(x, self.shape.gelu, self.vectors.family.gated)

    def _attention(self, block: int) -> Multiply:
        shape, rope, narrow = self.shape, self.shape.rope(block), self.kv_bits == 8
        sizes = 0, shape.kv_heads, 2, PAGE_TOKENS
        attention = Attention(
            shape.heads,
            cache=torch.empty(*sizes, shape.head_dim, dtype=torch.int8 if narrow else self.dtype, device=self.device),
            cache_scales=torch.empty(sizes, device=self.device) if narrow else None,
            norms=self._tensor(self.vectors.head_norms(block)),
            rotations=self._mirror(self.rotations.of(rope) if rope else None),
            temperatures=self._mirror(None if rope else self.rotations.temperatures),
            **self.vectors.attention(block),
        )
        self.attentions.append(attention)
        return lambda x: attention(x, self.table)

    def _experts(self, routed: Routed) -> Multiply:
        """A few rows choose their experts on the GPU. Many are sorted by expert, which the CPU has to wait for."""
        router, read = self.linear(routed.router_linear), self.vectors.checkpoint.weight
        inputs = self.linears.experts([read(name) for own in routed.experts for name in own.input_linears])
        outputs = inputs and self.linears.experts([read(own.output_linear) for own in routed.experts])
        stacks = (inputs, outputs) if inputs and outputs else None
        self.capturable &= stacks is not None
        experts = [
            self._of_stacks(*stacks, index, routed.count) if stacks else self._part(own, self._activated)
            for index, own in enumerate(routed.experts)
        ]

        def mix(x: Tensor) -> Tensor:
            logits = router(x).float()
            best, chosen = logits.topk(routed.top_k)
            before, after = factors_of(routed, logits, best, torch)
            rows, chosen = (x[:, None] * before[..., None]).flatten(0, 1).to(x.dtype), chosen.flatten()
            if stacks and len(x) <= FEW_ROWS:
                inner = self._activated(stacks[0].one_by_one(rows, 2 * routed.width, chosen))
                results = stacks[1].one_by_one(inner, x.shape[1], chosen)
            else:
                results, counts = torch.empty_like(rows), chosen.bincount().tolist()
                for expert, own in zip(experts, chosen.argsort().split(counts), strict=False):
                    if len(own):
                        results[own] = expert(rows[own])
            return (results.unflatten(0, after.shape) * after[..., None]).sum(1).to(x.dtype)

        return mix

    def _of_stacks(self, inputs: Packed, outputs: Packed, index: int, count: int) -> Multiply:
        first, last = (
            own.rows(slice(index * (rows := len(own.words) // count), (index + 1) * rows)) for own in (inputs, outputs)
        )
        return lambda x: last(self._activated(first(x)))
