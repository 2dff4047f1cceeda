"""The processes that torchrun started, working on one job. Alone, a process is a team of one and needs no torch."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
PATIENCE = timedelta(days=20)  # one process may wait while another writes rows, or for a user. torchrun ends the rest.


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    neighbours: int = 1  # processes on this machine, this one among them

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def part(self, count: int, step: int = 1) -> slice:
        """This process's share of `count` things, in whole steps. The last shares may be short or empty."""
        share = -(-count // (step * self.size)) * step
        return slice(min(self.rank * share, count), min((self.rank + 1) * share, count))

    def add(self, tensor: "Tensor") -> "Tensor":
        """Replace everyone's tensor by their sum."""
        if self.size > 1:
            _distributed().all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            _distributed().all_gather_object(values, value)
        return values

    def from_leader(self, value: T) -> T:
        box = [value]
        if self.size > 1:
            _distributed().broadcast_object_list(box)
        return box[0]


ALONE = Team()


def _distributed() -> Any:
    import torch.distributed

    return torch.distributed


@contextmanager
def joined() -> Iterator[Team]:
    """Join the others, if torchrun started several."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ["WORLD_SIZE"]) == 1:
        yield ALONE
        return
    import_module("torch.distributed.nn")  # imported later, its default arguments would keep the group's threads alive
    _distributed().init_process_group("gloo", timeout=PATIENCE)
    yield Team(*(int(os.environ[key]) for key in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")))
    _distributed().barrier()
    _distributed().destroy_process_group()
    time.sleep(0.2)  # a thread of gloo's that is still freeing its last message as Python shuts down aborts the process
