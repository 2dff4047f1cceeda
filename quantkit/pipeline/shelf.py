"""Where activations wait between uses, so that memory does not grow with the number of tokens."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from quantkit.formats.tensors import write_errors
from quantkit.kernels import gpu
from quantkit.pipeline.budgets import GPU_WORKING_SHARE, SHELF_BYTES


def store(path: Path, tensors: dict[str, Tensor]) -> None:
    with write_errors():
        save_file({name: tensor.contiguous().cpu() for name, tensor in tensors.items()}, path)


def restored(tensor: Tensor) -> Tensor:
    """A copy is aligned as a held tensor is, so products round alike, and it keeps no file mapped."""
    return tensor.to(torch.get_default_device(), copy=True)


class Shelf:
    """Tensors by name: in memory up to a budget, and beyond it in files, which the system caches if it has room."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.room = folder, SHELF_BYTES
        self._held: dict[str, Tensor] = {}

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        self.discard(name)
        if self._has_room(tensor):
            self._held[name] = tensor
            self.room -= tensor.nbytes
        else:
            self.folder.mkdir(parents=True, exist_ok=True)
            store(self.folder / name, {"": tensor})

    def _has_room(self, tensor: Tensor) -> bool:
        if not tensor.is_cuda:
            return tensor.nbytes <= self.room
        free, total = gpu.memory(tensor.device)
        return free >= GPU_WORKING_SHARE * total

    def __getitem__(self, name: str) -> Tensor:
        return self._held[name] if name in self._held else restored(load_file(self.folder / name)[""])

    def pop(self, name: str) -> Tensor:
        tensor = self[name]
        self.discard(name)
        return tensor

    def discard(self, name: str) -> None:
        if name in self._held:
            self.room += self._held.pop(name).nbytes
        else:
            (self.folder / name).unlink(missing_ok=True)
