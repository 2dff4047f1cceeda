"""A backend made of transformers' own modules, around any kind of linear."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from quantkit.architectures.attention import AttentionShape
from quantkit.architectures.causal import Reach, causal_attention
from quantkit.architectures.modules import Function, PlainLinear, computing_on
from quantkit.backends.base import PAGE_TOKENS, pages_in_memory, spans
from quantkit.backends.network import MakeLinear, Network
from quantkit.backends.parallel import share_of, shared
from quantkit.errors import QuantkitError
from quantkit.formats.checkpoint import Checkpoint
from quantkit.machine import available_memory, torch_threads
from quantkit.team import Team
from quantkit.weights import Weight


class ModularBackend:
    def __init__(
        self,
        name: str,
        kernel: str,
        network: Network,
        make_linear: MakeLinear,
        weight_bytes: int,
        kv_bits: int,
        threads: int | None,
    ) -> None:
        self.name, self.kernel, self.network, self.kv_bits, self.threads = name, kernel, network, kv_bits, threads
        self.weight_bytes, self.compiled = weight_bytes, False
        network.fill(network.names, make_linear)
        model, shape = network.anatomy, AttentionShape.read(network.anatomy)
        attending = [block for block, branches in enumerate(model.blocks) if branches[0].kind == "attention"]
        self._places, self.rewinds = {block: place for place, block in enumerate(attending)}, not model.is_recurrent
        self._page_shape = shape.blocks, 2, shape.kv_heads, PAGE_TOKENS, shape.head_dim
        self.page_bytes = max(1, 4 * int(np.prod(self._page_shape)))
        self.most_pages = pages_in_memory(self.page_bytes)
        self._pages: dict[int, Tensor] = {}
        self._states: dict[int, tuple[int, DynamicCache]] = {}  # by a sequence's first page: its length and state
        self._rows: list[tuple[slice, int, Sequence[int]]] = []  # of each sequence in a step, with its start and pages
        self.positions = torch.empty(0)

    def compile(self, mode: str) -> None:
        """Have torch.compile fuse what lies between the linears and attention."""
        from torch._inductor.cpp_builder import get_cpp_compiler
        from torch._inductor.exc import InvalidCxxCompiler

        try:
            get_cpp_compiler()
        except InvalidCxxCompiler as error:
            raise QuantkitError(f"--compile-mode {mode} needs a C++ compiler. Install one, or use fused.") from error
        for module in self.network.model.modules():
            if isinstance(module, Function):
                module.function = torch.compiler.disable(module.function)
        for block in self.network.model.get_submodule(self.network.anatomy.block_list).children():
            block.compile(mode=mode, dynamic=True)
        self.kernel, self.compiled = f"{self.kernel}, torch.compile {mode}", True

    @torch.inference_mode()
    def step(
        self,
        tokens: np.ndarray,
        positions: np.ndarray,
        sequences: np.ndarray,
        page_tables: Sequence[Sequence[int]],
        logit_rows: np.ndarray,
    ) -> np.ndarray:
        self._rows = [(slice(a, b), int(positions[a]), page_tables[sequences[a]]) for a, b in spans(sequences)]
        for rows, start, table in () if self.rewinds else self._rows:
            self._advance_state(table, start, rows.stop - rows.start)
        with torch_threads(self.threads), computing_on(self.positions.device):
            self.positions = torch.tensor(positions)
            hidden = self.network.hidden(torch.tensor(tokens), self)[logit_rows]
            return self.network.logits(hidden).cpu().numpy()

    def read_page(self, page: int) -> np.ndarray:
        return self._pages[page].cpu().numpy().ravel().view(np.uint8)

    @torch.inference_mode()
    def write_page(self, page: int, data: np.ndarray) -> None:
        self._pages[page] = torch.tensor(data.view(np.float32), device=self.positions.device).view(self._page_shape)

    def drop_pages(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._pages.pop(page, None)
            self._states.pop(page, None)

    def attend(self, block: int, q: Tensor, k: Tensor, v: Tensor, reach: Reach) -> Tensor:
        fresh, results = self._rounded(torch.stack([k, v])), []
        for rows, start, table in self._rows:
            keys, values = self._extend(table, self._places[block], start, fresh[:, :, rows])
            results.append(causal_attention(q[:, rows], keys, values, reach))
        return torch.cat(results, 1)

    def recur(self, mixer: Callable[..., Tensor], x: Tensor) -> Tensor:
        return torch.cat(
            [mixer(x[:, rows], self._states[table[0]][1], start > 0) for rows, start, table in self._rows], 1
        )

    def _advance_state(self, table: Sequence[int], start: int, tokens: int) -> None:
        length, state = self._states[table[0]] if start else (0, DynamicCache(config=self.network.text.config))
        if length != start:
            raise ValueError("a recurrent state cannot go back")
        for page in table[start // PAGE_TOKENS :]:  # a sequence that began on a page that is reused has ended
            self._states.pop(page, None)
        self._states[table[0]] = start + tokens, state

    def _rounded(self, fresh: Tensor) -> Tensor:
        """What an int8 cache would keep. The pages stay float32."""
        if self.kv_bits != 8:
            return fresh
        scales = fresh.abs().amax(-1, keepdim=True).clamp_min(1e-9) / 127
        return (fresh / scales).round() * scales

    def _extend(self, table: Sequence[int], block: int, first: int, fresh: Tensor) -> Tensor:
        """Store keys and values [2, heads, tokens, head_dim] from position `first` on, and return all so far."""
        length, parts = first + fresh.shape[2], []
        for start, number in zip(range(0, length, PAGE_TOKENS), table, strict=False):
            if number not in self._pages:
                self._pages[number] = torch.empty(self._page_shape)
            page = self._pages[number][block, :, :, : length - start]
            if start + PAGE_TOKENS > first:
                page[:, :, max(first - start, 0) :] = fresh[:, :, max(start - first, 0) : start + PAGE_TOKENS - first]
            parts.append(page)
        return torch.cat(parts, 2)


def open_reference(checkpoint: Checkpoint, threads: int | None, kv_bits: int, team: Team) -> ModularBackend:
    """Plain torch in float32. Weights are expanded once if that takes under half of the memory, else for each step."""
    network = Network(checkpoint)
    size = 4 * sum(rows * columns for rows, columns in network.linears.values())
    keep = size * team.neighbours / team.size < available_memory() / 2
    kernel = "torch float32" if keep else "torch float32, expanding the weights for each step"

    def make_linear(name: str, weight: Weight, bias: np.ndarray | None) -> torch.nn.Module:
        if keep:
            return PlainLinear(weight, bias)
        return Function(lambda x: PlainLinear(share_of(checkpoint.weight(name), team), bias)(x))

    return ModularBackend("reference", kernel, network, shared(make_linear, team), size, kv_bits, threads)
