"""Quantize a model one block at a time, aiming each linear at what the original model computes there."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from quantkit.architectures.blocks import block_of
from quantkit.backends.network import Network
from quantkit.machine import available_memory, physical_cores, return_freed_memory
from quantkit.pipeline.branch import OpenBranch
from quantkit.pipeline.budgets import LOGIT_ROWS
from quantkit.pipeline.results import Results
from quantkit.pipeline.rounding import quantize_branch
from quantkit.pipeline.run import Plan, Rows, Run
from quantkit.pipeline.statistics import quick_float32_products
from quantkit.pipeline.streams import final_hidden
from quantkit.team import Team


class Driver:
    def __init__(self, network: Network, plan: Plan, rows: Rows, held_out: Rows, scratch: Path, team: Team) -> None:
        cores = max(1, physical_cores() // team.neighbours)
        # torch knows nothing of a container's quota, and torchrun gives each process one thread.
        torch.set_num_threads(cores if team.size > 1 else min(cores, torch.get_num_threads()))
        self.network, self.run = network, Run(network, plan, rows, held_out, scratch, team)

    @torch.no_grad()
    def quantize_block(self, block: int, results: Results) -> None:
        """Solve those of a block's linears that `results` lacks, and move the streams past it."""
        with ThreadPoolExecutor(1) as reader, quick_float32_products():
            if self.run.device.type == "cuda":  # a CPU takes so much longer that the disk hardly counts
                reader.submit(self._read_ahead, block + 1)
            for branch in self.network.anatomy.blocks[block]:
                with OpenBranch(self.run, branch) as own:
                    quantize_branch(own, results)
                for chunk in self.run.held_out:
                    chunk.note_error()
        results.close(block)
        return_freed_memory()

    def _read_ahead(self, block: int) -> None:
        """Bring a block's weights into the system's file cache, as far as that has room."""
        room = available_memory() // 2
        for name, tensor in self.network.checkpoint.tensors.items():
            if block_of(name) == block and (room := room - tensor.nbytes) > 0:
                tensor.preload()

    def error_growth(self) -> np.ndarray:
        """After the last block: what each branch added to the held-out tokens' errors, summed over them."""
        errors = [[0.0] * len(self.network.anatomy.branches), *(chunk.errors for chunk in self.run.held_out)]
        return np.diff(np.sum(errors, 0), prepend=0)

    def held_out_logits(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """After the last block: some held-out tokens at a time, with the original's and the result's logits."""
        for chunk in self.run.held_out:
            hidden = [final_hidden(self.network, chunk, chunk[stream]) for stream in ("exact", "noisy")]
            for tokens, exact, noisy in zip(*(own.split(LOGIT_ROWS) for own in (chunk.tokens, *hidden)), strict=True):
                yield tokens, self.network.logits(exact), self.network.logits(noisy)
