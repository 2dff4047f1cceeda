"""Quantize a model one block at a time, aiming each linear at what the original model computes there."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from quantkit.architectures.families import HEAD, Branch, block_of
from quantkit.architectures.modules import PlainLinear, as_tensor
from quantkit.backends.network import Network
from quantkit.errors import QuantkitError
from quantkit.kernels.program import Workers
from quantkit.machine import available_memory
from quantkit.methods.gptq import solve
from quantkit.methods.rtn import round_to_nearest
from quantkit.pipeline.statistics import Moments, compute_dtype
from quantkit.pipeline.streams import Chunk, embed, final_logits
from quantkit.weights import QuantizedWeight, Scheme, Weight

log = logging.getLogger(__name__)

Weights = dict[str, QuantizedWeight]


@dataclass(frozen=True)
class Plan:
    schemes: Mapping[str, Scheme]  # of the linears to quantize. Those that share an input agree.
    positive_scales: bool
    correction: float  # how much of the error so far each linear tries to undo; 0 is textbook GPTQ


class Driver:
    """Without calibration rows it rounds to nearest. Held-out rows pass through but teach it nothing."""

    def __init__(self, network: Network, plan: Plan, rows: Sequence[list[int]], held_out: Sequence[list[int]]) -> None:
        self.network, self.plan, self.dtype = network, plan, compute_dtype()
        self.workers = Workers(torch.get_num_threads())
        self.fallbacks: list[str] = []
        network.fill([name for name in network.parameters if block_of(name) is None], self._linear)
        with torch.inference_mode():
            self.teaching, self.held_out = embed(network, rows, False), embed(network, held_out, True)

    def _linear(self, name: str, weight: Weight, bias: np.ndarray | None) -> nn.Module:
        return PlainLinear(weight, bias, self.dtype, keep=bool(self.teaching or self.held_out))

    @torch.inference_mode()
    def quantize_block(self, block: int, known: Weights | None = None) -> Weights:
        """Return a block's quantized linears, and move the streams past it. `known` are an earlier run's results."""
        network, weights = self.network, dict(known or {})
        for branch in network.family.branches:
            prefix = f"{network.family.blocks}.{block}."
            parts = f"{prefix}{branch.norm}.", f"{prefix}{branch.module}."
            network.fill([name for name in network.names if name.startswith(parts)], self._linear)
            self._quantize_branch(BranchRunner(network, block, branch), weights)
            for name in network.family.linears(block, branch):
                network.model.set_submodule(name, nn.Identity())
        return weights

    def _quantize_branch(self, runner: "BranchRunner", weights: Weights) -> None:
        *inputs, output = runner.names
        if inputs[0] in self.plan.schemes and inputs[0] not in weights:
            weights |= self._quantize_inputs(runner, inputs)
        original = [runner.network.model.get_submodule(name) for name in runner.names]
        rounded = [self._rounded(name, weights) or module for name, module in zip(inputs, original, strict=False)]
        solving = output in self.plan.schemes and output not in weights
        rows, columns = self.network.linears[output]
        moments = Moments(columns, rows, self.dtype) if solving and self.teaching else None
        bias = self.network.bias(output)
        kept: dict[Chunk, Tensor] = {}
        budget = available_memory() // 3
        for chunk in self.teaching + self.held_out:
            chunk.exact = chunk.exact + original[-1](runner.inner(chunk, chunk.exact, original[:-1]))
            inner = runner.inner(chunk, chunk.noisy, rounded)
            if moments and not chunk.held_out:
                # Attention sinks have huge norms, and would own the statistics.
                shares, wanted = (
                    1 / chunk.exact[0].norm(dim=1, keepdim=True).clamp_min(1e-6),
                    (chunk.exact - chunk.noisy)[0],
                )
                moments.add(inner[0] * shares, (wanted if bias is None else wanted - as_tensor(bias)) * shares)
            if (budget := budget - inner.nbytes) >= 0:
                kept[chunk] = inner
        if solving:
            weights |= self._solve([output], moments, lambda W, H, cross: torch.addmm(cross, W, H, alpha=-1))
        last = self._rounded(output, weights) or original[-1]
        for chunk in self.teaching + self.held_out:
            chunk.noisy = chunk.noisy + last(
                kept.pop(chunk) if chunk in kept else runner.inner(chunk, chunk.noisy, rounded)
            )

    def _quantize_inputs(self, runner: "BranchRunner", names: list[str]) -> Weights:
        columns = self.network.linears[names[0]][1]
        moments = Moments(columns, columns, self.dtype) if self.teaching else None
        if moments:
            for chunk in self.teaching:
                noisy = runner.norm(chunk.noisy)[0]
                moments.add(noisy, runner.norm(chunk.exact)[0] - noisy)
        return self._solve(names, moments, lambda W, H, cross: W @ cross)

    def _rounded(self, name: str, weights: Weights) -> nn.Module | None:
        return self._linear(name, weights[name], self.network.bias(name)) if name in weights else None

    def _solve(self, names: list[str], moments: Moments | None, drift: Callable[..., Tensor]) -> Weights:
        """Round linears that share an input as one matrix."""
        scheme, positive = self.plan.schemes[names[0]], self.plan.positive_scales
        W = torch.cat([as_tensor(self.network.checkpoint.weight(name)) for name in names])
        result = None
        if moments:
            H = moments.hessian()
            result = solve(W, H, drift(W, H, moments.cross).mul_(self.plan.correction), scheme, positive, self.workers)
            if result is None or not np.isfinite(result.scales).all():
                log.warning(
                    f"{', '.join(names)}: calibration gave unusable statistics, so they are rounded to nearest."
                )
                self.fallbacks += names
                result = None
        result = result or round_to_nearest(W, scheme, positive)
        if not np.isfinite(result.scales).all():
            raise QuantkitError(f"{names[0]} has weights too large for 16-bit scales. Leave it out with --skip.")
        return dict(zip(names, result.split([self.network.linears[name][0] for name in names]), strict=True))

    @torch.inference_mode()
    def held_out_logits(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """After the last block: each held-out chunk's tokens, and the original's and the result's logits."""
        self.network.fill([HEAD], self._linear)
        return [
            (
                chunk.tokens,
                final_logits(self.network, chunk, chunk.exact),
                final_logits(self.network, chunk, chunk.noisy),
            )
            for chunk in self.held_out
        ]


class BranchRunner:
    """Runs one branch of a block with the input linears of either model."""

    def __init__(self, network: Network, block: int, branch: Branch) -> None:
        self.network, self.branch, self.names = network, branch, network.family.linears(block, branch)
        prefix = f"{network.family.blocks}.{block}"
        self.norm = network.model.get_submodule(f"{prefix}.{branch.norm}")
        self.module = network.model.get_submodule(f"{prefix}.{branch.module}")

    def inner(self, chunk: Chunk, residual: Tensor, inputs: Sequence[nn.Module]) -> Tensor:
        """What the output linear reads."""
        for name, linear in zip(self.branch.linears, [*inputs, nn.Identity()], strict=True):
            self.module.set_submodule(name, linear)
        if self.branch.attends:
            return self.module(self.norm(residual), **chunk.keywords | {"attend": chunk.attend})[0]
        return self.module(self.norm(residual))
