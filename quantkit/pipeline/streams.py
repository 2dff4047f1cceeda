"""The residual streams of the original and the quantized model, carried through the blocks side by side."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from quantkit.architectures.causal import Reach, causal_attention
from quantkit.backends.network import Network
from quantkit.pipeline.budgets import CHUNK_TOKENS
from quantkit.pipeline.shelf import Shelf


class WholeRows:
    """A few rows, end to end, and what transformers passes to each block for them."""

    def __init__(self, network: Network, rows: Sequence[Sequence[int]]) -> None:
        self.tokens, self.lengths = torch.tensor([token for row in rows for token in row]), list(map(len, rows))
        self.positions = torch.cat([torch.arange(length) for length in self.lengths])
        self.keywords: list[dict[str, Any]] = []

        def record(residual: Tensor, *_: Any, **keywords: Any) -> Tensor:
            if not self.keywords:
                self.enter(residual)
            self.keywords.append(keywords)
            return residual

        network.around_blocks(self.tokens, self, record)

    def enter(self, residual: Tensor) -> None:
        """It is told what the first block reads."""

    def attend(self, block: int, q: Tensor, k: Tensor, v: Tensor, reach: Reach) -> Tensor:
        rows = zip(*(tensor.split(self.lengths, 1) for tensor in (q, k, v)), strict=True)
        return torch.cat([causal_attention(q, k, v, reach) for q, k, v in rows], 1)

    def recur(self, mixer: Callable[..., Tensor], x: Tensor) -> Tensor:
        return torch.cat([mixer(row) for row in x.split(self.lengths, 1)], 1)


class Chunk(WholeRows):
    """Its tensors, [1, tokens, width], lie on the shelf by name."""

    def __init__(
        self,
        network: Network,
        rows: Sequence[list[int]],
        number: int,
        teaches: bool,
        shelf: Shelf,
        streams: Sequence[str],
    ) -> None:
        self.number, self.teaches, self.shelf, self.streams = number, teaches, shelf, streams
        self.errors: list[float] = []
        super().__init__(network, rows)

    def enter(self, residual: Tensor) -> None:
        for stream in self.streams:
            self[stream] = residual

    def __getitem__(self, name: str) -> Tensor:
        return self.shelf[f"{name}-{self.number}"]

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        self.shelf[f"{name}-{self.number}"] = tensor

    def pop(self, name: str) -> Tensor:
        return self.shelf.pop(f"{name}-{self.number}")

    def note_error(self) -> None:
        """The squared distance between the streams, as a share of the exact one, summed over the tokens."""
        exact = self["exact"]
        self.errors.append(float(((self["noisy"] - exact).norm(dim=-1) / exact.norm(dim=-1).add(1e-6)).square().sum()))

    def noise(self) -> torch.Generator:
        return torch.Generator(self.tokens.device).manual_seed(self.number)


def batched(rows: Sequence[list[int]]) -> list[list[list[int]]]:
    batches: list[list[list[int]]] = []
    for row in rows:
        if not batches or sum(map(len, batches[-1])) + len(row) > CHUNK_TOKENS:
            batches.append([])
        batches[-1].append(row)
    return batches


def final_hidden(network: Network, chunk: Chunk, residual: Tensor) -> Tensor:
    """What the head reads, [tokens, hidden]."""
    return network.around_blocks(chunk.tokens, chunk, lambda *_, **__: residual)
