"""Quantize one branch of a block, a part at a time, and move both streams past it."""

import logging
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from quantkit.architectures.blocks import expert_of
from quantkit.architectures.modules import as_tensor
from quantkit.errors import QuantkitError
from quantkit.machine import return_freed_memory
from quantkit.methods.gptq import Statistics, solve
from quantkit.methods.rtn import round_to_nearest
from quantkit.pipeline.batches import BORROWED_TOKENS, Batch, WholeChunk, shares_of
from quantkit.pipeline.branch import OpenBranch, OpenPart
from quantkit.pipeline.budgets import RESCALING_TOKENS
from quantkit.pipeline.metrics import attention_metric, final_metric
from quantkit.pipeline.results import Results
from quantkit.pipeline.run import Run
from quantkit.weights import stacked

log = logging.getLogger(__name__)

SINK_SHARE = 0.05  # every token attends to a row's first, so that one counts as this share of the row
LAST_CORRECTION = 1.5  # no later linear takes up what the last one leaves
STARVED_TOKENS = 32
LARGE_WEIGHTS = 2**24

Sums = tuple[Tensor, Tensor]


def quantize_branch(branch: OpenBranch, results: Results) -> None:
    run, pooled = branch.run, None
    for part, batches, dispatch in branch.parts():
        own = PartPass(part, batches, results)
        if dispatch and run.tokens and own.unsolved(part.output):
            pooled = pooled or _input_sums(run, [WholeChunk(branch, chunk) for chunk in run.teaching], False)
            own.tokens, own.pooled = dispatch.tokens(expert_of(part.output) or 0), pooled
            if own.tokens < STARVED_TOKENS:
                results.starved.add(part.part.module)
                own.batches, own.tokens = [*batches, *dispatch.borrowed()], BORROWED_TOKENS
        own.quantize()


def _input_sums(run: Run, batches: Iterable[Batch], attends: bool) -> Sums:
    moments = run.moments(run.hidden, run.hidden)
    for batch in batches:
        exact, noisy = (batch.input(stream)[0] for stream in ("exact", "noisy"))
        if attends and batch.chunk:
            sinks, lengths = batch.chunk.positions == 0, torch.tensor(batch.chunk.lengths)
            weights = (SINK_SHARE * lengths).clamp_min(1).sqrt()[:, None]
            exact[sinks] *= weights
            noisy[sinks] *= weights
        moments.add(noisy, exact - noisy)
    return moments.totals()


class PartPass:
    def __init__(self, part: OpenPart, batches: list[Batch], results: Results) -> None:
        """Linears that `results` has already are not solved again."""
        self.part, self.batches, self.results, self.run = part, batches, results, part.run
        self.weights, self.tokens = results.known(part.part.linears), self.run.tokens
        self.pooled: Sums | None = None  # for an expert: of the inputs of all tokens

    def unsolved(self, name: str) -> bool:
        return name in self.run.plan.schemes and name not in self.weights

    @property
    def teaching(self) -> list[Batch]:
        return [batch for batch in self.batches if batch.teaches]

    def quantize(self) -> None:
        part, shelf, known, factors = self.part, self.run.shelf, set(self.weights), self._channel_factors()
        if self.unsolved(part.inputs[0]):
            self._quantize_inputs(factors)
        part.advance_exact(self.batches)
        metric = self._output_metric() if self.unsolved(part.output) and self.tokens else None
        if self.batches:
            part.install([part.linear(name, self.weights.get(name)) for name in part.inputs])
        for batch in self.batches:
            shelf[f"inner-{batch.key}"] = part.inner(batch.chunk, batch.input("noisy"))
        part.free()
        if self.unsolved(part.output):
            self._quantize_output(factors, metric)
        if self.batches:
            output = part.linear(part.output, self.weights.get(part.output))
            for batch in self.batches:
                batch.finish("noisy", output(shelf.pop(f"inner-{batch.key}")))
        self.results.add({name: weight for name, weight in self.weights.items() if name not in known})

    def _channel_factors(self) -> Tensor | None:
        """By how much to widen each of down_proj's columns, and narrow that row of up_proj, whose scales absorb it."""
        part, both = self.part, (self.part.inputs[-1], self.part.output)
        gated = part.part.kind == "feed-forward" and part.network.anatomy.family.gated and not part.branch.experts
        wanted = self.run.plan.rescale and self.tokens and all(map(self.unsolved, both))
        if not (gated and wanted and part.network.bias(both[0]) is None):
            return None
        part.install([part.linear(name) for name in part.inputs])
        energy = torch.zeros(part.network.linears[part.output][1])
        for chunk in self.run.sample(RESCALING_TOKENS):
            residual = chunk["exact"]
            energy += (part.inner(chunk, part.branch.norm(residual)) * shares_of(residual))[0].square().sum(0)
        part.free()
        self.run.team.add(energy)
        spread = part.matrix([part.output]).norm(dim=0).square()
        factors = (energy + 0.1 * energy.mean()) ** 0.12 / spread**0.35
        return (factors / factors.median()).nan_to_num(1.0).clamp(0.25, 4)

    def _quantize_inputs(self, factors: Tensor | None) -> None:
        part, attends, tokens = self.part, self.part.part.kind == "attention", self.tokens
        metric = attention_metric(part) if attends and tokens else None
        W = part.matrix(part.inputs)
        own, metric = self._own_rows(W, metric)
        if not tokens:
            return self._round(part.inputs, W[own], None)
        if factors is not None:
            W[-len(factors) :] /= factors[:, None]
        H, cross = _input_sums(self.run, self.teaching, attends)
        if self.pooled:
            # All tokens together count as one for each input, so the fewer an expert has, the more it leans on them.
            prior = min(len(H), self.run.tokens)
            weight = float(prior / tokens * H.trace() / self.pooled[0].trace().clamp_min(1e-30))
            H, cross = H.add_(self.pooled[0], alpha=weight), cross.add_(self.pooled[1], alpha=weight)
            tokens = min(int((tokens + prior) ** 2 / (tokens + prior**2 / self.run.tokens)), self.run.tokens)
        drift = W[own] @ cross.mul_(self.run.plan.correction)
        return self._round(part.inputs, W[own], Statistics(H, drift, tokens, metric))

    def _own_rows(self, W: Tensor, metric: Tensor | None) -> tuple[slice, Tensor | None]:
        """The rows that this process rounds, and their blocks of the metric."""
        if metric is None:
            return self.run.team.part(len(W)), None
        return self.run.team.part(len(W), metric.shape[1]), metric[self.run.team.part(len(metric))]

    @property
    def _ends_the_model(self) -> bool:
        branch = self.part.branch
        return branch.is_last and self.part.part == branch.branch.dense and not branch.post_norm

    def _output_metric(self) -> Tensor | None:
        if self.part.output in self.run.metrics:
            return self.run.shelf.pop(self.part.output)
        return final_metric(self.run) if self._ends_the_model else None

    def _quantize_output(self, factors: Tensor | None, metric: Tensor | None) -> None:
        name = self.part.output
        W, bias = self.part.matrix([name]), self.part.network.bias(name)
        own, metric = self._own_rows(W, metric)
        if not self.tokens:
            return self._round([name], W[own], None)
        if factors is not None:
            W *= factors
        moments = self.run.moments(W.shape[1], W.shape[0])
        for batch in self.teaching:
            aim, shares = batch.aim()
            inner = self.run.shelf[f"inner-{batch.key}"][0]
            shares = shares.to(inner.dtype)  # torch is slow with mixed types
            moments.add(inner * shares, (aim if bias is None else aim - as_tensor(bias)) * shares.float())
        H, cross = moments.totals()
        share = min(1, self.run.plan.correction * (LAST_CORRECTION if self._ends_the_model else 1))
        drift = cross[own].addmm_(W[own], H, beta=share, alpha=-share)
        return self._round([name], W[own], Statistics(H, drift, self.tokens, metric))

    def _round(self, names: list[str], W: Tensor, statistics: Statistics | None) -> None:
        """`W` is this process's rows."""
        plan, team, own = self.run.plan, self.run.team, None
        scheme = plan.schemes[names[0]]
        if W.numel() >= LARGE_WEIGHTS:  # memory peaks here, and the chunks' passes leave gaps that grow with the tokens
            return_freed_memory()
        if statistics:
            own = solve(W, statistics, scheme, plan.positive_scales, self.run.workers) if len(W) else None
            if any(team.gather(own is None and len(W) > 0)):
                log.warning(f"{', '.join(names)}: calibration gave unusable statistics. Rounding to nearest.")
                self.results.fallbacks.update(names)
        own = own or (round_to_nearest(W, scheme, plan.positive_scales) if len(W) else None)
        result = stacked([part for part in team.gather(own) if part])
        if not np.isfinite(result.scales).all():
            raise QuantkitError(f"{names[0]} has weights too large for 16-bit scales. Leave it out with --skip.")
        heights = [self.part.network.linears[name][0] for name in names]
        self.weights.update(zip(names, result.split(heights), strict=True))
