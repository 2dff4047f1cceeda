"""The residual streams of the original and the quantized model, carried through the blocks side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quantkit.architectures.modules import causal_attention
from quantkit.backends.network import Network

CHUNK_TOKENS = 1024


@dataclass(eq=False)
class Chunk:
    """A few whole rows, end to end."""

    tokens: Tensor
    lengths: list[int]
    exact: Tensor  # [1, tokens, hidden]
    noisy: Tensor
    keywords: dict[str, Any]  # what transformers passes to attention

    def attend(self, block: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        rows = zip(*(tensor.split(self.lengths, 1) for tensor in (q, k, v)), strict=True)
        return torch.cat([causal_attention(q, k, v, scale, window) for q, k, v in rows], 1)


def _positions(lengths: Sequence[int]) -> Tensor:
    return torch.cat([torch.arange(length) for length in lengths])


def embed(network: Network, rows: Sequence[Sequence[int]]) -> list[Chunk]:
    batches: list[list[Sequence[int]]] = []
    for row in rows:
        if not batches or sum(map(len, batches[-1])) + len(row) > CHUNK_TOKENS:
            batches.append([])
        batches[-1].append(row)
    return [make_chunk(network, batch) for batch in batches]


def make_chunk(network: Network, rows: Sequence[Sequence[int]]) -> Chunk:
    tokens, lengths = torch.tensor([token for row in rows for token in row]), [len(row) for row in rows]
    chunks = []

    def record(residual: Tensor, *_: Any, **keywords: Any) -> Tensor:
        chunks.append(Chunk(tokens, lengths, residual, residual, keywords))
        return residual

    network.around_blocks(tokens, _positions(lengths), record)
    return chunks[0]


def final_logits(network: Network, chunk: Chunk, residual: Tensor) -> Tensor:
    return network.logits(network.around_blocks(chunk.tokens, _positions(chunk.lengths), lambda *_, **__: residual))
