"""How fast this machine's memory can be read."""

import numpy as np

from quantkit.kernels.emitter import LANES
from quantkit.kernels.linear import Linear, LinearBuilder
from quantkit.kernels.program import Workers, aligned_zeros
from quantkit.kernels.strips import Encoding, Strips
from quantkit.kernels.tiles import HALVES, LINE
from quantkit.machine import available_memory, timings

COLUMNS, BLOCK, ROUNDS = 8192, 128, 5
MOST_BYTES = 2**30  # well past any cache


def memory_bandwidth(threads: int) -> float:
    """Bytes a second that one row times one huge int4 matrix reads, at best. A plain sum reads fewer."""
    shape = COLUMNS // BLOCK, LINE * BLOCK // 8 + HALVES
    strips = min(MOST_BYTES, available_memory() // 4) // (shape[0] * shape[1]) // 4 * 4
    data = aligned_zeros((strips, *shape), np.uint8)
    data.fill(0x11)  # pages that were never written are all one page
    linear = Linear(Strips(Encoding(4, BLOCK), data, strips * LANES, COLUMNS), None, LinearBuilder(Workers(threads), 1))
    row = np.ones((1, COLUMNS), np.float32)
    return data.nbytes / timings(lambda: linear(row), ROUNDS)[0]
