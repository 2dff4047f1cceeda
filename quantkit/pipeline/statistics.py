"""What GPTQ needs to know about a linear's inputs, summed over tokens."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from quantkit.team import ALONE, Team

PANEL = 256


def compute_dtype() -> torch.dtype:
    """bfloat16 is several times faster than float32 on CPUs that have instructions for it, and slower elsewhere."""
    quick = torch.get_default_device().type == "cuda" or torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if quick else torch.float32


@contextmanager
def _products_in(dtype: torch.dtype, on_gpu: bool) -> Iterator[None]:
    """Multiply narrow numbers if `dtype` is one, but sum and return float32: less is too coarse for a Hessian."""
    matmul, narrow = (torch.backends.cuda.matmul, "tf32") if on_gpu else (torch.backends.mkldnn.matmul, "bf16")  # type: ignore[attr-defined]
    before, matmul.fp32_precision = matmul.fp32_precision, narrow if dtype == torch.bfloat16 else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


class Moments:
    """For inputs x and some companion y of each token: Σ x xᵀ and Σ y xᵀ."""

    def __init__(self, inputs: int, companions: int, dtype: torch.dtype, team: Team = ALONE) -> None:
        self._lower, self._cross = torch.zeros(inputs, inputs), torch.zeros(companions, inputs)
        self.dtype, self.team = dtype, team

    def add(self, x: Tensor, y: Tensor) -> None:
        x = x.float()
        with _products_in(self.dtype, x.is_cuda):
            for start in range(0, x.shape[1], PANEL):  # it is symmetric, so half of the work will do
                stop = start + PANEL
                self._lower[start:stop, :stop].addmm_(x[:, start:stop].T, x[:, :stop])
            self._cross.addmm_(y.float().T, x)

    def totals(self) -> tuple[Tensor, Tensor]:
        """Both sums, over every process's tokens. Ask once."""
        self.team.add(self._lower)
        for start in range(PANEL, len(self._lower), PANEL):
            self._lower[:start, start : start + PANEL] = self._lower[start : start + PANEL, :start].T
        return self._lower, self.team.add(self._cross)
