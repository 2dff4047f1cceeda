"""Both streams as they stood after some block, so that a resumed run need not replay the blocks before it."""

import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from quantkit.formats.output import remove_folder
from quantkit.formats.tensors import flush
from quantkit.pipeline.run import Run
from quantkit.pipeline.shelf import restored, store

LEAST_SECONDS = 60.0  # between two
MOST_SHARE = 0.02  # of the run's time


class Snapshots:
    def __init__(self, run: Run, folder: Path) -> None:
        self.run, self.folder = run, folder / f"streams-{run.team.rank}-of-{run.team.size}"
        self.due = time.monotonic() + LEAST_SECONDS

    def restore(self, finished: int) -> int:
        """Load the latest that every process has, of up to `finished` blocks. Returns the block to go on with."""
        own = {int(path.name) for path in self.folder.glob("*") if path.name.isdigit() and int(path.name) <= finished}
        blocks = max(set.intersection(*self.run.team.gather(own)), default=0)
        for chunk in self.run.chunks if blocks else ():
            saved = load_file(self.folder / str(blocks) / str(chunk.number))
            chunk.errors = saved.pop("errors").tolist()
            for stream, tensor in saved.items():
                chunk[stream] = restored(tensor)
        return blocks

    def save_if_due(self, blocks: int) -> None:
        if not self.run.team.from_leader((start := time.monotonic()) >= self.due):
            return
        (partial := self.folder / "partial").mkdir(parents=True, exist_ok=True)
        for chunk in self.run.chunks:
            streams = {stream: chunk[stream] for stream in self.run.streams}
            store(partial / str(chunk.number), streams | {"errors": torch.tensor(chunk.errors)})
            flush(partial / str(chunk.number))
        remove_folder(self.folder / str(blocks))
        partial.rename(self.folder / str(blocks))
        self.run.team.gather(None)  # everyone has the new one before anyone drops an old one
        for path in list(self.folder.glob("*")):
            if path.name.isdigit() and int(path.name) != blocks:
                remove_folder(path)
        self.due = time.monotonic() + max(LEAST_SECONDS, (time.monotonic() - start) / MOST_SHARE)
