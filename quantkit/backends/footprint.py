"""The memory that the cpu backend takes, from tensor headers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from quantkit.architectures.anatomy import Anatomy
from quantkit.architectures.blocks import block_of, expert_of
from quantkit.formats.tensors import StoredTensor
from quantkit.weights import FLOAT8

RUNNING_BYTES = 300e6  # Python, Numba and the step's buffers


@dataclass(frozen=True)
class Footprint:
    """In bytes. The embedding and a vision tower stay in their files."""

    dense: int
    experts: int
    chosen_share: float

    @classmethod
    def of(
        cls, model: Anatomy, sizes: Mapping[str, int], tensors: Mapping[str, StoredTensor], narrow: bool
    ) -> "Footprint":
        """`sizes` are by tensor or by linear. With `narrow`, the head takes a byte a weight."""
        dense = experts = 0
        for name, size in sizes.items():
            size *= 2 if name in tensors and tensors[name].dtype == FLOAT8 else 1  # it is widened
            if expert_of(name) is not None:
                experts += size
            elif block_of(name) is not None and not name.endswith((".g_idx", ".qzeros")):
                dense += size
        head = next(
            (tensors[key] for own in (model.head, model.embedding) if (key := f"{own}.weight") in tensors), None
        )
        dense += 0 if head is None else math.prod(head.shape) if narrow else head.nbytes
        routed = next((branch.routed for branch in model.branches if branch.routed), None)
        return cls(dense, experts, routed.top_k / routed.count if routed else 0)

    @classmethod
    def stored(cls, model: Anatomy, tensors: Mapping[str, StoredTensor], narrow: bool) -> "Footprint":
        return cls.of(model, {name: own.nbytes for name, own in tensors.items()}, tensors, narrow)

    @property
    def held(self) -> int:
        return self.dense + self.experts

    @property
    def read(self) -> int:
        """For each token."""
        return int(self.dense + self.experts * self.chosen_share)
