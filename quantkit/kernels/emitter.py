"""A small vocabulary for writing LLVM's vector instructions. A vector has 16 lanes of 32 bits on every CPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from quantkit.weights import BFLOAT16

Value = Any
LANES = 16
I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
BYTES, SHORTS = ir.VectorType(I8, 64), ir.VectorType(I16, 32)
INTS, FLOATS = ir.VectorType(I32, LANES), ir.VectorType(F32, LANES)

# Kernels name a stored number type by its place here.
STORED = (np.dtype(np.int8), np.dtype(np.int16), np.dtype(np.float16), BFLOAT16, np.dtype(np.float32))
INT8, INT16, FLOAT16, BRAIN16, FLOAT32 = range(len(STORED))


class Emitter:
    """Addresses are 64-bit integers. `features` are those of the CPU that the code is for."""

    def __init__(self, builder: ir.IRBuilder, features: frozenset[str]) -> None:
        self.ir, self.features = builder, features

    def offset(self, base: Value, index: Value | int, stride: Value | int = 1) -> Value:
        index, stride = (I64(value) if isinstance(value, int) else value for value in (index, stride))
        return self.ir.add(base, self.ir.mul(index, stride))

    def load(self, kind: ir.Type, address: Value, shift: int = 0) -> Value:
        return self.ir.load(self.ir.inttoptr(self.offset(address, shift), kind.as_pointer()), align=1, typ=kind)

    def store(self, value: Value, address: Value, shift: int = 0) -> None:
        self.ir.store(value, self.ir.inttoptr(self.offset(address, shift), value.type.as_pointer()), align=1)

    def pick(self, vector: Value, lanes: Sequence[int], second: Value | None = None) -> Value:
        mask = ir.VectorType(I32, len(lanes))(list(lanes))
        return self.ir.shuffle_vector(vector, vector if second is None else second, mask)

    def splat(self, value: Value) -> Value:
        single = self.ir.insert_element(ir.VectorType(value.type, LANES)(None), value, I32(0))
        return self.pick(single, [0] * LANES)

    def call(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.ir.call(cgutils.get_or_insert_function(self.ir.module, kind, name), arguments)

    def in_pieces(self, bits: int, function: Callable[..., Value], *vectors: Value) -> Value:
        """Apply an instruction that is only `bits` wide to each piece of whole vectors."""
        count = 32 * LANES // bits
        size = [vector.type.count // count for vector in vectors]
        pieces = [
            function(*(self.pick(vector, range(i * n, (i + 1) * n)) for vector, n in zip(vectors, size, strict=True)))
            for i in range(count)
        ]
        while len(pieces) > 1:
            lanes = range(2 * pieces[0].type.count)
            pieces = [self.pick(low, lanes, high) for low, high in zip(pieces[::2], pieces[1::2], strict=True)]
        return pieces[0]

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return self.call("llvm.fmuladd.v16f32", FLOATS, a, b, c)

    def prefetch(self, address: Value) -> None:
        pointer = self.ir.inttoptr(address, I8.as_pointer())
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))

    def variable(self, value: Value) -> Value:
        return cgutils.alloca_once_value(self.ir, value)

    @contextmanager
    def loop(self, count: Value | int) -> Iterator[Value]:
        with cgutils.for_range(self.ir, I64(count) if isinstance(count, int) else count) as loop:
            yield loop.index

    def load_stored(self, kind: int, address: Value, shift: int = 0) -> Value:
        """Read 16 numbers of a stored type as floats."""
        b = self.ir
        if kind == FLOAT32:
            return self.load(FLOATS, address, shift)
        raw = self.load(ir.VectorType(I8 if kind == INT8 else I16, LANES), address, shift)
        if kind in (INT8, INT16):
            return b.sitofp(raw, FLOATS)
        if kind == BRAIN16:
            return b.bitcast(b.shl(b.zext(raw, INTS), constant(INTS, 16)), FLOATS)
        if self.features & {"f16c", "neon"}:
            return b.fpext(b.bitcast(raw, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
        # Elsewhere LLVM would call a runtime library that may be absent. Move the bits, then mend the exponent.
        moved = b.and_(b.shl(b.sext(raw, INTS), constant(INTS, 13)), constant(INTS, 0x8FFFE000))
        return b.fmul(b.bitcast(moved, FLOATS), constant(FLOATS, 2.0**112))


def constant(kind: ir.VectorType, value: float) -> Value:
    return kind([value] * kind.count)


def enabled_features(listing: str) -> frozenset[str]:
    return frozenset(feature[1:] for feature in listing.split(",") if feature.startswith("+"))


CONSTANT = object()
"""In `operation`: an integer that is known when the kernel is compiled, and reaches the emitter as a Python int."""


def operation(result: Any, *parameters: Any) -> Callable[[Callable[..., Value]], Any]:
    """Make `emit(emitter, *values)` a function that kernels can call."""

    def decorate(emit: Callable[..., Value]) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[Value]) -> Value:
            pairs = zip(signature.args, values, strict=True)
            arguments = [kind.literal_value if isinstance(kind, types.Literal) else value for kind, value in pairs]
            value = emit(Emitter(builder, enabled_features(context.codegen().magic_tuple()[2])), *arguments)
            return context.get_dummy_value() if value is None else value

        @wraps(emit)
        def resolve(typing: Any, *given: Any) -> Any:
            kinds = [actual if wanted is CONSTANT else wanted for actual, wanted in zip(given, parameters, strict=True)]
            literal = (isinstance(k, types.Literal) for k, p in zip(kinds, parameters, strict=True) if p is CONSTANT)
            return (result(*kinds), generate) if all(literal) else None

        return intrinsic(prefer_literal=True)(resolve)

    return decorate
