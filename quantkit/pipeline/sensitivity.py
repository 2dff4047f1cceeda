"""What one backward pass through the whole model tells, taken a branch at a time.

To second order an error δ in a linear's output adds ½ E[(g·δ)²] to the KL divergence, where g is the gradient of the
log-probability of tokens drawn from the model itself. GPTQ leaves each output an error of variance Σⱼ sⱼ² Lⱼⱼ² / 12,
with s the scales and L the Cholesky factor of the inputs' second moments.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from quantkit.architectures.blocks import expert_of
from quantkit.architectures.modules import Function
from quantkit.methods.gptq import expected_error
from quantkit.pipeline.branch import OpenBranch, OpenPart
from quantkit.pipeline.metrics import final_gradient, residual_metric
from quantkit.pipeline.run import Run
from quantkit.pipeline.streams import Chunk
from quantkit.progress import Progress
from quantkit.weights import Scheme

Costs = dict[tuple[str, ...], list[float]]
"""For each group of linears that must agree, the KL under each of the schemes."""


def residual_metrics(run: Run, progress: Progress) -> Iterator[tuple[str, Tensor]]:
    """The Fisher matrix of the outputs of each linear that writes straight to the residual. Uses up the run."""
    for branch in _backwards(run, progress):
        if branch.branch.dense and not branch.post_norm:
            yield branch.branch.dense.output_linear, residual_metric(run, (chunk["gradient"] for chunk in run.teaching))
        for part in (OpenPart(branch, own) for own in branch.branch.parts):
            part.install([part.linear(name) for name in part.inputs])
            output = part.linear(part.output)
            for chunk in run.teaching:
                _carry_back(part, output, chunk)
            part.free()


def expected_costs(run: Run, schemes: Sequence[Scheme], progress: Progress) -> Costs:
    """Uses up the run."""
    costs: Costs = {}
    for branch in _backwards(run, progress):
        groups = {name: tuple(group) for group in branch.branch.groups for name in group}
        for part in (OpenPart(branch, own) for own in branch.branch.parts):
            probes = first, last = _Probe(part, part.inputs), _Probe(part, [part.output])
            part.install(first.linears)
            for chunk in run.teaching:
                if _carry_back(part, last.linears[0], chunk):
                    for probe in probes:
                        probe.collect()
            part.free()
            for probe in probes:
                before = costs.get(group := groups[probe.names[0]], [0.0] * len(schemes))
                costs[group] = [sum(pair) for pair in zip(before, probe.costs(schemes, run.tokens), strict=True)]
    return costs


def _backwards(run: Run, progress: Progress) -> Iterator[OpenBranch]:
    """The branches from the last, each with the gradient of what it returns on the chunks."""
    branches = run.network.anatomy.branches
    for done, own in enumerate(branches):
        progress("Weighing the layers", done, 3 * len(branches))
        with torch.no_grad(), OpenBranch(run, own) as branch:
            for chunk in run.teaching:
                chunk[own.norm] = chunk["exact"].bfloat16()
            branch.advance_exact()
    for chunk in run.teaching:
        chunk["gradient"] = final_gradient(run, chunk)
    for done, own in enumerate(reversed(branches)):
        for chunk in run.teaching:
            chunk["exact"], chunk["earlier"] = chunk.pop(own.norm).float(), chunk["gradient"]
        with OpenBranch(run, own) as branch:
            yield branch
        for chunk in run.teaching:
            chunk["gradient"] = chunk.pop("earlier")
        progress("Weighing the layers", len(branches) + 2 * (done + 1), 3 * len(branches))


@torch.enable_grad()
def _carry_back(part: OpenPart, output: nn.Module, chunk: Chunk) -> bool:
    """Add one part's share to the gradient before the branch. False if it is an expert that no token chose."""
    branch, residual, gradient = part.branch, chunk["exact"].detach().requires_grad_(), chunk["gradient"]
    x = branch.norm(residual)
    if branch.experts and (index := expert_of(part.output)) is not None:
        if not (chosen := [own for own in branch.experts.route(x[0]) if own[0] == index]):
            return False
        _, rows, before, after = chosen[0]
        x, gradient = x[:, rows] * before, gradient[:, rows] * after
    branch.to_residual(output(part.inner(chunk, x))).float().backward(gradient)
    assert residual.grad is not None
    chunk["earlier"] = chunk["earlier"] + residual.grad
    return True


class _Probe:
    """Watches linears that share an input."""

    def __init__(self, part: OpenPart, names: list[str]) -> None:
        self.names, self.W = names, part.matrix(names)
        self.moments, self.importance = part.run.moments(self.W.shape[1], 0), torch.zeros(len(self.W))
        self.outputs: list[Tensor] = []
        self.linears = [self._watched(part.linear(name)) for name in names]

    def _watched(self, linear: nn.Module) -> nn.Module:
        def call(x: Tensor) -> Tensor:
            self.input = x
            self.outputs.append(linear(x))
            self.outputs[-1].retain_grad()
            return self.outputs[-1]

        return Function(call)

    def collect(self) -> None:
        """Tokens count by their gradients' size, so attention sinks weigh what they should."""
        squares = torch.cat([output.grad[0] for output in self.outputs if output.grad is not None], 1).float().square()
        x = self.input.detach()[0] * squares.sum(1, keepdim=True).sqrt()
        self.moments.add(x, x[:, :0])
        self.importance += squares.sum(0)
        self.outputs.clear()

    def costs(self, schemes: Sequence[Scheme], tokens: int) -> list[float]:
        shares = self.importance / self.importance.sum().clamp_min(1e-30)
        return [float(shares @ own) / (2 * tokens) for own in expected_error(self.W, self.moments.totals()[0], schemes)]
