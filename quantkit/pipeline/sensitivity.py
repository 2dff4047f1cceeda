"""How much KL divergence each linear would add under each scheme, from one backward pass, a branch at a time.

To second order an error δ in a linear's output adds ½ E[(g·δ)²], where g is the gradient of the log-probability of
tokens drawn from the model itself. GPTQ leaves each output an error of variance Σⱼ sⱼ² Lⱼⱼ² / 12, with s the scales
and L the Cholesky factor of the inputs' second moments.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from quantkit.architectures.families import HEAD
from quantkit.architectures.modules import Function
from quantkit.methods.gptq import expected_error
from quantkit.pipeline.branch import BranchPass
from quantkit.pipeline.driver import Driver
from quantkit.pipeline.statistics import Moments
from quantkit.pipeline.streams import Chunk, final_logits
from quantkit.progress import Progress
from quantkit.weights import Scheme

Costs = dict[tuple[str, ...], list[float]]
"""For each group of linears that share an input, the KL under each of the schemes."""


def expected_costs(driver: Driver, schemes: Sequence[Scheme], progress: Progress) -> Costs:
    """Uses up the driver: its rows end at the last block."""
    network, run = driver.network, driver.run
    places = [(block, branch) for block in range(network.checkpoint.blocks) for branch in network.family.branches]
    inputs = []
    for done, place in enumerate(places):
        progress("Weighing the layers", done, 3 * len(places))
        inputs.append([chunk.exact.bfloat16() for chunk in run.teaching])
        with torch.no_grad(), BranchPass(run, *place, {}) as branch:
            branch.advance_exact()
    network.fill([HEAD], run.linear)
    generator = torch.Generator().manual_seed(0)
    gradients = [_final_gradient(driver, chunk, generator) for chunk in run.teaching]
    costs: Costs = {}
    for done, place in enumerate(reversed(places)):
        with BranchPass(run, *place, {}) as branch:
            costs |= _backward(branch, inputs.pop(), gradients, schemes)
        progress("Weighing the layers", len(places) + 2 * (done + 1), 3 * len(places))
    return costs


@torch.enable_grad()
def _final_gradient(driver: Driver, chunk: Chunk, generator: torch.Generator) -> Tensor:
    residual = chunk.exact.requires_grad_()
    logits = final_logits(driver.network, chunk, residual)
    drawn = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator)[:, 0]
    return torch.autograd.grad(nn.functional.cross_entropy(logits, drawn, reduction="sum"), residual)[0]


class _Probe:
    """Watches linears that share an input."""

    def __init__(self, branch: BranchPass, names: list[str]) -> None:
        self.names, self.W = names, branch.matrix(names)
        self.moments, self.importance = Moments(self.W.shape[1], 0, branch.run.dtype), torch.zeros(len(self.W))
        self.outputs: list[Tensor] = []
        self.linears = [self._watched(branch.linear(name, rounded=False)) for name in names]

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
        return [float(shares @ own) / (2 * tokens) for own in expected_error(self.W, self.moments.hessian(), schemes)]


def _backward(branch: BranchPass, inputs: list[Tensor], gradients: list[Tensor], schemes: Sequence[Scheme]) -> Costs:
    """Carry the gradients back through one branch."""
    probes = first, last = _Probe(branch, branch.inputs), _Probe(branch, [branch.output])
    branch.install(first.linears)
    for index, chunk in enumerate(branch.run.teaching):
        residual = inputs[index].float().requires_grad_()
        with torch.enable_grad():
            (residual + last.linears[0](branch.inner(chunk, residual))).backward(gradients[index])
        assert residual.grad is not None
        gradients[index] = residual.grad
        for probe in probes:
            probe.collect()
    tokens = sum(len(chunk.tokens) for chunk in branch.run.teaching)
    return {tuple(probe.names): probe.costs(schemes, tokens) for probe in probes}
