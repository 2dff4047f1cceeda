"""Which errors in a linear's outputs matter: second moments of gradients that cost no pass through the model."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from quantkit.architectures.modules import Function, SlicedLinear, as_tensor
from quantkit.pipeline.branch import OpenPart
from quantkit.pipeline.budgets import ATTENTION_TOKENS, FINAL_TOKENS, LOGIT_ROWS
from quantkit.pipeline.run import Run
from quantkit.pipeline.streams import Chunk, final_hidden

DRAWN_ROWS = 32  # at a time, since larger results come from fresh pages


def watched(linear: nn.Module, outputs: list[Tensor]) -> nn.Module:
    def call(x: Tensor) -> Tensor:
        outputs.append(linear(x).requires_grad_())
        return outputs[-1]

    return Function(call)


@torch.enable_grad()
def attention_metric(part: OpenPart) -> Tensor:
    """For each head of the queries, keys and values: how its errors move the branch's result. [heads, dim, dim]."""
    outputs: dict[str, list[Tensor]] = {name: [] for name in part.inputs}
    part.install([watched(part.linear(name), own) for name, own in outputs.items()])
    mixing, size = as_tensor(part.network.checkpoint.weight(part.output), part.run.dtype), part.module.head_dim
    assert isinstance(size, int)
    metric = torch.zeros(sum(part.network.linears[name][0] for name in outputs) // size, size, size)
    for chunk in part.run.sample(ATTENTION_TOKENS):
        residual = chunk["exact"]
        probe = torch.randn(residual.shape, generator=chunk.noise()) / residual.norm(dim=-1, keepdim=True).add(1e-6)
        inner = part.inner(chunk, part.branch.norm(residual))
        gradients = torch.autograd.grad(inner, [own.pop() for own in outputs.values()], probe.to(mixing) @ mixing)
        # The sinks' gradients would drown the others.
        heads = torch.cat(gradients, -1)[0, chunk.positions > 0].float().unflatten(1, (-1, size)).transpose(0, 1)
        metric.baddbmm_(heads.mT, heads)
    part.free()
    return part.run.team.add(metric)


def final_gradient(run: Run, chunk: Chunk) -> Tensor:
    """After the last block: the gradient, by the residual, of the loss on tokens drawn from the model itself."""
    residual = chunk["exact"].detach().requires_grad_()
    noise = chunk.noise()
    head = run.network.model.get_submodule(run.network.anatomy.head)
    assert isinstance(head, SlicedLinear)
    with torch.enable_grad():
        hidden = final_hidden(run.network, chunk, residual)
    gradients = []
    for rows in hidden.detach().split(LOGIT_ROWS):
        chances = run.network.logits(rows)
        for own in chances.split(DRAWN_ROWS):
            own.copy_(own.softmax(-1))
            drawn = torch.searchsorted(own.cumsum(-1), torch.rand(len(own), 1, generator=noise))
            own[torch.arange(len(own)), drawn[:, 0].clamp_max(own.shape[1] - 1)] -= 1
        gradients.append(head.transposed(chances))
    return torch.autograd.grad(hidden, residual, torch.cat(gradients))[0]


def residual_metric(run: Run, gradients: Iterable[Tensor]) -> Tensor:
    moments = run.moments(run.hidden, 0)
    for gradient in gradients:
        moments.add(gradient[0], gradient[0, :, :0])
    return moments.totals()[0][None]


def final_metric(run: Run) -> Tensor:
    """The Fisher matrix of the last residual, once the exact stream is there."""
    return residual_metric(run, (final_gradient(run, chunk) for chunk in run.sample(FINAL_TOKENS)))
