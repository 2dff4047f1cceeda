"""A backend made of transformers' own modules, around any kind of linear."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantkit.architectures.modules import Function, PlainLinear, causal_attention, torch_threads
from quantkit.backends.base import PAGE_TOKENS, spans
from quantkit.backends.network import MakeLinear, Network
from quantkit.backends.parallel import share_of, shared
from quantkit.errors import QuantkitError
from quantkit.formats.checkpoint import Checkpoint
from quantkit.machine import available_memory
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
        config = network.model.config
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        self._page_shape = config.num_hidden_layers, 2, kv_heads, PAGE_TOKENS, head_dim
        self.page_bytes = 4 * int(np.prod(self._page_shape))
        self._pages: dict[int, Tensor] = {}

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
        for block in self.network.model.get_submodule(self.network.family.blocks).children():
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
        bounds = spans(sequences)

        def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
            fresh, results = self._rounded(torch.stack([k, v])), []
            for start, stop in bounds:
                table = page_tables[sequences[start]]
                keys, values = self._extend(table, module.layer_idx, int(positions[start]), fresh[:, :, start:stop])
                results.append(causal_attention(q[:, start:stop], keys, values, scale, window))
            return torch.cat(results, 1)

        with torch_threads(self.threads):
            own = torch.compiler.disable(attend) if self.compiled else attend
            hidden = self.network.hidden(torch.tensor(tokens), torch.tensor(positions), own)
            return self.network.logits(hidden[logit_rows]).numpy()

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
