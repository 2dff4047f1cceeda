"""GPTQ's column loop through one group, under many trial grids at once."""

from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numba import types

from quantkit.kernels.compiler import native
from quantkit.kernels.emitter import LANES
from quantkit.kernels.lanes import INTEGER, floats, integers, load, maximum, minimum, nearest, splat, store
from quantkit.kernels.program import Workers, aligned_zeros

ROWS_PER_THREAD = 64  # fewer take less time than waking a thread


def round_group(
    target: np.ndarray, factor: np.ndarray, scales: np.ndarray, zeros: np.ndarray, top: int, workers: Workers
) -> tuple[np.ndarray, np.ndarray]:
    """Round each row of `target` so that `(target - rounded) @ factor` is small, last column first.

    `factor` is lower triangular. `scales` and `zeros` are [rows, trials], with trials a multiple of 16. Returns the
    codes, from 0 to `top`, and each row's best trial.
    """
    rows, width = target.shape
    feedback, variance = (factor / factor.diagonal()).T, factor.diagonal() ** 2
    codes, choice = np.empty((rows, width), np.float32), np.empty(rows, np.int64)
    arrays = [np.ascontiguousarray(array, np.float32) for array in (target, feedback, variance, scales, zeros)]
    addresses = [array.ctypes.data for array in arrays] + [codes.ctypes.data, choice.ctypes.data]
    kernel = _kernel().ctypes

    def share(bounds: tuple[int, int]) -> None:
        scratch = aligned_zeros((2 * width + 1, LANES), np.float32)
        kernel(*addresses, *bounds, width, scales.shape[1], top, scratch.ctypes.data)

    threads = max(1, min(workers.threads, rows // ROWS_PER_THREAD))
    first, *others = pairwise(rows * thread // threads for thread in range(threads + 1))
    pending = workers.pool.map(share, others)
    share(first)
    list(pending)
    return codes, choice


@cache
def _kernel() -> Any:
    def round_rows(
        target: int,
        feedback: int,
        variance: int,
        scales: int,
        zeros: int,
        codes: int,
        choice: int,
        start: int,
        stop: int,
        width: int,
        trials: int,
        top: int,
        scratch: int,
    ) -> None:
        errors, tried, losses = floats(scratch, 0), floats(scratch, width * LANES), floats(scratch, 2 * width * LANES)
        for row in range(start, stop):
            wanted, least = floats(target, row * width), np.inf
            for trial in range(0, trials, LANES):
                scale, zero = load(floats(scales, row * trials), trial), load(floats(zeros, row * trials), trial)
                inverse, loss = splat(1) / scale, splat(0)
                for j in range(width - 1, -1, -1):
                    weights = floats(feedback, j * width)
                    # Four sums hide the latency of each, and the newest error is needed last.
                    a, b, c, d, i = splat(wanted[j]), splat(0), splat(0), splat(0), width - 1
                    while i > j + 4:
                        a += splat(weights[i]) * load(errors, i * LANES)
                        b += splat(weights[i - 1]) * load(errors, (i - 1) * LANES)
                        c += splat(weights[i - 2]) * load(errors, (i - 2) * LANES)
                        d += splat(weights[i - 3]) * load(errors, (i - 3) * LANES)
                        i -= 4
                    value = a + b + (c + d)
                    while i > j:
                        value += splat(weights[i]) * load(errors, i * LANES)
                        i -= 1
                    code = minimum(maximum(nearest(value * inverse) + zero, splat(0)), splat(top))
                    rounded = (code - zero) * scale
                    store(tried, j * LANES, code)
                    store(errors, j * LANES, splat(wanted[j]) - rounded)
                    loss += (value - rounded) * (value - rounded) * splat(floats(variance, 0)[j])
                store(losses, 0, loss)
                best = 0
                for lane in range(LANES):
                    best = lane if losses[lane] < losses[best] else best
                if trial == 0 or losses[best] < least:
                    least, integers(choice)[row] = losses[best], trial + best
                    for j in range(width):
                        floats(codes, row * width)[j] = tried[j * LANES + best]

    return native(round_rows, types.void(*[INTEGER] * 13))
