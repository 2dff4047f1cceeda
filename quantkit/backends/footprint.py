"""The memory that the cpu backend takes, from tensor headers."""

import math
from collections.abc import Mapping
from typing import Any

from quantkit.architectures.families import HEAD, family_of
from quantkit.formats.tensors import StoredTensor
from quantkit.weights import FLOAT8

RUNNING_BYTES = 300e6  # Python, Numba and the step's buffers


def decoded_bytes(config: Mapping[str, Any], tensors: Mapping[str, StoredTensor], size: int, narrow: bool) -> int:
    """What is held of a checkpoint of `size` bytes, and read for each token. The embedding stays in its file."""
    family = family_of(config)
    named = {family.canonical(name): tensor for name, tensor in tensors.items()}
    embedding, head = (named.get(f"{name}.weight") for name in (family.embedding, HEAD))
    outer = [own for own in (embedding, head) if own]
    size += sum(own.nbytes for own in tensors.values() if own.dtype == FLOAT8)  # it is widened
    if not outer:
        return size
    return size - sum(own.nbytes for own in outer) + (math.prod(outer[-1].shape) if narrow else outer[-1].nbytes)
