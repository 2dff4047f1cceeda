"""Compare the matmul kernels that this machine gets with a plain product of the expanded weights."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from quantkit.kernels.linear import Linear, LinearBuilder
from quantkit.kernels.program import Workers
from quantkit.kernels.strips import to_strips
from quantkit.machine import physical_cores
from quantkit.weights import PER_CHANNEL, QuantizedWeight, Scheme, Weight, pack

if TYPE_CHECKING:
    from quantkit.backends.gpu_linears import GpuLinears

SCHEMES = (Scheme(4, 128), Scheme(4, 32, symmetric=False, act_order=True), Scheme(8, PER_CHANNEL))
TOLERANCE = 2e-4
ROWS, COLUMNS = 224, 384


@dataclass(frozen=True)
class Trial:
    backend: str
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


def _try(
    backend: str,
    make: Callable[[Weight, np.ndarray], Callable[[np.ndarray], np.ndarray]],
    weight: Weight,
    heights: tuple[int, ...],
    random: np.random.Generator,
    tolerance: float,
) -> Trial:
    """Multiply batches of each height. The inputs survive rounding to int8, and one channel is an outlier."""
    matrix = weight.dequantize() if isinstance(weight, QuantizedWeight) else weight.astype(np.float32)
    bias = random.normal(0, 10, len(matrix)).astype(np.float32)
    linear, error = make(weight, bias), 0.0
    for height in heights:
        x = random.integers(-400, 400, (height, matrix.shape[1])).clip(-127, 127).astype(np.float32)
        x[:, random.integers(matrix.shape[1])] = 5000.5
        expected = x @ matrix.T + bias
        errors = np.linalg.norm(linear(x) - expected, axis=1) / np.linalg.norm(expected, axis=1)
        error = float(np.max(errors, initial=error))
    case = weight.scheme if isinstance(weight, QuantizedWeight) else weight.dtype
    return Trial(backend, str(case), error, error < tolerance)


def try_kernel(weight: Weight, heights: tuple[int, ...], random: np.random.Generator) -> Trial:
    def make(weight: Weight, bias: np.ndarray) -> Linear:
        return Linear(to_strips(weight), bias, LinearBuilder(Workers(physical_cores()), 32))

    return _try("cpu", make, weight, heights, random, TOLERANCE)


def try_gpu_kernel(name: str, weight: Weight, linears: "GpuLinears", random: np.random.Generator) -> Trial:
    """The heights lie on both sides of each kernel's change of method."""
    import torch

    def make(weight: Weight, bias: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        linear = linears.linear(weight, bias)
        return lambda x: linear(torch.tensor(x, device=linears.device).to(linears.dtype)).float().cpu().numpy()

    return _try(name, make, weight, (1, 2, 3, 37, 70), random, max(TOLERANCE, 2 * torch.finfo(linears.dtype).eps))


def run_self_test(available: Collection[str]) -> list[Trial]:
    random = np.random.default_rng(0)
    weights: list[Weight] = [random_weight(scheme, ROWS, COLUMNS, random) for scheme in SCHEMES]
    weights.append(random.normal(size=(ROWS, COLUMNS)).astype(np.float16))
    trials = [try_kernel(weight, (1, 2, 3, 7, 37), random) for weight in weights]
    for name in (own for own in ("cuda", "exllamav2") if own in available):
        import torch

        from quantkit.backends.gpu_linears import GpuLinears

        linears = GpuLinears(torch.device("cuda", 0), torch.bfloat16, ROWS * COLUMNS * (name == "exllamav2"))
        trials += [try_gpu_kernel(name, own, linears, random) for own in weights[: 2 if name == "exllamav2" else None]]
    return trials
