"""Quantize a model one block at a time, aiming each linear at what the original model computes there."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from quantkit.architectures.families import HEAD, block_of
from quantkit.backends.network import Network
from quantkit.kernels.program import Workers
from quantkit.machine import return_freed_memory
from quantkit.pipeline.branch import BranchPass, Plan, Run, Weights
from quantkit.pipeline.statistics import compute_dtype
from quantkit.pipeline.streams import embed, final_logits


class Driver:
    def __init__(self, network: Network, plan: Plan, rows: Sequence[list[int]], held_out: Sequence[list[int]]) -> None:
        self.network = network
        self.run = Run(network, plan, compute_dtype(), Workers(torch.get_num_threads()), [], [])
        network.fill([name for name in network.parameters if block_of(name) is None], self.run.linear)
        self.run.teaching, self.run.held_out = embed(network, rows), embed(network, held_out)

    @torch.no_grad()
    def quantize_block(self, block: int, known: Weights | None = None) -> Weights:
        """Return a block's quantized linears, and move the streams past it. `known` are an earlier run's results."""
        weights = dict(known or {})
        for branch in self.network.family.branches:
            with BranchPass(self.run, block, branch, weights) as own:
                own.quantize()
        return_freed_memory()
        return weights

    def held_out_logits(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """After the last block: each held-out chunk's tokens, and the original's and the result's logits."""
        self.network.fill([HEAD], self.run.linear)
        for chunk in self.run.held_out:
            original, result = (final_logits(self.network, chunk, own) for own in (chunk.exact, chunk.noisy))
            yield chunk.tokens, original, result
