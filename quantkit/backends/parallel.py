"""Tensor parallelism: each process holds a share of every linear's rows. The leader tells the others what to do."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from quantkit.backends.base import Backend
from quantkit.team import Team
from quantkit.weights import QuantizedWeight, Weight

if TYPE_CHECKING:
    from quantkit.backends.network import MakeLinear


def _own_rows(rows: int, team: Team) -> slice:
    """Shares are equal, so the last may overlap the one before."""
    share = -(-rows // team.size)
    start = min(team.rank * share, rows - share)
    return slice(start, start + share)


def share_of(weight: Weight, team: Team) -> Weight:
    own = _own_rows(weight.shape[0], team)
    return weight.rows(own) if isinstance(weight, QuantizedWeight) else weight[own]


def shared(make_linear: "MakeLinear", team: Team) -> "MakeLinear":
    """Linears that compute this process's outputs, and fetch the rest."""
    import torch

    from quantkit.architectures.modules import Function

    def make(name: str, weight: Weight, bias: np.ndarray | None) -> torch.nn.Module:
        rows = weight.shape[0]
        linear = make_linear(name, share_of(weight, team), None if bias is None else bias[_own_rows(rows, team)])
        starts = [_own_rows(rows, Team(rank, team.size)).start for rank in range(team.size)]

        def multiply(x: torch.Tensor) -> torch.Tensor:
            own = linear(x).contiguous()
            parts, whole = [torch.empty_like(own) for _ in starts], own.new_empty(*own.shape[:-1], rows)
            if own.numel():
                torch.distributed.all_gather(parts, own)
            for start, part in zip(starts, parts, strict=True):
                whole[..., start : start + part.shape[-1]] = part
            return whole

        return Function(multiply)

    return make if team.size > 1 else make_linear


class Leader:
    """A backend whose every step the followers take too."""

    def __init__(self, backend: Backend, team: Team) -> None:
        self._backend, self._team = backend, team
        self.name, self.kernel = backend.name, f"{backend.kernel}, over {team.size} processes"
        self.rewinds, self.most_pages = backend.rewinds, backend.most_pages // team.neighbours
        self.compiled, self.page_bytes, self.weight_bytes = backend.compiled, backend.page_bytes, backend.weight_bytes
        self.step, self.write_page, self.drop_pages = (
            partial(self._order, own) for own in ("step", "write_page", "drop_pages")
        )
        self.read_page = backend.read_page  # each process has the whole cache

    def _order(self, action: str, *arguments: Any) -> Any:
        self._team.from_leader((action, arguments))
        return getattr(self._backend, action)(*arguments)


def follow(team: Team, open_share: Callable[..., Backend]) -> None:
    """Open what the leader opens and take its steps, until it has finished."""
    backend: Any = None
    nothing: Any = None
    while order := team.from_leader(nothing):
        action, arguments = order
        if action == "open":
            del backend
            backend = open_share(*arguments)
        else:
            getattr(backend, action)(*arguments)
