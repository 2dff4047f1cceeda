"""An original model's logits in float32, with one branch in memory at a time and each weight read once."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from quantkit.backends.network import Network
from quantkit.formats.checkpoint import Checkpoint
from quantkit.machine import return_freed_memory
from quantkit.pipeline.branch import OpenBranch
from quantkit.pipeline.run import Plan, Rows, Run
from quantkit.pipeline.streams import final_hidden
from quantkit.progress import Progress


class Original:
    @torch.no_grad()
    def __init__(self, model: Checkpoint, rows: Rows, scratch: Path, progress: Progress) -> None:
        self.run = Run(Network(model), Plan(), [], rows, scratch)
        for block in range(model.blocks):
            progress("Running the original", block, model.blocks)
            for branch in model.anatomy.blocks[block]:
                with OpenBranch(self.run, branch) as own:
                    own.advance_exact()
        progress("Running the original", model.blocks, model.blocks)
        return_freed_memory()

    def hidden(self) -> Iterator[Tensor]:
        """For each row, what `logits` takes."""
        for chunk in self.run.held_out:
            yield from final_hidden(self.run.network, chunk, chunk["exact"]).split(chunk.lengths)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.run.network.logits(hidden)
