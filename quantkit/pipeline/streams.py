"""The residual streams of the original and the quantized model, carried through the blocks side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quantkit.architectures.modules import causal_attention
from quantkit.backends.network import Network
from quantkit.pipeline.budgets import CHUNK_TOKENS
from quantkit.pipeline.shelf import Shelf


@dataclass(eq=False)
class Chunk:
    """A few whole rows, end to end. Its tensors, [1, tokens, width], lie on the shelf by name."""

    number: int
    tokens: Tensor
    lengths: list[int]
    keywords: dict[str, Any]  # what transformers passes to attention
    shelf: Shelf

    def __getitem__(self, name: str) -> Tensor:
        return self.shelf[f"{name}-{self.number}"]

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        self.shelf[f"{name}-{self.number}"] = tensor

    def pop(self, name: str) -> Tensor:
        return self.shelf.pop(f"{name}-{self.number}")

    @property
    def positions(self) -> Tensor:
        return _positions(self.lengths)

    def noise(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.number)


def _positions(lengths: Sequence[int]) -> Tensor:
    return torch.cat([torch.arange(length) for length in lengths])


def batched(rows: Sequence[list[int]]) -> list[list[list[int]]]:
    batches: list[list[list[int]]] = []
    for row in rows:
        if not batches or sum(map(len, batches[-1])) + len(row) > CHUNK_TOKENS:
            batches.append([])
        batches[-1].append(row)
    return batches


def enter(network: Network, rows: Sequence[Sequence[int]]) -> tuple[Tensor, dict[str, Any]]:
    """What the first block is given: the residual, and keywords."""
    lengths, calls = [len(row) for row in rows], []

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        own = zip(*(tensor.split(lengths, 1) for tensor in (q, k, v)), strict=True)
        return torch.cat([causal_attention(q, k, v, scale, window) for q, k, v in own], 1)

    def record(residual: Tensor, *_: Any, **keywords: Any) -> Tensor:
        calls.append((residual, keywords | {"attend": attend}))
        return residual

    network.around_blocks(torch.tensor([token for row in rows for token in row]), _positions(lengths), record)
    return calls[0]


def make_chunk(network: Network, rows: Sequence[list[int]], number: int, shelf: Shelf, *streams: str) -> Chunk:
    residual, keywords = enter(network, rows)
    tokens = torch.tensor([token for row in rows for token in row])
    chunk = Chunk(number, tokens, [len(row) for row in rows], keywords, shelf)
    for stream in streams:
        chunk[stream] = residual
    return chunk


def final_hidden(network: Network, chunk: Chunk, residual: Tensor) -> Tensor:
    """What the head reads, [tokens, hidden]."""
    return network.around_blocks(chunk.tokens, chunk.positions, lambda *_, **__: residual)
