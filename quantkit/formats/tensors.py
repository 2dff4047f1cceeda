"""A checkpoint's safetensors shards, read one mapped tensor at a time."""

import json
import math
import mmap
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from quantkit.errors import QuantkitError
from quantkit.formats.files import Files
from quantkit.weights import BFLOAT16, FLOAT8

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
PART_VALUES = 2**25
DTYPES = {"BF16": BFLOAT16, "F8_E4M3": FLOAT8, "BOOL": np.dtype(bool)} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}")
    for kind, sizes in (("f", (2, 4, 8)), ("i", (1, 2, 4, 8)), ("u", (1, 2, 4, 8)))
    for size in sizes
}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> np.ndarray:
        """Map the tensor. Each has a mapping of its own, so its pages leave the process when the array does."""
        if not self.nbytes:
            return np.empty(self.shape, self.dtype)
        mapped = np.memmap(self.path, np.uint8, "r", self.offset, self.nbytes)
        return np.asarray(mapped).view(self.dtype).reshape(self.shape)

    def preload(self) -> None:
        """Touch each of its pages in the file."""
        size = min(self.nbytes, self.path.stat().st_size - self.offset)  # a computed one may be wider than its source
        np.memmap(self.path, np.uint8, "r", self.offset, size)[:: mmap.PAGESIZE].sum()

    def precise(self) -> np.ndarray:
        """Its values, not rounded to `dtype` if they are computed."""
        return self.read()

    def parts(self) -> Iterator[np.ndarray]:
        """All its values, flat, with few mapped at a time."""
        count, size = math.prod(self.shape), self.dtype.itemsize
        for start in range(0, count, PART_VALUES):
            yield replace(self, offset=self.offset + start * size, shape=(min(PART_VALUES, count - start),)).read()


@dataclass(frozen=True)
class ComputedTensor(StoredTensor):
    """Made from stored ones each time it is read."""

    compute: Callable[[], np.ndarray]

    @classmethod
    def like(
        cls, other: StoredTensor, compute: Callable[[], np.ndarray], dtype: np.dtype | None = None
    ) -> StoredTensor:
        return cls(other.path, other.offset, other.dtype if dtype is None else dtype, other.shape, compute)

    def read(self) -> np.ndarray:
        return self.compute().astype(self.dtype, order="C", copy=False)

    def precise(self) -> np.ndarray:
        return self.compute()

    def parts(self) -> Iterator[np.ndarray]:
        yield self.precise().ravel("K")


def read_shard(path: Path) -> dict[str, StoredTensor]:
    try:
        # The library checks the header against the file's size, but can neither map nor read FP8 for NumPy.
        with safe_open(path, "numpy"), path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
    except SafetensorError as error:
        with path.open("rb") as file:
            if file.read(24).startswith(b"version https://git-lfs"):
                raise QuantkitError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.") from error
        raise QuantkitError(f"{path} is truncated or damaged ({error}). Download or copy it again.") from error
    header.pop("__metadata__", None)
    return _described(path, header, 8 + size)


def _described(path: Path, header: dict[str, Any], start: int) -> dict[str, StoredTensor]:
    for name, entry in header.items():
        if entry["dtype"] not in DTYPES:
            raise QuantkitError(f"{name} in {path} has dtype {entry['dtype']}, which quantkit does not read.")
    return {
        name: StoredTensor(path, start + entry["data_offsets"][0], DTYPES[entry["dtype"]], tuple(entry["shape"]))
        for name, entry in header.items()
    }


@contextmanager
def write_errors() -> Iterator[None]:
    """safetensors reports a full disk as an error of its own."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(str(error)) from error


def write_shard(path: Path, tensors: dict[str, np.ndarray]) -> None:
    """A shard that exists is whole."""
    partial = path.with_suffix(".partial")
    with write_errors():
        save_file({name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}, partial, {"format": "pt"})
    flush(partial)
    partial.replace(path)


def flush(path: Path) -> None:
    """Make sure that a file's contents outlast a power cut, before it gets a name that says it is whole."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def read_tensors(files: Files, download: bool = True) -> dict[str, StoredTensor]:
    """Without `download`, only the headers of a Hub model's missing shards are fetched, and they cannot be read."""
    # As in transformers, a single file wins over an index.
    header_of = cache(lambda shard: None if download else files.remote_header(shard))
    single = header_of(SINGLE) is not None or files.find(SINGLE)
    weight_map = {} if single else files.json(INDEX).get("weight_map", {})
    if not isinstance(weight_map, dict):
        raise QuantkitError(f"{INDEX} in {files} has no usable weight_map.")
    for shard in weight_map.values():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise QuantkitError(f"{INDEX} in {files} names {shard!r}, which is not a file of that folder.")
    shards = sorted(set(weight_map.values())) or [SINGLE if single else _lone_shard(files)]

    def read(shard: str) -> dict[str, StoredTensor]:
        if (header := header_of(shard)) is not None:
            return _described(files.folder / shard, header, 0)
        if not (path := files.find(shard)):
            raise QuantkitError(f"{files} lacks the shard {shard}. Download or copy it again.")
        return read_shard(path)

    with ThreadPoolExecutor(8) as pool:
        tensors = {name: tensor for own in pool.map(read, shards) for name, tensor in own.items()}
    if missing := sorted(weight_map.keys() - tensors.keys()):
        raise QuantkitError(f"{weight_map[missing[0]]} in {files} lacks {missing[0]}. Download or copy it again.")
    return tensors


def _lone_shard(files: Files) -> str:
    """Early GPTQ uploads name their one file freely."""
    found = [name for name in files.names() if name.endswith(".safetensors") and "/" not in name]
    if len(found) > 1:
        raise QuantkitError(f"{files} has several .safetensors files and no {INDEX}. Restore the index, or keep one.")
    if not found:
        raise QuantkitError(
            f"{files} has no .safetensors weights. quantkit does not open pickled .bin or .pt files: load them with "
            "transformers and call save_pretrained."
        )
    return found[0]
