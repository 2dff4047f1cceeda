"""The one thing that differs between CPUs: adding up four products of bytes in each of 16 lanes."""

from abc import ABC, abstractmethod

from llvmlite import ir

from quantkit.kernels.compiler import cpu_features
from quantkit.kernels.emitter import BYTES, I16, I32, INTS, SHORTS, Emitter, Value, constant


class InstructionSet(ABC):
    """Codes are unsigned bytes, four to a lane. Inputs are four signed bytes, repeated in every lane."""

    name: str
    shapes: tuple[tuple[int, int], ...] = ((1, 4), (2, 2), (4, 1))  # the (tokens, strips) that fit in registers
    byte_bias = 0  # what `multiply` takes off each 8-bit code

    def begin(self, total: Value) -> Value:
        """Start a run of up to 8 `multiply` steps on 4-bit codes, or 1 on 8-bit codes with 7-bit inputs."""
        return total

    @abstractmethod
    def multiply(self, e: Emitter, run: Value, codes: Value, inputs: Value) -> Value: ...

    def end(self, e: Emitter, total: Value, run: Value) -> Value:
        return run


class Vnni(InstructionSet):
    def __init__(self, name: str, bits: int) -> None:
        self.name, self.bits = name, bits
        if bits == 512:
            self.shapes = ((1, 4), (2, 4), (4, 4), (8, 2))

    def multiply(self, e: Emitter, run: Value, codes: Value, inputs: Value) -> Value:
        def dot(*pieces: Value) -> Value:
            # Before LLVM 22 the operands were typed as words, and later releases still accept that.
            return e.call(f"llvm.x86.avx512.vpdpbusd.{self.bits}", pieces[0].type, *pieces)

        return e.in_pieces(self.bits, dot, run, e.ir.bitcast(codes, INTS), inputs)


class NeonDot(InstructionSet):
    name = "NEON dot product"
    byte_bias = 128  # sdot takes signed bytes

    def multiply(self, e: Emitter, run: Value, codes: Value, inputs: Value) -> Value:
        def dot(*pieces: Value) -> Value:
            return e.call("llvm.aarch64.neon.sdot.v4i32.v16i8", pieces[0].type, *pieces)

        return e.in_pieces(128, dot, run, codes, e.ir.bitcast(inputs, BYTES))


class Portable(InstructionSet):
    """Sums pairs of products in 16 bits, which is why runs are short."""

    name = "portable"

    def begin(self, total: Value) -> Value:
        return SHORTS(None)

    def multiply(self, e: Emitter, run: Value, codes: Value, inputs: Value) -> Value:
        b, eight = e.ir, constant(SHORTS, 8)
        codes, inputs = b.bitcast(codes, SHORTS), b.bitcast(inputs, SHORTS)
        even = b.mul(b.and_(codes, constant(SHORTS, 255)), b.ashr(b.shl(inputs, eight), eight))
        return b.add(b.add(run, even), b.mul(b.lshr(codes, eight), b.ashr(inputs, eight)))

    def end(self, e: Emitter, total: Value, run: Value) -> Value:
        b, sixteen = e.ir, constant(INTS, 16)
        pairs = b.bitcast(run, INTS)
        return b.add(total, b.add(b.ashr(b.shl(pairs, sixteen), sixteen), b.ashr(pairs, sixteen)))


class Avx2(Portable):
    name = "AVX2"

    def multiply(self, e: Emitter, run: Value, codes: Value, inputs: Value) -> Value:
        def pairs(*pieces: Value) -> Value:
            return e.call("llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), *pieces)

        return e.ir.add(run, e.in_pieces(256, pairs, codes, e.ir.bitcast(inputs, BYTES)))

    def end(self, e: Emitter, total: Value, run: Value) -> Value:
        def widen(*pieces: Value) -> Value:
            return e.call("llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), *pieces)

        return e.ir.add(total, e.in_pieces(256, widen, run, constant(SHORTS, 1)))


def choose(features: frozenset[str]) -> InstructionSet:
    if "avx512vnni" in features:
        return Vnni("AVX-512 VNNI", 512)
    if "avxvnni" in features:
        return Vnni("AVX-VNNI", 256)
    if "avx2" in features:
        return Avx2()
    return NeonDot() if "dotprod" in features else Portable()


def this_cpu() -> InstructionSet:
    return choose(cpu_features())
