"""Write a checkpoint folder, one shard for each block and for each few of its experts."""

import shutil
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from quantkit.architectures.blocks import block_of, expert_of
from quantkit.errors import QuantkitError, require_choice
from quantkit.formats import auto_round, awq, compressed_tensors, gguf_tensors, gptq
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.companions import copy_files, output_config
from quantkit.formats.layout import Contents, PackedLinear
from quantkit.formats.output import write_json
from quantkit.formats.settings import identify
from quantkit.formats.tensors import INDEX, read_shard, write_shard
from quantkit.weights import QuantizedWeight

FOLDER_FORMATS = {
    "gptq": gptq.FORMAT,
    "awq": awq.FORMAT,
    "compressed-tensors": compressed_tensors.FORMAT,
    "auto-round": auto_round.FORMAT,
}
FORMATS = (*FOLDER_FORMATS, "gguf")
EXPERTS_IN_A_SHARD = 16


def obstacle(kind: str, contents: Contents, source: Checkpoint) -> str | None:
    """Why a format cannot hold these weights exactly."""
    if kind == "gguf":
        return gguf_tensors.obstacle(contents, source)
    if source.known and source.known.family.transposed and kind in ("awq", "compressed-tensors"):
        return "its loaders do not take gpt2's Conv1D layers"
    llama4 = source.known and source.known.kind == "llama4_text"
    if llama4 and kind != "compressed-tensors" and any(name.endswith(".q_proj") for name in contents.packed):
        return "engines would silently misread Llama 4's quantized queries and keys in it"
    return FOLDER_FORMATS[kind].obstacle(contents)


def require_fit(kind: str, contents: Contents, source: Checkpoint) -> None:
    require_choice("format", kind, FORMATS)
    if any(scheme.activations == "static" for scheme in contents.schemes):
        raise QuantkitError(f"Exporting static activation scales is not implemented. Serve {source} as it is.")
    if reason := obstacle(kind, contents, source):
        others = [other for other in FORMATS if not obstacle(other, contents, source)]
        remedy = f"Use --format {' or '.join(others)}." if others else "No other format can either."
        raise QuantkitError(f"The {kind} format cannot hold this checkpoint exactly: {reason}. {remedy}")


@cache
def stored_bytes(kind: str, linear: PackedLinear) -> int:
    """What a quantized linear takes in a format."""
    scheme = linear.scheme
    if kind == "gguf":
        return linear.rows * linear.columns // gguf_tensors.BLOCK * gguf_tensors.block_bytes(scheme)
    grid = np.zeros((linear.rows, scheme.groups(linear.columns)), np.float16)
    words = np.zeros((linear.rows, linear.columns * scheme.bits // 32), np.int32)
    blank = QuantizedWeight(scheme, words, grid, None if scheme.symmetric else grid.astype(np.uint8))
    return sum(tensor.nbytes for tensor in FOLDER_FORMATS[kind].tensors(blank, Contents({"": linear}, ())).values())


class Shard(NamedTuple):
    block: int  # -1 for the tensors outside the blocks
    group: int  # of experts, from 1; 0 for the rest


OUTSIDE = Shard(-1, 0)


def shard_of(name: str) -> Shard:
    block, expert = block_of(name), expert_of(name)
    return OUTSIDE if block is None else Shard(block, 0 if expert is None else 1 + expert // EXPERTS_IN_A_SHARD)


class Writer:
    """Everything but the quantized linears is copied from the source."""

    def __init__(self, source: Checkpoint, contents: Contents, kind: str) -> None:
        self.kind = "gptq" if kind == "gguf" else kind  # GGUF is converted from finished shards, so it too can resume
        self.source, self.contents, self.format = source, contents, FOLDER_FORMATS[self.kind]
        self.settings = self.format.settings(contents)
        self._copied: dict[Shard, list[str]] = defaultdict(list)
        self._packed: dict[Shard, list[str]] = defaultdict(list)
        for name in source.plain:
            if name.removesuffix(".weight") not in contents.packed and not self._repeats_embedding(name):
                self._copied[shard_of(name)].append(name)
        for name in contents.packed:
            self._packed[shard_of(name)].append(name)
        self.shards = sorted({*self._copied, *self._packed})

    def _repeats_embedding(self, name: str) -> bool:
        source = self.source
        if not (source.ties_embeddings and name == f"{source.anatomy.head}.weight"):
            return False
        embedding = source.tensor(f"{source.anatomy.embedding}.weight")
        return np.array_equal(source.tensor(name).view(np.uint8), embedding.view(np.uint8))

    @property
    def size(self) -> int:
        return self.packed_size + sum(map(self.copied_size, self.shards))

    @property
    def packed_size(self) -> int:
        return sum(stored_bytes(self.kind, linear) for linear in self.contents.packed.values())

    def copied_size(self, shard: Shard) -> int:
        return sum(self.source.plain[name].nbytes for name in self._copied[shard])

    def packed_in(self, shard: Shard) -> list[str]:
        return self._packed[shard]

    def shard_name(self, shard: Shard) -> str:
        return f"model-{self.shards.index(shard) + 1:05}-of-{len(self.shards):05}.safetensors"

    def write(self, folder: Path, shard: Shard, weight: Callable[[str], QuantizedWeight]) -> None:
        tensors = {name: self.source.tensor(name) for name in self._copied[shard]}
        for name in self._packed[shard]:
            own = self.format.tensors(weight(name), self.contents)
            tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in own.items()}
        write_shard(folder / self.shard_name(shard), tensors)

    def written(self, folder: Path, shard: Shard, names: list[str]) -> dict[str, QuantizedWeight]:
        """Weights from a finished shard."""
        tensors, settings = read_shard(folder / self.shard_name(shard)), dict(self.settings)
        _, layout = identify(settings)
        weights = {}
        for name in names:
            parts = {suffix: tensors[f"{name}.{suffix}"] for suffix in layout.suffixes if f"{name}.{suffix}" in tensors}
            weights[name] = layout.read(parts, self.contents.packed[name], settings)
        return weights

    def finish(self, folder: Path) -> list[str]:
        """Write everything but the shards and the card. Returns all the files' names, config.json last."""
        shards = [self.shard_name(shard) for shard in self.shards]
        tensors = {name: tensor for shard in shards for name, tensor in read_shard(folder / shard).items()}
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
            "weight_map": {name: tensors[name].path.name for name in sorted(tensors)},
        }
        documents = {INDEX: index} | ({self.format.sidecar: self.settings} if self.format.sidecar else {})
        documents["config.json"] = output_config(self.source.config, self.settings)
        for name, content in documents.items():
            write_json(folder / name, content)
        for shard in shards:  # safetensors makes them private, and a server often runs as another user
            shutil.copymode(folder / INDEX, folder / shard)
        return [*shards, *copy_files(self.source.files, folder), *documents]
