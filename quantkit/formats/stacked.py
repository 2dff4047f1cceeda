"""Experts that are stored as one 3-D tensor, seen as a linear each. Reading one maps only its own part of the file."""

from dataclasses import replace
from functools import partial

import numpy as np

from quantkit.architectures.anatomy import Anatomy
from quantkit.errors import QuantkitError
from quantkit.formats.tensors import ComputedTensor, StoredTensor


def unstack(model: Anatomy, tensors: dict[str, StoredTensor]) -> None:
    if not model.family.stacked:
        return
    for routed in (branch.routed for branch in model.branches if branch.routed):
        for suffix, leaves in zip(model.family.stacked, (routed.names[:2], routed.names[2:]), strict=True):
            if (whole := tensors.pop(name := f"{routed.module}.{suffix}", None)) is None:
                continue
            if len(whole.shape) != 3 or whole.shape[0] != routed.count or whole.dtype.itemsize < 2:
                raise QuantkitError(f"{name} is {whole.dtype} {list(whole.shape)}, not {routed.count} experts' floats.")
            rows, columns = whole.shape[:0:-1] if model.family.input_major else whole.shape[1:]
            height = rows // len(leaves)
            for index, expert in enumerate(routed.experts):
                own = replace(whole, offset=whole.offset + index * whole.nbytes // routed.count, shape=whole.shape[1:])
                for place, leaf in enumerate(leaves):
                    read = partial(_rows, own, model.family.input_major, slice(place * height, (place + 1) * height))
                    tensors[f"{expert.module}.{leaf}.weight"] = ComputedTensor.like(
                        replace(own, shape=(height, columns)), read
                    )


def _rows(expert: StoredTensor, transposed: bool, rows: slice) -> np.ndarray:
    return (expert.read().T if transposed else expert.read())[rows]
