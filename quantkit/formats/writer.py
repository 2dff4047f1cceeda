"""Write a checkpoint folder, one shard for each block."""

import shutil
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from quantkit.architectures.families import HEAD, block_of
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


def obstacle(kind: str, contents: Contents, source: Checkpoint) -> str | None:
    """Why a format cannot hold these weights exactly."""
    if kind == "gguf":
        return gguf_tensors.obstacle(contents, source)
    if source.known_family and source.known_family.transposed and kind in ("awq", "compressed-tensors"):
        return "its loaders do not take gpt2's Conv1D layers"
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


class Writer:
    """Everything but the quantized linears is copied from the source."""

    def __init__(self, source: Checkpoint, contents: Contents, kind: str) -> None:
        self.kind = "gptq" if kind == "gguf" else kind  # GGUF is converted from finished shards, so it too can resume
        self.source, self.contents, self.format = source, contents, FOLDER_FORMATS[self.kind]
        self.settings = self.format.settings(contents)
        self._copied: dict[int | None, list[str]] = defaultdict(list)
        self._packed: dict[int | None, list[str]] = defaultdict(list)
        for name in source.plain:
            if name.removesuffix(".weight") not in contents.packed and not self._repeats_embedding(name):
                self._copied[block_of(name)].append(name)
        for name in contents.packed:
            self._packed[block_of(name)].append(name)
        # None stands for the tensors outside the blocks.
        self.shards = sorted({*self._copied, *self._packed}, key=lambda block: -1 if block is None else block)

    def _repeats_embedding(self, name: str) -> bool:
        source = self.source
        if name != f"{HEAD}.weight" or not source.ties_embeddings:
            return False
        embedding = source.tensor(f"{source.family.embedding}.weight")
        return np.array_equal(source.tensor(name).view(np.uint8), embedding.view(np.uint8))

    @property
    def size(self) -> int:
        return self.packed_size + sum(map(self.copied_size, self.shards))

    @property
    def packed_size(self) -> int:
        return sum(stored_bytes(self.kind, linear) for linear in self.contents.packed.values())

    def copied_size(self, block: int | None) -> int:
        return sum(self.source.plain[name].nbytes for name in self._copied[block])

    def shard_name(self, block: int | None) -> str:
        return f"model-{self.shards.index(block) + 1:05}-of-{len(self.shards):05}.safetensors"

    def write(self, folder: Path, block: int | None, weight: Callable[[str], QuantizedWeight]) -> None:
        tensors = {name: self.source.tensor(name) for name in self._copied[block]}
        for name in self._packed[block]:
            own = self.format.tensors(weight(name), self.contents)
            tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in own.items()}
        write_shard(folder / self.shard_name(block), tensors)

    def written(self, folder: Path, block: int) -> dict[str, QuantizedWeight]:
        """A block's weights, from its finished shard."""
        tensors, settings = read_shard(folder / self.shard_name(block)), dict(self.settings)
        _, layout = identify(settings)
        weights = {}
        for name in self._packed[block]:
            parts = {suffix: tensors[f"{name}.{suffix}"] for suffix in layout.suffixes if f"{name}.{suffix}" in tensors}
            weights[name] = layout.read(parts, self.contents.packed[name], settings)
        return weights

    def finish(self, folder: Path) -> list[str]:
        """Write everything but the shards and the card. Returns all the files' names, config.json last."""
        shards = [self.shard_name(block) for block in self.shards]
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
