"""What the branches of one pass through a model share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import nn

from quantkit.architectures.blocks import block_of
from quantkit.architectures.modules import PlainLinear, SlicedLinear, on_tensors
from quantkit.backends.network import Network
from quantkit.kernels.linear import Linear, LinearBuilder
from quantkit.kernels.program import Workers
from quantkit.kernels.strips import to_strips
from quantkit.pipeline.budgets import CHUNK_TOKENS, KERNEL_WEIGHTS
from quantkit.pipeline.shelf import Shelf
from quantkit.pipeline.statistics import Moments, compute_dtype
from quantkit.pipeline.streams import Chunk, batched
from quantkit.team import ALONE, Team
from quantkit.weights import QuantizedWeight, Scheme, Weight

Rows = Sequence[list[int]]


@dataclass(frozen=True)
class Plan:
    schemes: Mapping[str, Scheme] = field(default_factory=dict)  # of the linears to quantize. Fused ones agree.
    positive_scales: bool = False
    iterations: int = 0  # of auto-round's tuning
    correction: float = 0.0  # how much of the error so far each linear tries to undo; 0 is textbook GPTQ
    rescale: bool = False


class Run:
    def __init__(
        self, network: Network, plan: Plan, rows: Rows, held_out: Rows, scratch: Path, team: Team = ALONE
    ) -> None:
        """With no `rows`, weights are rounded to nearest. `held_out` rows pass through, but teach nothing."""
        self.network, self.plan, self.shelf = network, plan, Shelf(scratch)
        # A run without `rows` only measures, and bfloat16 would add as much to the KL as rounding to int8 does.
        self.dtype = compute_dtype() if rows else torch.float32
        self.team, self.device = team, torch.get_default_device()
        self.workers = Workers(torch.get_num_threads())
        self.builder = LinearBuilder(self.workers, CHUNK_TOKENS)
        self.tokens, self.has_streams = sum(map(len, rows)), bool(rows or held_out)
        self.metrics: set[str] = set()  # the linears whose output metric lies on the shelf
        self.hidden = network.linears[network.anatomy.head][1]
        self.streams = ("exact", "noisy")[: 1 + bool(plan.schemes)]
        network.fill([name for name in network.parameters if block_of(name) is None], self.linear)
        network.fill([network.anatomy.head], lambda name, weight, bias: SlicedLinear(weight, bias, self.dtype))
        teaching = batched(rows)
        self.chunks = [
            Chunk(network, batch, number, number < len(teaching), self.shelf, self.streams)
            for number, batch in enumerate(teaching + batched(held_out))
            if number % team.size == team.rank
        ]
        self.teaching = [chunk for chunk in self.chunks if chunk.teaches]
        self.held_out = self.chunks[len(self.teaching) :]

    def linear(self, name: str, weight: Weight, bias: np.ndarray | None) -> nn.Module:
        if not self.has_streams:
            return nn.Identity()
        int4 = isinstance(weight, QuantizedWeight) and weight.scheme.bits == 4
        if int4 and self.tokens and self.device.type == "cuda":
            from quantkit.backends.gpu_linears import GpuLinears

            return GpuLinears(self.device, self.dtype, race=False).module(weight, bias)
        if int4 and self.tokens and math.prod(weight.shape) >= KERNEL_WEIGHTS:
            return on_tensors(Linear(to_strips(weight), bias, self.builder))
        return PlainLinear(weight, bias, self.dtype)

    def sample(self, tokens: int) -> list[Chunk]:
        """About this many of the teaching tokens, from all over, and at most half."""
        return [chunk for chunk in self.teaching if not chunk.number % max(2, -(-self.tokens // tokens))]

    def moments(self, inputs: int, companions: int) -> Moments:
        return Moments(inputs, companions, self.dtype, self.team)
