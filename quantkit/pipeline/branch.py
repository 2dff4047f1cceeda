"""One branch of a block as a function of the residual, with any linears in it."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from quantkit.architectures.families import Branch
from quantkit.architectures.modules import as_tensor
from quantkit.pipeline.run import Run
from quantkit.pipeline.streams import Chunk
from quantkit.weights import Weight


class OpenBranch:
    def __init__(self, run: Run, block: int, branch: Branch) -> None:
        self.run, self.branch, self.network, family = run, branch, run.network, run.network.family
        *self.inputs, self.output = family.linears(block, branch)
        self.is_last = block == self.network.checkpoint.blocks - 1 and branch == family.branches[-1]
        norm, module = (f"{family.blocks}.{block}.{part}" for part in (branch.norm, branch.module))
        self.network.fill([name for name in self.network.parameters if name.startswith((norm, module))], run.linear)
        self.norm, self.module = self.network.model.get_submodule(norm), self.network.model.get_submodule(module)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.free()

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
        for name, linear in zip(self.branch.linears, [*inputs, nn.Identity()], strict=True):
            self.module.set_submodule(name, linear)

    def free(self) -> None:
        self.install([nn.Identity()] * len(self.inputs))

    def inner(self, chunk: Chunk, residual: Tensor) -> Tensor:
        """What the output linear reads."""
        if self.branch.attends:
            return self.module(self.norm(residual), **chunk.keywords)[0]
        return self.module(self.norm(residual))

    def advance_exact(self) -> None:
        self.install([self.linear(name) for name in self.inputs])
        output = self.linear(self.output)
        for chunk in self.run.chunks:
            residual = chunk["exact"]
            chunk["exact"] = residual + output(self.inner(chunk, residual))
        self.free()
