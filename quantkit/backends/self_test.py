"""Compare the matmul kernels that this CPU gets with a plain product of the expanded weights."""

from dataclasses import dataclass

import numpy as np

from quantkit.kernels.linear import Linear, LinearBuilder
from quantkit.kernels.program import Workers
from quantkit.kernels.strips import to_strips
from quantkit.machine import physical_cores
from quantkit.weights import PER_CHANNEL, QuantizedWeight, Scheme, Weight, pack

SCHEMES = (Scheme(4, 128), Scheme(4, 32, symmetric=False, act_order=True), Scheme(8, PER_CHANNEL))
TOLERANCE = 2e-4
ROWS, COLUMNS = 200, 384


@dataclass(frozen=True)
class Trial:
    case: str
    error: float
    passed: bool


def random_weight(scheme: Scheme, rows: int, columns: int, random: np.random.Generator) -> QuantizedWeight:
    groups = rows, scheme.groups(columns)
    return QuantizedWeight(
        scheme,
        pack(random.integers(scheme.top + 1, size=(rows, columns)), scheme.bits),
        random.normal(0, 0.1 / scheme.middle, groups).astype(np.float16),
        None if scheme.symmetric else random.integers(scheme.top + 1, size=groups).astype(np.uint8),
        random.permutation(columns).astype(np.int32) if scheme.act_order else None,
    )


def try_kernel(weight: Weight, heights: tuple[int, ...], random: np.random.Generator) -> Trial:
    """Multiply batches of each height. The inputs survive rounding to int8, and one channel is an outlier."""
    matrix = weight.dequantize() if isinstance(weight, QuantizedWeight) else weight.astype(np.float32)
    bias = random.normal(0, 10, len(matrix)).astype(np.float32)
    linear, error = Linear(to_strips(weight), bias, LinearBuilder(Workers(physical_cores()), 32)), 0.0
    for height in heights:
        x = random.integers(-400, 400, (height, matrix.shape[1])).clip(-127, 127).astype(np.float32)
        x[:, random.integers(matrix.shape[1])] = 5000.5
        expected = x @ matrix.T + bias
        errors = np.linalg.norm(linear(x) - expected, axis=1) / np.linalg.norm(expected, axis=1)
        error = float(np.max(errors, initial=error))
    return Trial(str(weight.scheme if isinstance(weight, QuantizedWeight) else weight.dtype), error, error < TOLERANCE)


def run_self_test() -> list[Trial]:
    random = np.random.default_rng(0)
    weights: list[Weight] = [random_weight(scheme, ROWS, COLUMNS, random) for scheme in SCHEMES]
    weights.append(random.normal(size=(ROWS, COLUMNS)).astype(np.float16))
    return [try_kernel(weight, (1, 2, 3, 7, 37), random) for weight in weights]
