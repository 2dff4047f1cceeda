import json
import os
import platform
import subprocess
import sys

import numpy as np
import pytest

from quantkit.backends.self_test import random_weight, try_kernel
from quantkit.kernels.linear import Linear, LinearBuilder
from quantkit.kernels.program import Workers
from quantkit.kernels.strips import narrowed, to_strips
from quantkit.weights import BFLOAT16, Scheme
from tests.tiny import relative_error

HEIGHTS = (1, 2, 3, 4, 5, 8, 9, 16, 17, 70)


@pytest.mark.parametrize(
    ("scheme", "rows", "columns"),
    [
        (Scheme(4, 128), 256, 512),
        (Scheme(4, 64), 8, 576),
        (Scheme(4, 32, symmetric=False), 72, 96),
        (Scheme(4, 16), 40, 48),
        (Scheme(4, 256), 100, 512),
        (Scheme(4, 128), 64, 320),
        (Scheme(4, -1), 50, 200),
        (Scheme(4, 64, act_order=True), 130, 192),
        (Scheme(8, 128), 96, 256),
        (Scheme(8, -1, symmetric=False), 33, 100),
    ],
    ids=str,
)
def test_quantized_kernels_match_the_expanded_product(scheme, rows, columns):
    random = np.random.default_rng(0)
    weight = random_weight(scheme, rows, columns, random)
    assert to_strips(weight).encoding.bits == scheme.bits
    trial = try_kernel(weight, HEIGHTS, random)
    assert trial.passed, trial


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float32])
def test_float_kernels_match_the_product(dtype):
    random = np.random.default_rng(0)
    trial = try_kernel(random.normal(size=(70, 100)).astype(dtype), HEIGHTS, random)
    assert trial.passed, trial


def linear_of(weight, threads=2):
    return Linear(to_strips(weight), None, LinearBuilder(Workers(threads), 64))


def test_a_huge_activation_does_not_coarsen_its_neighbours():
    random = np.random.default_rng(0)
    weight, x = random_weight(Scheme(4, 128), 64, 256, random), random.normal(size=(3, 256)).astype(np.float32)
    weight.words[:, 0] = np.uint32(0x88888888).view(np.int32)  # so the huge input adds nothing itself
    x[:, 0] = 200
    assert relative_error(linear_of(weight)(x), x @ weight.dequantize().T) < 0.01


def test_a_row_gives_the_same_bits_in_any_batch_on_any_number_of_threads():
    random = np.random.default_rng(0)
    weight, x = random_weight(Scheme(4, 128), 1024, 256, random), random.standard_t(2, (40, 256)).astype(np.float32)
    whole = linear_of(weight, threads=1)(x)
    crowded = linear_of(weight, threads=7)
    for height in (1, 2, 3, 7, 40):
        assert np.array_equal(crowded(x[-height:]), whole[-height:])


def test_zero_input_gives_zero():
    weight = random_weight(Scheme(8, 128), 64, 128, np.random.default_rng(0))
    assert not linear_of(weight)(np.zeros((2, 128), np.float32)).any()


def test_a_narrowed_head_is_within_half_a_step():
    matrix = np.random.default_rng(0).normal(size=(50, 192)).astype(BFLOAT16)
    matrix[3] = 0
    weight = narrowed(matrix)
    assert (np.abs(weight.dequantize() - matrix.astype(np.float32)) <= 0.501 * weight.scales.repeat(64, 1)).all()


def run_quantkit(*arguments, **environment):
    command = [sys.executable, "-m", "quantkit", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True).stdout


def host_has(feature):
    from llvmlite import binding

    return binding.get_host_cpu_features().get(feature, False)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="masks x86 features")
@pytest.mark.parametrize(
    ("name", "cpu", "features"), [("AVX2", "haswell", "+avx,+avx2,+fma,+f16c"), ("portable", "x86-64", "+sse2")]
)
def test_narrower_instruction_sets_pass_the_self_test(name, cpu, features):
    if name == "AVX2" and not host_has("avx2"):
        pytest.skip("this CPU has no AVX2")
    report = json.loads(
        run_quantkit("backends", "--self-test", "--json", NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)
    )
    assert report["backends"][0]["kernel"].startswith(name)
    assert [trial["passed"] for trial in report["self_test"]] == [True] * 4


def test_a_second_process_compiles_nothing(int4, tmp_path):
    settings = {"QUANTKIT_CACHE": str(tmp_path), "NUMBA_DEBUG_CACHE": "1", "NUMBA_THREADING_LAYER": "workqueue"}
    first, second = (run_quantkit("generate", int4, "Hello", "--max-new-tokens", 2, **settings) for _ in range(2))
    assert first.count("data saved") == second.count("data loaded") > 0
    assert "saved" not in second
