"""The tokens that one part of a branch sees, in both streams: a whole chunk, or those routed to an expert."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from quantkit.pipeline.budgets import CHUNK_TOKENS
from quantkit.pipeline.shelf import Shelf
from quantkit.pipeline.streams import Chunk

if TYPE_CHECKING:
    from quantkit.pipeline.branch import OpenBranch

BORROWED_TOKENS, BORROWED_SHARE = 256, 0.3


class Batch(Protocol):
    chunk: Chunk | None
    key: str
    teaches: bool

    def input(self, stream: str) -> Tensor: ...

    def finish(self, stream: str, result: Tensor) -> None:
        """Take the part's result."""

    def aim(self) -> tuple[Tensor, Tensor]:
        """Once the exact stream has finished: what the noisy result should be, and each token's weight, [tokens, 1]."""


def shares_of(residual: Tensor) -> Tensor:
    """Attention sinks have huge norms, and would own the statistics of what writes to the residual."""
    return 1 / residual.norm(dim=-1, keepdim=True).clamp_min(1e-6)


class WholeChunk:
    def __init__(self, branch: "OpenBranch", chunk: Chunk) -> None:
        self.branch, self._chunk, self.key, self.teaches = branch, chunk, str(chunk.number), chunk.teaches
        self.chunk: Chunk | None = chunk

    def input(self, stream: str) -> Tensor:
        # The experts have moved the residual by the time that a shared one runs.
        return self._chunk[f"{stream}-input"] if self.branch.experts else self.branch.norm(self._chunk[stream])

    def finish(self, stream: str, result: Tensor) -> None:
        if self.branch.post_norm and stream == "exact" and self.teaches:
            self._chunk["aim"] = result.float()
        self._chunk[stream] = self._chunk[stream] + self.branch.to_residual(result)

    def aim(self) -> tuple[Tensor, Tensor]:
        """The exact stream is past the part and the noisy one before it, so the gap is what the part should add."""
        exact = self._chunk["exact"][0]
        if self.branch.post_norm:  # through a norm the residual is out of reach
            result = self._chunk.pop("aim")[0]
            return result, shares_of(result) * shares_of(exact)
        return (exact - self._chunk["noisy"][0]) / self.branch.scale, shares_of(exact)


@dataclass
class Piece:
    """One chunk's tokens for one expert. Their inputs, and later their results, lie on the shelf."""

    key: str
    teaches: bool
    rows: dict[str, Tensor]  # by stream
    factors: dict[str, Tensor]  # of the results
    shares: Tensor


class ExpertTokens:
    chunk: Chunk | None = None

    def __init__(self, shelf: Shelf, pieces: list[Piece]) -> None:
        self.shelf, self.pieces, self.key, self.teaches = shelf, pieces, pieces[0].key, pieces[0].teaches

    def _joined(self, stream: str) -> Tensor:
        return torch.cat([self.shelf[f"{stream}-{piece.key}"] for piece in self.pieces])

    def input(self, stream: str) -> Tensor:
        return self._joined(stream)[None]

    def finish(self, stream: str, result: Tensor) -> None:
        parts = result[0].split([len(piece.rows[stream]) for piece in self.pieces])
        for piece, part in zip(self.pieces, parts, strict=True):
            self.shelf[f"{stream}-{piece.key}"] = part.to(torch.float32, copy=True)

    def aim(self) -> tuple[Tensor, Tensor]:
        return self._joined("exact"), torch.cat([piece.shares for piece in self.pieces])


class Dispatch:
    """Sorts the chunks' tokens by expert, and afterwards adds the experts' results to the streams."""

    def __init__(self, branch: "OpenBranch") -> None:
        assert branch.experts is not None
        self.branch, self.shelf, self.streams = branch, branch.run.shelf, branch.run.streams
        self.pieces: list[dict[Chunk, Piece]] = [{} for _ in branch.experts.experts]
        for chunk in branch.run.chunks:
            inputs = {stream: branch.norm(chunk[stream]) for stream in self.streams}
            shares = shares_of(chunk["exact"][0])
            for stream, x in inputs.items():
                chunk[f"{stream}-input"] = x
                # To learn, both streams follow the original's routing. Held-out text goes as it would in use.
                for expert, rows, before, after in branch.experts.route(
                    inputs["exact" if chunk.teaches else stream][0]
                ):
                    piece = self._piece(expert, chunk, shares[rows] * after)
                    piece.rows[stream], piece.factors[stream] = rows, after
                    self.shelf[f"{stream}-{piece.key}"] = x[0, rows] * before

    def _piece(self, expert: int, chunk: Chunk, shares: Tensor) -> Piece:
        if chunk not in self.pieces[expert]:
            rows = dict.fromkeys(self.streams, torch.empty(0, dtype=torch.long))
            factors = dict.fromkeys(self.streams, torch.empty(0, 1))
            piece = self.pieces[expert][chunk] = Piece(
                f"{chunk.number}-to-{expert}", chunk.teaches, rows, factors, shares
            )
            for stream in self.streams:
                self.shelf[f"{stream}-{piece.key}"] = torch.empty(0, self.branch.run.hidden)
        return self.pieces[expert][chunk]

    def tokens(self, expert: int) -> int:
        """That teach it, on every process."""
        own = sum(len(piece.shares) for piece in self.pieces[expert].values() if piece.teaches)
        return sum(self.branch.run.team.gather(own))

    def batches(self, expert: int) -> list[Batch]:
        groups: list[list[Piece]] = []
        for piece in self.pieces[expert].values():
            last = groups[-1] if groups else []
            if not last or last[0].teaches != piece.teaches or sum(len(own.shares) for own in last) >= CHUNK_TOKENS:
                groups.append([])
            groups[-1].append(piece)
        return [ExpertTokens(self.shelf, group) for group in groups]

    def borrowed(self) -> Iterator[Batch]:
        """Other experts' tokens, at a lower weight, for one that has too few of its own."""
        for chunk in self.branch.run.teaching[:1]:
            rows = torch.randperm(len(chunk.tokens), generator=chunk.noise())[:BORROWED_TOKENS]
            assert self.branch.experts is not None
            routed = self.branch.experts.routed
            before, after = (0.5, 1.0) if routed.scores == "sigmoid" else (1.0, 1 / routed.top_k)
            for stream in self.streams:
                self.shelf[f"{stream}-borrowed"] = chunk[f"{stream}-input"][0, rows] * before
            shares = BORROWED_SHARE * after * shares_of(chunk["exact"][0, rows])
            yield ExpertTokens(self.shelf, [Piece("borrowed", True, dict.fromkeys(self.streams, rows), {}, shares)])

    def combine(self) -> None:
        for chunk in self.branch.run.chunks:
            for stream in self.streams:
                residual = chunk[stream].clone()
                for piece in (own[chunk] for own in self.pieces if chunk in own):
                    result = self.shelf.pop(f"{stream}-{piece.key}") * piece.factors[stream]
                    residual[0].index_add_(0, piece.rows[stream], result, alpha=self.branch.scale)
                chunk[stream] = residual
