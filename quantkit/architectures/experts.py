"""Routed experts as torch modules, each a few plain linears. transformers' own are 3-D tensors, or see every token."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.architectures.blocks import Routed
from quantkit.architectures.routing import route


class Expert(nn.Module):
    def __init__(self, routed: Routed, hidden: int, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.names, self.activation = routed.names, activation
        for name, shape in zip(self.names, [(hidden, routed.width)] * 2 + [(routed.width, hidden)], strict=True):
            self.add_module(name, nn.Linear(*shape, bias=False, device="meta"))

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = map(self.get_submodule, self.names)
        return down(self.activation(gate(x)) * up(x))


class RoutedExperts(nn.Module):
    def __init__(
        self, routed: Routed, hidden: int, activation: Callable[[Tensor], Tensor], shared: nn.Module | None
    ) -> None:
        """`shared` is Llama 4's shared expert, which lies inside this module."""
        super().__init__()
        self.routed, self.shared_expert = routed, shared
        self.experts = nn.ModuleList(Expert(routed, hidden, activation) for _ in range(routed.count))
        if "." in routed.router:
            self.add_module(routed.router.partition(".")[0], nn.Module())
        self.set_submodule(routed.router, nn.Linear(hidden, routed.count, bias=False, device="meta"))

    def route(self, x: Tensor) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """For each expert that has some of these tokens: its index, their rows, and their two factors, [rows, 1]."""
        logits = self.get_submodule(self.routed.router)(x).detach().float().cpu().numpy()
        routing = route(self.routed, logits)
        rows, before, after = map(torch.as_tensor, routing[1:])
        for expert, span in routing.spans():
            yield expert, rows[span], before[span, None], after[span, None]

    def forward(self, hidden_states: Tensor) -> Any:
        x = hidden_states.flatten(0, -2)
        result = torch.zeros_like(x) if self.shared_expert is None else self.shared_expert(x).contiguous()
        for expert, rows, before, after in self.route(x):
            result.index_add_(0, rows, self.experts[expert](x[rows] * before) * after)
        result = result.view_as(hidden_states)
        return result if self.shared_expert is None else (result, None)  # Llama 4's block expects router logits too
