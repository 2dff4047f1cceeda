"""A whole step of a Llama-shaped model on one GPU or several. Short steps replay CUDA graphs."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from quantkit.backends.base import PAGE_TOKENS, runs
from quantkit.backends.gpu_blocks import GpuBlocks
from quantkit.backends.gpu_linears import GpuLinears
from quantkit.backends.rotations import Rotations
from quantkit.backends.vectors import Vectors
from quantkit.formats.checkpoint import Checkpoint
from quantkit.kernels.gpu import attention

FIRST_TOKENS, GROWTH = 4096, 1.5  # of the KV cache. It stays where it is until it is full, since graphs point into it.


class Stage:
    """One GPU's blocks. The last has the head."""

    def __init__(self, blocks: GpuBlocks, is_last: bool) -> None:
        self.blocks, model = blocks, blocks.shape.model
        self.head = (blocks.norm(model.final_norm), blocks.linear(model.head)) if is_last else None
        self.residual = torch.empty(attention.FEW_ROWS, blocks.shape.hidden, device=blocks.device)
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self.replays = blocks.capturable and blocks.device.type == "cuda"

    def run(self, residual: Tensor, table: Tensor, wanted: Tensor) -> Tensor:
        """The next stage's residual, or the logits of the `wanted` rows."""
        blocks, rows = self.blocks, len(residual)
        with torch.cuda.device_of(self.residual):
            if len(table) > len(blocks.table):
                blocks.table, self.graphs = blocks.table.new_empty(2 * len(table)), {}
            blocks.table[: len(table)].copy_(table)
            blocks.refresh(rows)
            if rows > attention.FEW_ROWS:
                residual = blocks(residual.to(blocks.device))
                return self._logits(residual[wanted]) if self.head else residual
            self.residual[:rows].copy_(residual)
            if rows in self.graphs:
                graph, result = self.graphs[rows]
                graph.replay()
            else:
                result = self._short(rows)  # it also compiles the kernels, which a capture must not
                if self.replays:
                    self._capture(rows)
            return result[wanted] if self.head and len(wanted) < rows else result

    def _short(self, rows: int) -> Tensor:
        residual = self.blocks(self.residual[:rows].clone())
        return self._logits(residual) if self.head else residual

    def _capture(self, rows: int) -> None:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            result = self._short(rows)
        self.graphs[rows] = graph, result

    def _logits(self, residual: Tensor) -> Tensor:
        assert self.head
        if not len(residual):
            return residual.new_empty(0, self.blocks.shape.vocabulary)
        norm, linear = self.head
        return self.blocks.shape.model.shaped_logits(linear(norm(residual, self.blocks.dtype)).float(), torch.tanh)


class GpuBackend:
    compiled, rewinds = True, True

    def __init__(
        self,
        name: str,
        checkpoint: Checkpoint,
        placed: Sequence[tuple[GpuLinears, range]],
        kv_bits: int,
        weight_bytes: int,
    ) -> None:
        self.name, self.weight_bytes, self.vectors = name, weight_bytes, Vectors(checkpoint)
        shape, self.rotations = self.vectors.shape, Rotations(self.vectors.shape)
        self.stages = [
            Stage(GpuBlocks(self.vectors, self.rotations, linears, blocks, kv_bits), blocks.stop == checkpoint.blocks)
            for linears, blocks in placed
        ]
        vector_bytes = shape.head_dim + 4 if kv_bits == 8 else shape.head_dim * placed[0][0].dtype.itemsize
        self.page_bytes = checkpoint.blocks * shape.kv_heads * 2 * PAGE_TOKENS * vector_bytes
        self.pages, self.most_pages = 0, 2**31
        graphs = all(stage.replays for stage in self.stages)
        self.kernel = f"fused step{' in CUDA graphs' * graphs}{f' on {len(placed)} GPUs' * (len(placed) > 1)}"

    @torch.no_grad()
    def step(
        self,
        tokens: np.ndarray,
        positions: np.ndarray,
        sequences: np.ndarray,
        page_tables: Sequence[Sequence[int]],
        logit_rows: np.ndarray,
    ) -> np.ndarray:
        rows, shape, pages = len(tokens), self.vectors.shape, np.fromiter(chain(*page_tables), np.int32)
        self._reserve(int(pages.max()) + 1)
        group, lengths = shape.heads // shape.kv_heads, np.array(list(map(len, page_tables)))
        if (positions >= PAGE_TOKENS * lengths[sequences]).any():
            raise ValueError("a page table is too short for its sequence")
        starts = attention.COLUMNS.value * rows + lengths.cumsum() - lengths
        columns = positions, runs(sequences, attention.lines_for(rows, group) // group), starts[sequences]
        table = torch.from_numpy(np.concatenate([np.stack(columns, 1).ravel(), pages], dtype=np.int32))
        self.rotations.update(positions)
        values = torch.from_numpy(self.vectors.embedded(tokens, positions))
        for stage in self.stages:
            values = stage.run(values, table, torch.from_numpy(logit_rows))
        return values.cpu().numpy()

    def _parts(self, page: int) -> list[Tensor]:
        attentions = [own for stage in self.stages for own in stage.blocks.attentions]
        tensors = [tensor for own in attentions for tensor in (own.cache, own.cache_scales) if tensor is not None]
        return [tensor[page].flatten().view(torch.uint8) for tensor in tensors]

    def read_page(self, page: int) -> np.ndarray:
        return torch.cat([part.cpu() for part in self._parts(page)]).numpy()

    def write_page(self, page: int, data: np.ndarray) -> None:
        self._reserve(page + 1)
        parts = self._parts(page)
        for part, own in zip(parts, torch.tensor(data, device="cpu").split(list(map(len, parts))), strict=True):
            part.copy_(own)

    def drop_pages(self, pages: Sequence[int]) -> None:
        """The cache is one allocation, which graphs point into."""

    def _reserve(self, pages: int) -> None:
        if pages > self.pages:
            self.pages = max(pages, min(max(int(GROWTH * pages), FIRST_TOKENS // PAGE_TOKENS), self.most_pages))
            for stage in self.stages:
                stage.graphs.clear()
                for own in stage.blocks.attentions:
                    own.grow(self.pages)
