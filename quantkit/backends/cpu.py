"""The cpu backend: Numba kernels, in one fused step where the model is Llama-shaped."""

import gc
import logging
from collections.abc import Mapping

import numpy as np

from quantkit.architectures.blocks import expert_of
from quantkit.architectures.llama_shape import why_not_llama_shaped
from quantkit.backends.base import STEP_ROWS, Backend
from quantkit.backends.block_ops import BlockOps
from quantkit.backends.footprint import Footprint
from quantkit.backends.fused import FusedBackend
from quantkit.backends.parallel import share_of, shared
from quantkit.errors import QuantkitError, gigabytes
from quantkit.formats.checkpoint import Checkpoint, require_finite
from quantkit.kernels.instruction_sets import this_cpu
from quantkit.kernels.linear import Linear, LinearBuilder
from quantkit.kernels.program import Workers
from quantkit.kernels.strips import Strips, joined_strips, narrowed, to_strips
from quantkit.machine import available_memory
from quantkit.team import Team

log = logging.getLogger(__name__)

EXPERT_SHARE = 0.75  # of the memory that the other weights leave. The rest is for the KV cache and the system's.
HEAD_ROWS = 8192


def open_cpu(checkpoint: Checkpoint, threads: int, kv_bits: int, fuse: bool, team: Team) -> Backend:
    checkpoint.require_complete()
    builder, model = LinearBuilder(Workers(threads), STEP_ROWS), checkpoint.anatomy
    reason = why_not_llama_shaped(model) if fuse and team.size == 1 else "under torchrun" if fuse else "as asked"
    # An int8 head adds about 0.0004 to the KL: little beside int4 weights, but as much again beside int8 ones.
    narrow = any(scheme.bits <= 4 for scheme in checkpoint.contents.schemes)
    footprint = Footprint.stored(model, checkpoint.tensors, narrow)
    if footprint.held > available_memory() / 10:  # collecting takes longer than loading a small model
        gc.collect()  # a backend that was dropped may still hold its weights, and would count against this one
    budget = EXPERT_SHARE * (available_memory() - footprint.dense)
    paged = reason is None and 0 < footprint.experts > budget
    _require_room(checkpoint, (footprint.dense if paged else footprint.held) * team.neighbours / team.size)

    def load(name: str) -> Strips:
        weight = share_of(checkpoint.weight(name), team)
        if not isinstance(weight, np.ndarray):
            return to_strips(weight)
        if name != model.head or weight.flags.writeable:  # not mapped, but made in memory
            return plain(name, weight)
        # A 70B's takes 2 GB. Each slice is mapped anew, so that its pages leave with it.
        starts = range(0, len(weight), HEAD_ROWS)
        slices = (np.asarray(share_of(checkpoint.weight(name), team))[at : at + HEAD_ROWS] for at in starts)
        return joined_strips((plain(name, own) for own in slices), len(weight))

    def plain(name: str, matrix: np.ndarray) -> Strips:
        require_finite(f"{name}.weight in {checkpoint}", matrix)
        return to_strips(narrowed(matrix) if narrow and name == model.head else matrix)

    names = [model.head, *model.routers, *(name for name in model.linears if not paged or expert_of(name) is None)]
    strips = dict(zip(names, builder.workers.pool.map(load, names), strict=True))
    kernel = _describe(checkpoint)
    if reason is not None:
        kernel = f"{kernel}, in transformers' modules ({reason})"
        return _in_modules(checkpoint, strips, builder, footprint.read // team.size, kv_bits, team, kernel)
    if paged:
        log.warning(
            f"Only {gigabytes(max(budget, 0))} of the experts' {gigabytes(footprint.experts)} fit in memory. The rest "
            "are read from their files when a token needs them, so the disk sets the pace."
        )
    ops = BlockOps(
        checkpoint, lambda name: strips.get(name) or load(name), builder, kv_bits, budget if paged else np.inf
    )
    return FusedBackend(ops, builder, footprint.read, f"{kernel}, fused step{', experts paged' * paged}")


def _require_room(checkpoint: Checkpoint, needed: float) -> None:
    if needed > (free := available_memory()):
        remedy = "" if checkpoint.quantization else "quantize it, "
        raise QuantkitError(
            f"{checkpoint} takes {gigabytes(needed)} of memory, and {gigabytes(free)} are free. Free some, {remedy}or "
            "share it among machines with torchrun."
        )


def _describe(checkpoint: Checkpoint) -> str:
    packed = checkpoint.contents.widened().packed
    schemes = {packed[name].scheme if name in packed else None for name in checkpoint.anatomy.linears}
    kinds = sorted({f"int{own.bits}" if own and own.has_kernel else "float" for own in schemes})
    return f"{this_cpu().name} {' and '.join(kinds)}"


def _in_modules(
    checkpoint: Checkpoint,
    strips: Mapping[str, Strips],
    builder: LinearBuilder,
    size: int,
    kv_bits: int,
    team: Team,
    kernel: str,
) -> Backend:
    from quantkit.architectures.modules import Function, on_tensors
    from quantkit.backends.modular import ModularBackend
    from quantkit.backends.network import Network

    def make_linear(name: str, _: object, bias: np.ndarray | None) -> Function:
        return on_tensors(Linear(strips[name], bias, builder))

    # Between its operations torch's threads would spin on the cores that the kernels need, so it gets one.
    return ModularBackend("cpu", kernel, Network(checkpoint), shared(make_linear, team), size, kv_bits, threads=1)
