"""Quantize one branch of a block, and move both streams past it."""

import logging

import numpy as np
import torch
from torch import Tensor

from quantkit.architectures.families import GATED_MLP, Branch
from quantkit.architectures.modules import as_tensor
from quantkit.errors import QuantkitError
from quantkit.methods.gptq import Statistics, solve
from quantkit.methods.rtn import round_to_nearest
from quantkit.pipeline.branch import OpenBranch
from quantkit.pipeline.budgets import RESCALING_TOKENS
from quantkit.pipeline.metrics import attention_metric, final_metric
from quantkit.pipeline.run import Run, Weights
from quantkit.pipeline.streams import Chunk
from quantkit.weights import stacked

log = logging.getLogger(__name__)

SINK_SHARE = 0.05  # every token attends to a row's first, so that one counts as this share of the row
LAST_CORRECTION = 1.5  # no later linear takes up what the last one leaves


class BranchPass(OpenBranch):
    def __init__(self, run: Run, block: int, branch: Branch, weights: Weights) -> None:
        """New results are added to `weights`. Linears that are already there are not solved again."""
        super().__init__(run, block, branch)
        self.weights = weights

    def quantize(self) -> None:
        factors = self._channel_factors()
        if self._unsolved(self.inputs[0]):
            self._quantize_inputs(factors)
        self.advance_exact()
        metric = self._output_metric() if self._unsolved(self.output) and self.run.tokens else None
        self.install([self.linear(name, self.weights.get(name)) for name in self.inputs])
        for chunk in self.run.chunks:
            chunk["inner"] = self.inner(chunk, chunk["noisy"])
        self.free()
        if self._unsolved(self.output):
            self._quantize_output(factors, metric)
        output = self.linear(self.output, self.weights.get(self.output))
        for chunk in self.run.chunks:
            chunk["noisy"] = chunk["noisy"] + output(chunk.pop("inner"))

    def _unsolved(self, name: str) -> bool:
        return name in self.run.plan.schemes and name not in self.weights

    def _channel_factors(self) -> Tensor | None:
        """By how much to widen each of down_proj's columns, and narrow that row of up_proj, whose scales absorb it."""
        both = self.inputs[-1], self.output
        fits = self.branch == GATED_MLP and all(map(self._unsolved, both)) and self.network.bias(both[0]) is None
        if not (self.run.plan.rescale and self.run.tokens and fits):
            return None
        self.install([self.linear(name) for name in self.inputs])
        energy = torch.zeros(self.network.linears[self.output][1])
        for chunk in self.run.sample(RESCALING_TOKENS):
            energy += (self.inner(chunk, chunk["exact"])[0] * _shares(chunk)).square().sum(0)
        self.free()
        self.run.team.add(energy)
        spread = self.matrix([self.output]).norm(dim=0).square()
        factors = (energy + 0.1 * energy.mean()) ** 0.12 / spread**0.35
        return (factors / factors.median()).nan_to_num(1.0).clamp(0.25, 4)

    def _quantize_inputs(self, factors: Tensor | None) -> None:
        metric = attention_metric(self) if self.branch.attends and self.run.tokens else None
        W = self.matrix(self.inputs)
        if not self.run.tokens:
            return self._round(self.inputs, W[self.run.team.part(len(W))], None)
        if factors is not None:
            W[-len(factors) :] /= factors[:, None]
        moments = self.run.moments(W.shape[1], W.shape[1])
        for chunk in self.run.teaching:
            exact, noisy = (self.norm(chunk[stream])[0] for stream in ("exact", "noisy"))
            if self.branch.attends:
                sinks, weights = chunk.positions == 0, (SINK_SHARE * torch.tensor(chunk.lengths)).clamp_min(1).sqrt()
                exact[sinks] *= weights[:, None]
                noisy[sinks] *= weights[:, None]
            moments.add(noisy, exact - noisy)
        (H, cross), (own, metric) = moments.totals(), self._own_rows(W, metric)
        drift = W[own] @ cross.mul_(self.run.plan.correction)
        return self._round(self.inputs, W[own], Statistics(H, drift, self.run.tokens, metric))

    def _own_rows(self, W: Tensor, metric: Tensor | None) -> tuple[slice, Tensor | None]:
        """The rows that this process rounds, and their blocks of the metric."""
        if metric is None:
            return self.run.team.part(len(W)), None
        return self.run.team.part(len(W), metric.shape[1]), metric[self.run.team.part(len(metric))]

    def _output_metric(self) -> Tensor | None:
        if self.output in self.run.metrics:
            return self.run.shelf.pop(self.output)
        return final_metric(self.run) if self.is_last else None

    def _quantize_output(self, factors: Tensor | None, metric: Tensor | None) -> None:
        """The exact stream is past the branch and the noisy one before it, so the gap is what W should add."""
        W, bias = self.matrix([self.output]), self.network.bias(self.output)
        if not self.run.tokens:
            return self._round([self.output], W[self.run.team.part(len(W))], None)
        if factors is not None:
            W *= factors
        moments = self.run.moments(W.shape[1], W.shape[0])
        for chunk in self.run.teaching:
            gap, shares = (chunk["exact"] - chunk["noisy"])[0], _shares(chunk)
            moments.add(chunk["inner"][0] * shares, (gap if bias is None else gap - as_tensor(bias)) * shares)
        (H, cross), (own, metric) = moments.totals(), self._own_rows(W, metric)
        share = min(1, self.run.plan.correction * (LAST_CORRECTION if self.is_last else 1))
        drift = cross[own].addmm_(W[own], H, beta=share, alpha=-share)
        return self._round([self.output], W[own], Statistics(H, drift, self.run.tokens, metric))

    def _round(self, names: list[str], W: Tensor, statistics: Statistics | None) -> None:
        """`W` is this process's rows."""
        plan, team, own = self.run.plan, self.run.team, None
        scheme = plan.schemes[names[0]]
        if statistics:
            own = solve(W, statistics, scheme, plan.positive_scales, self.run.workers) if len(W) else None
            if any(team.gather(own is None and len(W) > 0)):
                log.warning(f"{', '.join(names)}: calibration gave unusable statistics. Rounding to nearest.")
                self.run.fallbacks += names
        own = own or (round_to_nearest(W, scheme, plan.positive_scales) if len(W) else None)
        result = stacked([part for part in team.gather(own) if part])
        if not np.isfinite(result.scales).all():
            raise QuantkitError(f"{names[0]} has weights too large for 16-bit scales. Leave it out with --skip.")
        self.weights.update(zip(names, result.split([self.network.linears[name][0] for name in names]), strict=True))


def _shares(chunk: Chunk) -> Tensor:
    """Attention sinks have huge norms, and would own the statistics of what writes to the residual."""
    return 1 / chunk["exact"][0].norm(dim=1, keepdim=True).clamp_min(1e-6)
