"""The cpu backend: Numba kernels, in one fused step where the model is Llama-shaped."""

from collections.abc import Iterable
from concurrent.futures import Executor

import numpy as np

from quantkit.architectures.families import HEAD
from quantkit.architectures.llama_shape import why_not_llama_shaped
from quantkit.backends.base import STEP_ROWS, Backend
from quantkit.backends.footprint import decoded_bytes
from quantkit.backends.fused import FusedBackend
from quantkit.backends.parallel import share_of, shared
from quantkit.errors import QuantkitError, gigabytes
from quantkit.formats.checkpoint import Checkpoint, require_finite
from quantkit.kernels.instruction_sets import this_cpu
from quantkit.kernels.linear import Linear, LinearBuilder
from quantkit.kernels.program import Workers
from quantkit.kernels.strips import Strips, narrowed, to_strips
from quantkit.machine import available_memory
from quantkit.team import Team


def open_cpu(checkpoint: Checkpoint, threads: int, kv_bits: int, fuse: bool, team: Team) -> Backend:
    builder = LinearBuilder(Workers(threads), STEP_ROWS)
    names = checkpoint.block_linears()
    # An int8 head adds about 0.0004 to the KL: little beside int4 weights, but as much again beside int8 ones.
    narrow = any(scheme.bits <= 4 for scheme in checkpoint.contents.schemes)
    _require_room(checkpoint, narrow, team)
    strips = _load_strips(checkpoint, [HEAD, *names], narrow, team, builder.workers.pool)
    kernel = _describe(strips[name] for name in names)
    if (reason := why_not_llama_shaped(checkpoint.config) if fuse and team.size == 1 else "as asked") is None:
        return FusedBackend(checkpoint, strips, builder, kv_bits, f"{kernel}, fused step")
    return _in_modules(checkpoint, strips, builder, kv_bits, team, f"{kernel}, in transformers' modules ({reason})")


def _require_room(checkpoint: Checkpoint, narrow: bool, team: Team) -> None:
    size = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    needed = decoded_bytes(checkpoint.config, checkpoint.tensors, size, narrow) * team.neighbours / team.size
    if needed > (free := available_memory()):
        remedy = "" if checkpoint.quantization else "quantize it, "
        raise QuantkitError(
            f"{checkpoint} takes {gigabytes(needed)} of memory, and {gigabytes(free)} are free. Free some, {remedy}or "
            "share it among machines with torchrun."
        )


def _load_strips(
    checkpoint: Checkpoint, names: list[str], narrow: bool, team: Team, pool: Executor
) -> dict[str, Strips]:
    def load(name: str) -> Strips:
        weight = share_of(checkpoint.weight(name), team)
        if isinstance(weight, np.ndarray):
            require_finite(f"{name}.weight in {checkpoint}", weight)
            weight = narrowed(weight) if narrow and name == HEAD else weight
        return to_strips(weight)

    return dict(zip(names, pool.map(load, names), strict=True))


def _describe(strips: Iterable[Strips]) -> str:
    kinds = sorted({f"int{own.encoding.bits}" if own.encoding.bits else "float" for own in strips})
    return f"{this_cpu().name} {' and '.join(kinds)}"


def _in_modules(
    checkpoint: Checkpoint, strips: dict[str, Strips], builder: LinearBuilder, kv_bits: int, team: Team, kernel: str
) -> Backend:
    from quantkit.architectures.modules import Function, on_tensors
    from quantkit.backends.modular import ModularBackend
    from quantkit.backends.network import Network

    def make_linear(name: str, _: object, bias: np.ndarray | None) -> Function:
        return on_tensors(Linear(strips[name], bias, builder))

    # Between its operations torch's threads would spin on the cores that the kernels need, so it gets one.
    size = sum(own.data.nbytes for own in strips.values())
    return ModularBackend("cpu", kernel, Network(checkpoint), shared(make_linear, team), size, kv_bits, threads=1)
