"""Quantize one branch of a block, and move both streams past it. No product is computed twice, memory permitting."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from quantkit.architectures.families import Branch
from quantkit.architectures.modules import PlainLinear, as_tensor
from quantkit.backends.network import Network
from quantkit.errors import QuantkitError
from quantkit.kernels.program import Workers
from quantkit.machine import available_memory
from quantkit.methods.gptq import solve
from quantkit.methods.rtn import round_to_nearest
from quantkit.pipeline.statistics import Moments
from quantkit.pipeline.streams import Chunk
from quantkit.weights import QuantizedWeight, Scheme, Weight

log = logging.getLogger(__name__)

Weights = dict[str, QuantizedWeight]


@dataclass(frozen=True)
class Plan:
    schemes: Mapping[str, Scheme]  # of the linears to quantize. Those that share an input agree.
    positive_scales: bool = False
    iterations: int = 0  # of auto-round's tuning
    correction: float = 0.0  # how much of the error so far each linear tries to undo; 0 is textbook GPTQ


@dataclass
class Run:
    """What the branches of one quantization share."""

    network: Network
    plan: Plan
    dtype: torch.dtype
    workers: Workers
    teaching: list[Chunk]  # none: round to nearest
    held_out: list[Chunk]  # these pass through, but teach nothing
    fallbacks: list[str] = field(default_factory=list)

    def linear(self, name: str, weight: Weight, bias: np.ndarray | None) -> nn.Module:
        return PlainLinear(weight, bias, self.dtype) if self.teaching or self.held_out else nn.Identity()


class BranchPass:
    def __init__(self, run: Run, block: int, branch: Branch, weights: Weights) -> None:
        """New results are added to `weights`. Linears that are already there are not solved again."""
        self.run, self.branch, self.weights, self.network = run, branch, weights, run.network
        *self.inputs, self.output = self.network.family.linears(block, branch)
        norm, module = (f"{self.network.family.blocks}.{block}.{part}" for part in (branch.norm, branch.module))
        self.network.fill([name for name in self.network.parameters if name.startswith((norm, module))], run.linear)
        self.norm, self.module = self.network.model.get_submodule(norm), self.network.model.get_submodule(module)

    def __enter__(self) -> "BranchPass":
        return self

    def __exit__(self, *_: object) -> None:
        self.install([nn.Identity()] * len(self.inputs))  # frees the weights

    def quantize(self) -> None:
        if self._unsolved(self.inputs[0]):
            self._quantize_inputs()
        self.advance_exact()
        self._quantize_output_and_advance()

    def _unsolved(self, name: str) -> bool:
        return name in self.run.plan.schemes and name not in self.weights

    def linear(self, name: str, rounded: bool) -> nn.Module:
        weight = self.weights[name] if rounded and name in self.weights else self.network.checkpoint.weight(name)
        return self.run.linear(name, weight, self.network.bias(name))

    def install(self, inputs: Sequence[nn.Module]) -> None:
        for name, linear in zip(self.branch.linears, [*inputs, nn.Identity()], strict=True):
            self.module.set_submodule(name, linear)

    def inner(self, chunk: Chunk, residual: Tensor) -> Tensor:
        """What the output linear reads."""
        if self.branch.attends:
            return self.module(self.norm(residual), **chunk.keywords | {"attend": chunk.attend})[0]
        return self.module(self.norm(residual))

    def advance_exact(self) -> None:
        self.install([self.linear(name, rounded=False) for name in self.inputs])
        output = self.linear(self.output, rounded=False)
        for chunk in self.run.teaching + self.run.held_out:
            chunk.exact = chunk.exact + output(self.inner(chunk, chunk.exact))

    def _quantize_inputs(self) -> None:
        W = self.matrix(self.inputs)
        if not self.run.teaching:
            return self._round(self.inputs, W)
        moments = Moments(W.shape[1], W.shape[1], self.run.dtype)
        for chunk in self.run.teaching:
            noisy = self.norm(chunk.noisy)[0]
            moments.add(noisy, self.norm(chunk.exact)[0] - noisy)
        return self._round(self.inputs, W, (moments.hessian(), W @ moments.cross))

    def _quantize_output_and_advance(self) -> None:
        self.install([self.linear(name, rounded=True) for name in self.inputs])
        kept: dict[Chunk, Tensor] = {}
        if self._unsolved(self.output):
            W = self.matrix([self.output])
            self._round([self.output], W, self._output_statistics(W, kept) if self.run.teaching else None)
        output = self.linear(self.output, rounded=True)
        for chunk in self.run.teaching + self.run.held_out:
            chunk.noisy = chunk.noisy + output(kept.pop(chunk) if chunk in kept else self.inner(chunk, chunk.noisy))

    def _output_statistics(self, W: Tensor, kept: dict[Chunk, Tensor]) -> tuple[Tensor, Tensor]:
        """The exact stream is past the branch and the noisy one before it, so the gap is what W should add."""
        moments, bias = Moments(W.shape[1], W.shape[0], self.run.dtype), self.network.bias(self.output)
        budget = available_memory() // 3
        for chunk in self.run.teaching:
            inner, gap = self.inner(chunk, chunk.noisy), (chunk.exact - chunk.noisy)[0]
            # Attention sinks have huge norms, and would own the statistics.
            shares = 1 / chunk.exact[0].norm(dim=1, keepdim=True).clamp_min(1e-6)
            moments.add(inner[0] * shares, (gap if bias is None else gap - as_tensor(bias)) * shares)
            if (budget := budget - inner.nbytes) >= 0:
                kept[chunk] = inner
        H = moments.hessian()
        return H, moments.cross.addmm_(W, H, alpha=-1)

    def matrix(self, names: list[str]) -> Tensor:
        """Linears that share an input are rounded as one."""
        return torch.cat([as_tensor(self.network.checkpoint.weight(name)) for name in names])

    def _round(self, names: list[str], W: Tensor, statistics: tuple[Tensor, Tensor] | None = None) -> None:
        plan, result = self.run.plan, None
        scheme = plan.schemes[names[0]]
        if statistics:
            H, drift = statistics
            result = solve(W, H, drift.mul_(plan.correction), scheme, plan.positive_scales, self.run.workers)
            if result is None:
                log.warning(f"{', '.join(names)}: calibration gave unusable statistics. Rounding to nearest.")
                self.run.fallbacks += names
        result = result or round_to_nearest(W, scheme, plan.positive_scales)
        if not np.isfinite(result.scales).all():
            raise QuantkitError(f"{names[0]} has weights too large for 16-bit scales. Leave it out with --skip.")
        self.weights.update(zip(names, result.split([self.network.linears[name][0] for name in names]), strict=True))
