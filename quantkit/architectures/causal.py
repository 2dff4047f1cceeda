"""Causal attention within one sequence, in torch."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quantkit.architectures.modules import bfloat16_without_amx, padded, through_onednn

MASKED_QUERIES = 512  # at a time, so that a mask grows only linearly with the text
SCORED_QUERIES = 128  # at a time, so that their scores stay in the CPU's cache


class Reach(NamedTuple):
    """How a layer attends."""

    scale: float | None = None
    window: int | None = None  # tokens that a query sees
    chunk: int | None = None  # queries see only their own span of this many tokens
    softcap: float | None = None


def causal_attention(queries: Tensor, keys: Tensor, values: Tensor, reach: Reach) -> Tensor:
    """Tensors are [heads, tokens, head_dim], and the queries are the last of the tokens."""
    new, seen = queries.shape[1], keys.shape[1]
    # Without AMX, torch's attention has no use of a CPU's bfloat16 instructions, and plain products do.
    if new == seen and through_onednn(values) and bfloat16_without_amx():
        if not reach.softcap:  # it shifts each query's scores alike, and smaller ones round less
            keys = keys - keys.mean(1, keepdim=True)
        q, k, v = (padded(tensor.to(values.dtype)) for tensor in (queries, keys, values))
        return _in_steps(q, k, v, reach, _by_products, SCORED_QUERIES)[:, :new]
    q, k = queries.to(values.dtype), keys.to(values.dtype)
    if new in (1, seen) and min(reach.window or seen, reach.chunk or seen) >= seen and not reach.softcap:
        return _by_torch(q, k, values, None, reach)
    return _in_steps(q, k, values, reach, _by_products if reach.softcap else _by_torch, MASKED_QUERIES)


def _in_steps(q: Tensor, k: Tensor, v: Tensor, reach: Reach, attend: Callable[..., Tensor], step: int) -> Tensor:
    new, seen, results = q.shape[1], k.shape[1], []
    for own, places in zip(q.split(step, 1), torch.arange(seen - new, seen).split(step), strict=True):
        first = torch.maximum(places + 1 - (reach.window or seen), places - places % (reach.chunk or seen))
        start, stop = int(first[0]), int(places[-1]) + 1
        visible = torch.arange(start, stop)
        mask = (visible >= first[:, None]) & (visible <= places[:, None])
        results.append(attend(own, k[:, start:stop], v[:, start:stop], mask, reach))
    return torch.cat(results, 1)


def _by_torch(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, reach: Reach) -> Tensor:
    causal = mask is None and q.shape[1] > 1
    return F.scaled_dot_product_attention(
        q[None], k[None], v[None], mask, is_causal=causal, scale=reach.scale, enable_gqa=True
    )[0]


def _by_products(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, reach: Reach) -> Tensor:
    """The heads that share keys and values go through them together."""
    scores = (q * (reach.scale or q.shape[-1] ** -0.5)).reshape(len(k), -1, q.shape[-1]) @ k.mT
    if reach.softcap:
        scores = reach.softcap * (scores.float() / reach.softcap).tanh()
    scores.view(len(q), *mask.shape).add_(torch.where(mask, 0, -math.inf).to(scores.dtype))
    return (scores.softmax(-1).to(v.dtype) @ v).view(*q.shape[:2], -1)
