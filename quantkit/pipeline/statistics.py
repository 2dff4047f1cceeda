"""What GPTQ needs to know about a linear's inputs, summed over tokens."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from quantkit.architectures.modules import bfloat16_without_amx, padded
from quantkit.team import ALONE, Team

PANEL = 256
PRODUCT_NUMBERS = 2**22  # at a time, since larger results come from fresh pages


def compute_dtype() -> torch.dtype:
    """bfloat16 is several times faster than float32 on CPUs that have instructions for it, and slower elsewhere."""
    quick = torch.get_default_device().type == "cuda" or torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if quick else torch.float32


@contextmanager
def _float32_precision(matmul: Any, precision: str) -> Iterator[None]:
    before, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        yield
    finally:
        matmul.fp32_precision = before


def quick_float32_products() -> AbstractContextManager[None]:
    """On AMD's CPUs oneDNN has twice the speed of MKL. This setting chooses it, and only with AMX would it round."""
    onednn = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    return _float32_precision(onednn, "bf16") if bfloat16_without_amx() else nullcontext()


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left.T, right)
        return
    # A CPU rounds each chunk's sum to bfloat16, by far less than the damping. The total is not rounded.
    step = PRODUCT_NUMBERS // right.shape[1]
    for start in range(0, len(total), step):
        total[start : start + step] += left[:, start : start + step].T @ right


class Moments:
    """For inputs x and some companion y of each token: Σ x xᵀ and Σ y xᵀ."""

    def __init__(self, inputs: int, companions: int, dtype: torch.dtype, team: Team = ALONE) -> None:
        self._lower, self._cross = torch.zeros(inputs, inputs), torch.zeros(companions, inputs)
        self.dtype, self.team = dtype, team

    def add(self, x: Tensor, y: Tensor) -> None:
        x, y = (own.float() if own.is_cuda else padded(own.to(self.dtype)) for own in (x, y))
        with _float32_precision(torch.backends.cuda.matmul, "tf32" if self.dtype == torch.bfloat16 else "ieee"):
            for start in range(0, x.shape[1], PANEL):  # it is symmetric, so half of the work will do
                stop = start + PANEL
                _add_product(self._lower[start:stop, :stop], x[:, start:stop], x[:, :stop])
            _add_product(self._cross, y, x)

    def totals(self) -> tuple[Tensor, Tensor]:
        """Both sums, over every process's tokens. Ask once."""
        self.team.add(self._lower)
        for start in range(PANEL, len(self._lower), PANEL):
            self._lower[:start, start : start + PANEL] = self._lower[start : start + PANEL, :start].T
        return self._lower, self.team.add(self._cross)
