"""The torch modules that stand in for a transformers model's linears, embeddings and attention."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantkit.weights import BFLOAT16, FLOAT8_MAX, QuantizedWeight, Scheme, Weight

SLICE_WEIGHTS = 2**22
MASKED_QUERIES = 512  # at a time, so that a mask grows only linearly with the text


class Reach(NamedTuple):
    """How a layer attends."""

    scale: float | None = None
    window: int | None = None  # tokens that a query sees
    chunk: int | None = None  # queries see only their own span of this many tokens
    softcap: float | None = None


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
        return F.linear(x.to(self.matrix.dtype), self.matrix, self.bias)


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


def causal_attention(queries: Tensor, keys: Tensor, values: Tensor, reach: Reach) -> Tensor:
    """Attention within one sequence, whose last tokens are the queries."""
    new, seen = queries.shape[1], keys.shape[1]
    q, k, v = (tensor[None].to(values.dtype) for tensor in (queries, keys, values))
    window, chunk = reach.window or seen, reach.chunk or seen
    if new in (1, seen) and min(window, chunk) >= seen and not reach.softcap:
        return F.scaled_dot_product_attention(q, k, v, is_causal=new > 1, scale=reach.scale, enable_gqa=True)[0]
    results = []
    for own, places in zip(
        q.split(MASKED_QUERIES, 2), torch.arange(seen - new, seen).split(MASKED_QUERIES), strict=True
    ):
        first = torch.maximum(places + 1 - window, places - places % chunk)
        visible = torch.arange(int(first[0]), int(places[-1]) + 1)
        mask = (visible >= first[:, None]) & (visible <= places[:, None])
        near = [tensor[:, :, visible[0] : visible[-1] + 1] for tensor in (k, v)]
        if reach.softcap:
            near = [tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in near]
            scores = (own @ near[0].mT).float() * (reach.scale or q.shape[-1] ** -0.5)
            scores = (reach.softcap * (scores / reach.softcap).tanh()).masked_fill(~mask, -math.inf)
            results.append(scores.softmax(-1).to(v.dtype) @ near[1])
        else:
            results.append(
                F.scaled_dot_product_attention(own, near[0], near[1], mask, scale=reach.scale, enable_gqa=True)
            )
    return torch.cat(results, 2)[0]
