"""Tiles compiled for CPUs other than this one: ARM's run under qemu-user, against what this CPU gives."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from llvmlite import binding, ir

from quantkit.backends.self_test import random_weight
from quantkit.kernels.emitter import I8, I64, Emitter, enabled_features
from quantkit.kernels.linear import Linear, LinearBuilder
from quantkit.kernels.program import Workers
from quantkit.kernels.strips import to_strips
from quantkit.kernels.tiles import TOKENS, WIDTH, emit_integer_tile
from quantkit.weights import Scheme

ARM = "aarch64-unknown-linux-gnu"
TOOLS = ("aarch64-linux-gnu-ld", "qemu-aarch64")
OUT_BYTES = 4 * TOKENS * WIDTH
SCHEMES = [Scheme(4, 128), Scheme(4, 32, symmetric=False), Scheme(8, 64, symmetric=False)]


def prepared(scheme, rows):
    """One tile's weights and slots, and the product that this CPU computes from them."""
    random = np.random.default_rng(0)
    strips = to_strips(random_weight(scheme, WIDTH, 256, random))
    linear = Linear(strips, None, LinearBuilder(Workers(1), TOKENS))
    expected = linear(random.normal(size=(rows, 256)).astype(np.float32))
    return strips, linear.program.ops[0].arguments.values["slots"], expected


def program(triple, features, strips, slots, tokens):
    """A target machine, and a program for it that computes the tile. On ARM it writes the result to stdout."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    module = ir.Module()
    module.triple = triple
    builder = ir.IRBuilder(ir.Function(module, ir.FunctionType(ir.VoidType(), []), "_start").append_basic_block())

    def address(name, data):
        variable = ir.GlobalVariable(module, ir.ArrayType(I8, len(data)), name)
        variable.initializer = variable.value_type(bytearray(data))
        return builder.ptrtoint(variable, I64)

    weights, inputs, out = (
        address("w", strips.data.tobytes()),
        address("x", slots.tobytes()),
        address("y", bytes(OUT_BYTES)),
    )
    layout = I64(strips.data[0].nbytes), I64(strips.data.shape[1])
    emitter = Emitter(builder, enabled_features(features))
    emit_integer_tile(emitter, *strips.encoding[:3], weights, *layout, inputs, I64(tokens), out)
    system_call = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 4), "system_call")
    builder.call(system_call, [I64(1), out, I64(OUT_BYTES), I64(64)])  # write
    builder.call(system_call, [I64(0), I64(0), I64(0), I64(93)])  # exit
    builder.ret_void()
    machine = binding.Target.from_triple(triple).create_target_machine(features=features, codemodel="small")
    return machine, binding.parse_assembly(str(module))


@pytest.mark.parametrize(
    ("triple", "features", "instruction"),
    [(ARM, "+neon,+dotprod", "sdot"), ("x86_64-unknown-linux-gnu", "+avx2,+fma,+f16c,+avxvnni", "{vex}\tvpdpbusd")],
)
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_cross_compiled_tiles_use_the_dot_product_instruction(scheme, triple, features, instruction):
    machine, module = program(triple, features, *prepared(scheme, 1)[:2], tokens=1)
    assert instruction in machine.emit_assembly(module)


@pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason="needs qemu-user and binutils-aarch64-linux-gnu")
@pytest.mark.parametrize("features", ["+neon,+dotprod", "+neon"])
@pytest.mark.parametrize("rows", [1, 2, 7])
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_arm_tiles_agree_with_this_cpu(scheme, rows, features, tmp_path):
    strips, slots, expected = prepared(scheme, rows)
    terms = scheme.bits // 4
    machine, module = program(ARM, features, strips, slots, rows * terms)
    (tmp_path / "tile.o").write_bytes(machine.emit_object(module))
    stub = b".global system_call\nsystem_call: mov x8, x3\nsvc 0\nret\n"
    subprocess.run(["aarch64-linux-gnu-as", "-o", "stub.o"], input=stub, cwd=tmp_path, check=True)
    subprocess.run([TOOLS[0], "tile.o", "stub.o", "-o", "tile"], cwd=tmp_path, check=True, capture_output=True)
    data = subprocess.run([TOOLS[1], "-cpu", "max", "tile"], cwd=tmp_path, check=True, capture_output=True).stdout
    tile = np.frombuffer(data, np.float32).reshape(-1, terms, WIDTH).sum(1)[:rows]
    np.testing.assert_allclose(tile, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("listed", ["", "+crc,+neon,-sve"], ids=["macOS", "Linux"])
def test_the_dot_product_is_chosen_though_llvm_does_not_list_it(listed):
    script = (
        "import numba.core.codegen as codegen, numpy._core._multiarray_umath as numpy;"
        f"codegen.get_host_cpu_features = lambda: {listed!r}; numpy.__cpu_features__['ASIMDDP'] = True;"
        "from quantkit.kernels.instruction_sets import this_cpu; print(this_cpu().name)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stdout.startswith(b"NEON dot product")
