"""What one backward pass through the whole model tells, taken a branch at a time.

To second order an error δ in a linear's output adds ½ E[(g·δ)²] to the KL divergence, where g is the gradient of the
log-probability of tokens drawn from the model itself. GPTQ leaves each output an error of variance Σⱼ sⱼ² Lⱼⱼ² / 12,
with s the scales and L the Cholesky factor of the inputs' second moments.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from quantkit.architectures.modules import Function
from quantkit.methods.gptq import expected_error
from quantkit.pipeline.branch import OpenBranch
from quantkit.pipeline.metrics import final_gradient, residual_metric
from quantkit.pipeline.run import Run
from quantkit.pipeline.streams import Chunk
from quantkit.progress import Progress
from quantkit.weights import Scheme

Costs = dict[tuple[str, ...], list[float]]
"""For each group of linears that share an input, the KL under each of the schemes."""


def residual_metrics(run: Run, progress: Progress) -> Iterator[tuple[str, Tensor]]:
    """The Fisher matrix of the outputs of each linear that writes to the residual. Uses up the run."""
    for branch in _backwards(run, progress):
        yield branch.output, residual_metric(run, (chunk["gradient"] for chunk in run.teaching))
        branch.install([branch.linear(name) for name in branch.inputs])
        output = branch.linear(branch.output)
        for chunk in run.teaching:
            _carry_back(branch, output, chunk)


def expected_costs(run: Run, schemes: Sequence[Scheme], progress: Progress) -> Costs:
    """Uses up the run."""
    costs: Costs = {}
    for branch in _backwards(run, progress):
        probes = first, last = _Probe(branch, branch.inputs), _Probe(branch, [branch.output])
        branch.install(first.linears)
        for chunk in run.teaching:
            _carry_back(branch, last.linears[0], chunk)
            for probe in probes:
                probe.collect()
        costs |= {tuple(probe.names): probe.costs(schemes, run.tokens) for probe in probes}
    return costs


def _backwards(run: Run, progress: Progress) -> Iterator[OpenBranch]:
    """The branches from the last, each with the gradient of what it returns on the chunks."""
    network = run.network
    places = [(block, branch) for block in range(network.checkpoint.blocks) for branch in network.family.branches]
    for done, place in enumerate(places):
        progress("Weighing the layers", done, 3 * len(places))
        with torch.no_grad(), OpenBranch(run, *place) as branch:
            for chunk in run.teaching:
                chunk[branch.output] = chunk["exact"].bfloat16()
            branch.advance_exact()
    for chunk in run.teaching:
        chunk["gradient"] = final_gradient(run, chunk)
    for done, place in enumerate(reversed(places)):
        with OpenBranch(run, *place) as branch:
            yield branch
        progress("Weighing the layers", len(places) + 2 * (done + 1), 3 * len(places))


@torch.enable_grad()
def _carry_back(branch: OpenBranch, output: nn.Module, chunk: Chunk) -> None:
    residual = chunk.pop(branch.output).float().requires_grad_()
    (residual + output(branch.inner(chunk, residual))).backward(chunk["gradient"])
    assert residual.grad is not None
    chunk["gradient"] = residual.grad


class _Probe:
    """Watches linears that share an input."""

    def __init__(self, branch: OpenBranch, names: list[str]) -> None:
        self.names, self.W = names, branch.matrix(names)
        self.moments, self.importance = branch.run.moments(self.W.shape[1], 0), torch.zeros(len(self.W))
        self.outputs: list[Tensor] = []
        self.linears = [self._watched(branch.linear(name)) for name in names]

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
