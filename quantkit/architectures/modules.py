"""The torch modules that stand in for a transformers model's linears and embeddings."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantkit.weights import BFLOAT16, FLOAT8_MAX, QuantizedWeight, Scheme, Weight

SLICE_WEIGHTS = 2**22
SHAPE_STEP = 64


@contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    """New tensors are made there, and Triton launches there."""
    if device.type == "cpu":  # a default device costs every operation a call into Python
        yield
        return
    with device, torch.cuda.device(device):
        yield


def as_tensor(weight: Weight, dtype: torch.dtype = torch.float32) -> Tensor:
    """A copy on the default device, so that it keeps no file mapped."""
    array = weight.dequantize() if isinstance(weight, QuantizedWeight) else weight
    brain = array.dtype == BFLOAT16
    tensor = torch.from_dlpack(np.require(array.view(np.int16) if brain else array, requirements="A"))
    tensor = torch.as_tensor(tensor.view(torch.bfloat16) if brain else tensor)  # it travels before it is widened
    return tensor.to(dtype, copy=isinstance(weight, np.ndarray) and tensor.is_cpu)


def bfloat16_without_amx() -> bool:
    """As on AMD's Zen 4 and later."""
    return torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()


def through_onednn(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.bfloat16


def padded(x: Tensor) -> Tensor:
    """With rows of zeros up to a round number, if oneDNN will multiply it.

    oneDNN compiles each shape that it meets and remembers only so many, so uneven rows would have it compiling always.
    """
    extra = -x.shape[-2] % SHAPE_STEP
    return F.pad(x, (0, 0, 0, extra)) if extra and through_onednn(x) else x


def round_activations(x: Tensor, scheme: Scheme) -> Tensor:
    """What an engine's dynamic 8-bit quantization leaves of x: per token, or per group for block-wise FP8."""
    width = scheme.group_size if scheme.group_rows > 1 else x.shape[-1]
    groups = F.pad(x.float(), (0, -x.shape[-1] % width)).unflatten(-1, (-1, width))
    scales = groups.abs().amax(-1, keepdim=True).clamp_min(1e-20) / (FLOAT8_MAX if scheme.number == "float" else 127)
    codes = (groups / scales).to(torch.float8_e4m3fn).float() if scheme.number == "float" else (groups / scales).round()
    return (codes * scales).flatten(-2)[..., : x.shape[-1]].to(x.dtype)


class PlainLinear(nn.Module):
    """The reference for every kernel: expand the weights, then multiply."""

    def __init__(self, weight: Weight, bias: np.ndarray | None, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.scheme = weight.scheme if isinstance(weight, QuantizedWeight) else None
        self.matrix, self.bias = as_tensor(weight, dtype), None if bias is None else as_tensor(bias, dtype)

    def forward(self, x: Tensor) -> Tensor:
        if self.scheme and self.scheme.activations == "dynamic":
            x = round_activations(x, self.scheme)
        return F.linear(padded(x.to(self.matrix.dtype)), self.matrix, self.bias)[..., : x.shape[-2], :]


class SlicedLinear(nn.Module):
    """Expands a few rows at a time: a large model's head takes over 4 GB in float32."""

    def __init__(self, weight: Weight, bias: np.ndarray | None, dtype: torch.dtype) -> None:
        super().__init__()
        count = -(-math.prod(weight.shape) // SLICE_WEIGHTS)
        self.heights = [len(part) for part in np.array_split(np.arange(weight.shape[0]), count)]
        self.parts: Sequence[Weight] = (
            weight.split(self.heights) if isinstance(weight, QuantizedWeight) else np.array_split(weight, count)
        )
        self.bias, self.dtype = None if bias is None else as_tensor(bias), dtype
        self._sent: list[Tensor] = []

    def _matrices(self) -> Iterable[Tensor]:
        matrices = (as_tensor(part, self.dtype) for part in self.parts)
        if torch.get_default_device().type == "cuda" and not self._sent:  # sending takes longer than multiplying
            self._sent = list(matrices)
        return self._sent or matrices

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.dtype)
        result = torch.cat([F.linear(x, part) for part in self._matrices()], -1)
        return result if self.bias is None else result + self.bias

    def transposed(self, y: Tensor) -> Tensor:
        pairs = zip(y.to(self.dtype).split(self.heights, -1), self._matrices(), strict=True)
        return torch.stack([(own @ part).float() for own, part in pairs]).sum(0)


class Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)


def on_tensors(linear: Callable[[np.ndarray], np.ndarray]) -> Function:
    """A module for a function of float32 rows."""
    return Function(lambda x: torch.from_numpy(linear(x.flatten(0, -2).float().numpy())).unflatten(0, x.shape[:-1]))


def mapped_embedding(table: np.ndarray, scale: float) -> nn.Module:
    """Reads only the rows that it is asked for."""
    return Function(lambda ids: as_tensor(table[ids.cpu().numpy()]) * scale)
