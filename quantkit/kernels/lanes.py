"""Sixteen floats as one value in kernels, so that their loops never depend on the auto-vectorizer."""

import math
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from quantkit.kernels.emitter import (
    CONSTANT,
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INT8,
    INTS,
    LANES,
    Emitter,
    Value,
    constant,
    operation,
)


class Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__("lanes")


@register_model(Lanes)
class LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, FLOATS)


VECTOR, INTEGER, FLOAT = Lanes(), types.int64, types.float32
FLOAT_POINTER = types.CPointer(FLOAT)


def _arithmetic(instruction: str, *functions: Any) -> None:
    def resolve(context: Any) -> Any:
        return lambda a, b: VECTOR if a == b == VECTOR else None

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Value:
        return getattr(builder, instruction)(*values, flags=["contract"])

    for function in functions:
        type_callable(function)(resolve)
        lower_builtin(function, Lanes, Lanes)(generate)


_arithmetic("fadd", operator.add, operator.iadd)
_arithmetic("fsub", operator.sub, operator.isub)
_arithmetic("fmul", operator.mul, operator.imul)
_arithmetic("fdiv", operator.truediv)


@operation(FLOAT_POINTER, INTEGER, INTEGER)
def floats(e: Emitter, address: Value, skip: Value) -> Value:
    return e.ir.inttoptr(e.offset(address, skip, 4), F32.as_pointer())


@operation(types.CPointer(types.int32), INTEGER)
def words(e: Emitter, address: Value) -> Value:
    return e.ir.inttoptr(address, I32.as_pointer())


@operation(types.CPointer(INTEGER), INTEGER)
def integers(e: Emitter, address: Value) -> Value:
    return e.ir.inttoptr(address, I64.as_pointer())


@operation(VECTOR, FLOAT_POINTER, INTEGER)
def load(e: Emitter, pointer: Value, index: Value) -> Value:
    return e.load(FLOATS, e.offset(e.ir.ptrtoint(pointer, I64), index, 4))


@operation(types.void, FLOAT_POINTER, INTEGER, VECTOR)
def store(e: Emitter, pointer: Value, index: Value, vector: Value) -> None:
    e.store(vector, e.offset(e.ir.ptrtoint(pointer, I64), index, 4))


@operation(VECTOR, CONSTANT, INTEGER)
def load_stored(e: Emitter, kind: int, address: Value) -> Value:
    return e.load_stored(kind, address)


@operation(types.void, CONSTANT, INTEGER, VECTOR)
def store_whole(e: Emitter, kind: int, address: Value, vector: Value) -> None:
    """Store whole numbers as INT8 or INT16, wrapping around."""
    e.store(e.ir.trunc(e.ir.fptosi(vector, INTS), ir.VectorType(I8 if kind == INT8 else I16, LANES)), address)


@operation(types.void, INTEGER, VECTOR)
def store_brain(e: Emitter, address: Value, vector: Value) -> None:
    """Store the nearest bfloat16s."""
    bits = e.ir.lshr(e.ir.add(e.ir.bitcast(vector, INTS), constant(INTS, 0x8000)), constant(INTS, 16))
    e.store(e.ir.trunc(bits, ir.VectorType(I16, LANES)), address)


@operation(types.void, CONSTANT, INTEGER, INTEGER, VECTOR)
def scatter_whole(e: Emitter, kind: int, address: Value, stride: Value, vector: Value) -> None:
    """As `store_whole`, with `stride` bytes from one number to the next."""
    whole = e.ir.fptosi(vector, INTS)
    for lane in range(LANES):
        number = e.ir.trunc(e.ir.extract_element(whole, I32(lane)), I8 if kind == INT8 else I16)
        e.store(number, e.offset(address, lane, stride))


@operation(VECTOR, INTEGER, INTEGER, INTEGER)
def load_field(e: Emitter, address: Value, shift: Value, mask: Value) -> Value:
    """One code out of each of 16 packed words."""
    shift, mask = (e.splat(e.ir.trunc(value, I32)) for value in (shift, mask))
    return e.ir.sitofp(e.ir.and_(e.ir.lshr(e.load(INTS, address), shift), mask), FLOATS)


@operation(VECTOR, FLOAT)
def splat(e: Emitter, value: Value) -> Value:
    return e.splat(value)


@operation(VECTOR, VECTOR)
def evens_first(e: Emitter, vector: Value) -> Value:
    """Reorder each eight as a word's low nibbles, then its high nibbles, are read."""
    return e.pick(vector, [start + lane for start in (0, 8) for lane in (0, 2, 4, 6, 1, 3, 5, 7)])


def _bound(e: Emitter, comparison: str, a: Value, b: Value) -> Value:
    return e.ir.select(e.ir.fcmp_ordered(comparison, a, b), a, b)


@operation(VECTOR, VECTOR, VECTOR)
def maximum(e: Emitter, a: Value, b: Value) -> Value:
    return _bound(e, ">", a, b)


@operation(VECTOR, VECTOR, VECTOR)
def minimum(e: Emitter, a: Value, b: Value) -> Value:
    return _bound(e, "<", a, b)


@operation(VECTOR, VECTOR)
def magnitude(e: Emitter, vector: Value) -> Value:
    return e.call("llvm.fabs.v16f32", FLOATS, vector)


@operation(VECTOR, VECTOR)
def nearest(e: Emitter, vector: Value) -> Value:
    return e.call("llvm.rint.v16f32", FLOATS, vector)


def _reduce(e: Emitter, vector: Value, combine: Any) -> Value:
    while (half := vector.type.count // 2) > 0:
        vector = combine(e.pick(vector, range(half)), e.pick(vector, range(half, 2 * half)))
    return e.ir.extract_element(vector, I32(0))


@operation(FLOAT, VECTOR)
def largest(e: Emitter, vector: Value) -> Value:
    return _reduce(e, vector, lambda a, b: _bound(e, ">", a, b))


@operation(FLOAT, VECTOR)
def total(e: Emitter, vector: Value) -> Value:
    return _reduce(e, vector, e.ir.fadd)


@operation(VECTOR, VECTOR, INTEGER, INTEGER, FLOAT)
def keep(e: Emitter, vector: Value, start: Value, stop: Value, other: Value) -> Value:
    """Keep the lanes from `start` up to `stop`, and put `other` in the rest."""
    lane, (start, stop) = INTS(list(range(LANES))), (e.splat(e.ir.trunc(value, I32)) for value in (start, stop))
    inside = e.ir.and_(e.ir.icmp_signed(">=", lane, start), e.ir.icmp_signed("<", lane, stop))
    return e.ir.select(inside, vector, e.splat(other))


@operation(VECTOR, VECTOR)
def exp(e: Emitter, x: Value) -> Value:
    """e^x to 3e-6, with x held within 60 of zero so that no later product is subnormal, which is slow."""
    b = e.ir
    x = _bound(e, "<", _bound(e, ">", x, constant(FLOATS, -60.0)), constant(FLOATS, 60.0))
    twos = e.call("llvm.rint.v16f32", FLOATS, b.fmul(x, constant(FLOATS, 1 / math.log(2))))
    rest = e.multiply_add(twos, constant(FLOATS, -math.log(2)), x)
    series = constant(FLOATS, 1 / math.factorial(5))
    for power in reversed(range(5)):
        series = e.multiply_add(series, rest, constant(FLOATS, 1 / math.factorial(power)))
    exponent = b.shl(b.fptosi(twos, INTS), constant(INTS, 23))
    return b.bitcast(b.add(b.bitcast(series, INTS), exponent), FLOATS)
