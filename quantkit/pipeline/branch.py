"""One branch of a block, and its parts as functions, with any linears in them."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from quantkit.architectures.blocks import Branch, Part, block_of
from quantkit.architectures.experts import RoutedExperts
from quantkit.architectures.modules import Function, as_tensor
from quantkit.pipeline.batches import Batch, Dispatch, WholeChunk
from quantkit.pipeline.run import Run
from quantkit.pipeline.streams import Chunk
from quantkit.weights import Weight


class OpenBranch:
    def __init__(self, run: Run, branch: Branch) -> None:
        self.run, self.branch, self.network, model = run, branch, run.network, run.network.anatomy
        self.is_last, self.scale = branch == model.blocks[-1][-1], model.declared("residual_multiplier") or 1.0
        prefixes = tuple(f"{name}." for name in (*branch.norms, *([branch.dense.module] if branch.dense else [])))
        self._parameters = [name for name in self.network.parameters if name.startswith(prefixes)]
        self.network.fill(self._parameters + ([branch.routed.router_linear] if branch.routed else []), run.linear)
        find: Any = self.network.model.get_submodule
        self.norm, self.post_norm = find(branch.norm), find(branch.post_norm) if branch.post_norm else None
        self.experts: RoutedExperts | None = find(branch.routed.module) if branch.routed else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for name in self._parameters:
            module, _, key = name.rpartition(".")  # type: ignore[assignment]
            setattr(self.network.model.get_submodule(module), key, None)

    def to_residual(self, result: Tensor) -> Tensor:
        result = self.post_norm(result.float()) if self.post_norm else result
        return result if self.scale == 1 else result * self.scale

    def parts(self) -> Iterator[tuple["OpenPart", list[Batch], Dispatch | None]]:
        """Each part with its tokens: the experts first. The caller takes both streams through it."""
        if routed := self.branch.routed:
            dispatch = Dispatch(self)
            for index, expert in enumerate(routed.experts):
                yield OpenPart(self, expert), dispatch.batches(index), dispatch
            dispatch.combine()
        if self.branch.dense:
            yield OpenPart(self, self.branch.dense), [WholeChunk(self, chunk) for chunk in self.run.chunks], None

    def advance_exact(self) -> None:
        for part, batches, _ in self.parts():
            part.advance_exact(batches)


class OpenPart:
    def __init__(self, branch: OpenBranch, part: Part) -> None:
        self.branch, self.part, self.run, self.network = branch, part, branch.run, branch.network
        self.inputs, self.output = part.input_linears, part.output_linear
        self.module = self.network.model.get_submodule(part.module)

    def linear(self, name: str, weight: Weight | None = None) -> nn.Module:
        """With the original's weights, unless others are given."""
        weight = self.network.checkpoint.weight(name) if weight is None else weight
        return self.run.linear(name, weight, self.network.bias(name))

    def matrix(self, names: list[str]) -> Tensor:
        """The original's weights of linears that share an input, as one."""
        heights = [self.network.linears[name][0] for name in names]
        matrix = torch.empty(sum(heights), self.network.linears[names[0]][1])
        for name, part in zip(names, matrix.split(heights), strict=True):
            part.copy_(as_tensor(self.network.checkpoint.weight(name)))
        return matrix

    def install(self, inputs: Sequence[nn.Module]) -> None:
        if self.part.kind == "recurrent":  # its convolution and its small linears are float32
            inputs = [nn.Sequential(linear, Function(Tensor.float)) for linear in inputs]
        for name, linear in zip(self.part.linears, [*inputs, nn.Identity()], strict=True):
            self.network.model.set_submodule(name, linear)

    def free(self) -> None:
        self.install([nn.Identity()] * len(self.inputs))

    def inner(self, chunk: Chunk | None, x: Tensor) -> Tensor:
        """What the output linear reads, from the part's input."""
        x = x.to(self.run.dtype)  # once, for all the linears that read it
        if self.part.kind == "feed-forward":
            return self.module(x)
        assert chunk is not None
        self.network.sequences = chunk
        result = self.module(x, **chunk.keywords[block_of(self.output) or 0])
        return result[0] if self.part.kind == "attention" else result

    def advance_exact(self, batches: list[Batch]) -> None:
        if not batches:
            return
        self.install([self.linear(name) for name in self.inputs])
        output = self.linear(self.output)
        for batch in batches:
            batch.finish("exact", output(self.inner(batch.chunk, batch.input("exact"))))
        self.free()
