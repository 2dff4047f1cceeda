"""Put a checkpoint's linears on a GPU, each with the kernel that suits it."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from triton.testing import do_bench

from quantkit.architectures.modules import Function, as_tensor, computing_on
from quantkit.formats.checkpoint import require_finite
from quantkit.kernels.gpu import torch_int4
from quantkit.kernels.gpu.exllamav2 import ExllamaV2
from quantkit.kernels.gpu.matmul import Packed
from quantkit.weights import QuantizedWeight, Scheme, Weight, stacked

Multiply = Callable[[Tensor], Tensor]
AGREEMENT = 0.02


def joined(weights: Sequence[Weight]) -> Weight | None:
    """One matrix with the rows of all, if they are of a kind."""
    if all(isinstance(own, np.ndarray) for own in weights):
        return weights[0] if len(weights) == 1 else np.concatenate(weights)  # type: ignore[arg-type]
    packed = [own for own in weights if isinstance(own, QuantizedWeight)]
    alike = all(own.scheme == packed[0].scheme and np.array_equal(own.order, packed[0].order) for own in packed)  # type: ignore[arg-type]
    return stacked(packed) if alike and len(packed) == len(weights) else None


class GpuLinears:
    def __init__(self, device: torch.device, dtype: torch.dtype, exllamav2_weights: int = 0, race: bool = True) -> None:
        """With `exllamav2_weights`, the size of the largest quantized matrix, those take that kernel."""
        self.device, self.dtype, self.kernels = device, dtype, set[str]()
        self.scratch = torch.empty(exllamav2_weights, dtype=torch.float16, device=device)
        self._races = race and device.type == "cuda"
        self._torch_wins: dict[tuple[Scheme, int, int], bool] = {}

    def side_by_side(self, weights: Sequence[Weight], biases: Sequence[np.ndarray | None]) -> Multiply:
        """Linears that share an input."""
        if (len(weights) > 1 and len(self.scratch)) or (whole := joined(weights)) is None:
            parts = list(map(self.linear, weights, biases))
            return lambda x: torch.cat([part(x) for part in parts], 1)
        filled = [np.zeros(w.shape[0], np.float32) if b is None else b for w, b in zip(weights, biases, strict=True)]
        return self.linear(whole, None if all(own is None for own in biases) else np.concatenate(filled))

    def linear(self, weight: Weight, bias: np.ndarray | None = None) -> Multiply:
        with computing_on(self.device):
            shift = None if bias is None else as_tensor(bias, self.dtype)
            if isinstance(weight, np.ndarray):
                require_finite("An unquantized weight", weight)
            if isinstance(weight, np.ndarray) or not weight.has_kernel:
                return partial(F.linear, weight=as_tensor(weight, self.dtype), bias=shift)
            kernel, order = self._kernel(weight), None if weight.order is None else torch.tensor(weight.order)

        def multiply(x: Tensor) -> Tensor:
            result = kernel(x if order is None else x.index_select(1, order))
            return result if shift is None else result.add_(shift)

        return multiply

    def module(self, weight: Weight, bias: np.ndarray | None) -> Function:
        """For transformers' float32 modules."""
        linear = self.linear(weight, bias)
        return Function(lambda x: linear(x.flatten(0, -2).to(self.dtype)).float().unflatten(0, x.shape[:-1]))

    def experts(self, weights: Sequence[Weight]) -> Packed | None:
        """All of them as one, if a kernel can then choose among them."""
        whole = None if len(self.scratch) or isinstance(weights[0], np.ndarray) else joined(weights)
        if not isinstance(whole, QuantizedWeight) or whole.order is not None or not whole.has_kernel:
            return None
        self.kernels.add(f"Triton int{whole.scheme.bits}")
        return Packed.of(whole, self.device)

    def _kernel(self, weight: QuantizedWeight) -> Multiply:
        if len(self.scratch):
            self.kernels.add("exllamav2 int4")
            return ExllamaV2(weight, self.scratch)
        packed, key = Packed.of(weight, self.device), (weight.scheme, *weight.shape)
        if self._races and torch_int4.takes(weight, self.dtype) and self._torch_wins.get(key, True):
            theirs = torch_int4.TorchInt4(weight, packed)
            if key not in self._torch_wins:
                self._torch_wins[key] = self._beats(theirs, packed)
            if self._torch_wins[key]:
                self.kernels.add("torch int4")
                return theirs
        self.kernels.add(f"Triton int{weight.scheme.bits}")
        return packed

    def _beats(self, theirs: Multiply, ours: Packed) -> bool:
        """torch does not document its layout, which we expand for long prompts, so the results are compared too."""
        noise = torch.Generator(self.device).manual_seed(0)
        x = torch.randn(2 * torch_int4.MOST_ROWS + 1, ours.columns, dtype=self.dtype, generator=noise)
        for rows in (x[:1], x):
            if not (theirs(rows) - (expected := ours(rows))).norm() <= AGREEMENT * expected.norm():
                return False
        seconds = [do_bench(partial(own, x[:1]), warmup=2, rep=10, return_mode="median") for own in (theirs, ours)]
        return bool(seconds[0] < seconds[1])
