"""A model on disk, quantized or not, whichever tool wrote it."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from quantkit.architectures.anatomy import Anatomy
from quantkit.architectures.blocks import HEAD, block_of, is_head, text_settings
from quantkit.architectures.families import anatomy_of, known_anatomy
from quantkit.architectures.llama_shape import LlamaShape, why_not_llama_shaped
from quantkit.errors import QuantkitError
from quantkit.formats import gptq
from quantkit.formats.files import Files, Location, locate
from quantkit.formats.layout import Contents
from quantkit.formats.settings import find_quantization
from quantkit.formats.stacked import unstack
from quantkit.formats.tensors import StoredTensor, read_tensors
from quantkit.formats.tokenizer import Tokenizer
from quantkit.weights import BFLOAT16, QuantizedWeight, Weight

log = logging.getLogger(__name__)

# Older releases of transformers saved these buffers. They are recomputed.
BUFFER = re.compile(r".*\.(inv_freq|attn\.bias|attn\.masked_bias)")
EMBEDDING = re.compile(r".*(embed\w*|wte|wpe)")
FLOATS = (np.float16, BFLOAT16, np.float32, np.float64)


class Checkpoint:
    """Opening one reads its config and tensor headers. Weights are mapped when asked for."""

    def __init__(self, location: Location, revision: str | None = None) -> None:
        files = locate(location, revision)
        self._open(files, files.json("config.json"), read_tensors(files))

    @classmethod
    def of(cls, files: Files, config: dict[str, Any], tensors: Mapping[str, StoredTensor]) -> "Checkpoint":
        """With another config or other tensors than its files hold."""
        checkpoint = cls.__new__(cls)
        checkpoint._open(files, config, tensors)
        return checkpoint

    def _open(self, files: Files, config: dict[str, Any], tensors: Mapping[str, StoredTensor]) -> None:
        self.files, self.config = files, config
        # Any family can be converted and checked. Only a known one can be run.
        known = self.known = known_anatomy(config)
        self.tensors = {
            known.canonical(name) if known else name: tensor
            for name, tensor in tensors.items()
            if not BUFFER.fullmatch(name)
        }
        if known:
            unstack(known, self.tensors)
            head, embedding = f"{known.head}.weight", f"{known.embedding}.weight"
            if self.ties_embeddings and self.tensors.keys() & {head, embedding} == {head}:
                self.tensors[embedding] = self.tensors.pop(head)
        modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for name, tensor in self.tensors.items():
            module, _, suffix = name.rpartition(".")
            modules[module][suffix] = tensor
        # The tensors decide: a merged fine-tune often keeps the quantization config of its base.
        packed = any(tensor.dtype not in FLOATS for tensor in self.tensors.values())
        self.quantization = find_quantization(self.files, self.config) if packed else None
        self.parts = {name: parts for name, parts in modules.items() if self._is_packed(parts)}
        self.plain = {name: tensor for name, tensor in self.tensors.items() if self._is_plain(name)}
        if not self.parts:
            self.quantization = None
        for name, tensor in self.plain.items():
            if name.endswith((".weight", ".qweight", ".weight_packed")) and tensor.dtype not in FLOATS:
                raise QuantkitError(f"{name} in {self} is quantized, but no quantization config describes it.")

    def __str__(self) -> str:
        return str(self.files)

    def _is_packed(self, parts: dict[str, StoredTensor]) -> bool:
        return self.quantization is not None and self.quantization.layout.holds(parts)

    def _is_plain(self, name: str) -> bool:
        module, _, suffix = name.rpartition(".")
        if self.quantization is None or module not in self.parts:
            return True
        if suffix == "bias":
            # Early GPTQ gave every linear a bias of zeros, which loaders now reject where the model has none.
            return bool(self.tensors[name].read().astype(np.float32).any()) or self.expects_bias(module)
        if suffix not in self.quantization.layout.suffixes:
            raise QuantkitError(f"{name} in {self} changes that layer's arithmetic in a way that is not implemented.")
        return False

    def expects_bias(self, module: str) -> bool:
        return self.known is None or self.known.has_bias(module)

    @cached_property
    def anatomy(self) -> Anatomy:
        return self.known or anatomy_of(self.config)

    @cached_property
    def blocks(self) -> int:
        blocks = self.anatomy.size("num_hidden_layers")
        stored = 1 + max((block_of(name) or 0 for name in self.tensors), default=0)
        if stored != blocks:
            raise QuantkitError(f"config.json in {self} names {blocks} blocks, and its tensors make {stored}.")
        return blocks

    @property
    def context(self) -> int:
        """The most tokens that the model takes."""
        return self.anatomy.context

    @property
    def vocabulary(self) -> int:
        return self.stored(f"{self.anatomy.embedding}.weight").shape[0]

    @property
    def stamp(self) -> list[int]:
        """When its shards were written: a quick way to tell it from another tuning of the same model."""
        return sorted(path.stat().st_mtime_ns for path in {tensor.path for tensor in self.tensors.values()})

    def require_complete(self) -> None:
        """All that a known family's config calls for is there, and the linears have the right shapes."""
        if not (model := self.known) or not self.blocks:
            return
        shapes = {}
        if not why_not_llama_shaped(model):
            shape = LlamaShape(model)
            shapes = shape.linear_shapes() | {model.head: (shape.vocabulary, shape.hidden)}
        for name in [*model.linears, *model.routers, model.head]:
            self.require_shape(name, self.linear_shape(name), shapes.get(name))
            if self.expects_bias(name):
                self.stored(f"{name}.bias")
        for name in [model.embedding, *model.norms]:
            self.stored(f"{name}.weight")

    def require_known_tokens(self, tokens: Sequence[int], what: str) -> None:
        if not tokens:
            raise QuantkitError(f"{what} has no tokens.")
        if not 0 <= min(tokens) <= max(tokens) < self.vocabulary:
            raise QuantkitError(
                f"{what} has token ids from {min(tokens)} to {max(tokens)}, and {self} knows 0 to "
                f"{self.vocabulary - 1}. Use the model's own tokenizer."
            )

    def end_tokens(self, tokenizer: Tokenizer) -> list[int]:
        """Every token that ends a reply, the tokenizer's own first."""
        configs = self.files.json("generation_config.json"), self.config, text_settings(self.config)
        named = [tokenizer.special_id("eos_token"), *(config.get("eos_token_id") for config in configs)]
        tokens = [token for own in named for token in (own if isinstance(own, list) else [own])]
        return list(dict.fromkeys(token for token in tokens if isinstance(token, int)))

    @cached_property
    def contents(self) -> Contents:
        found = self.quantization
        packed = {
            name: found.layout.describe(name, parts, found.settings) for name, parts in self.parts.items() if found
        }
        if found and found.layout is gptq.LAYOUT and gptq.is_mislabelled(self.parts, packed, found.settings):
            log.warning(f"The config of {self} names the wrong GPTQ version. Its tensors decide.")
            found.settings[gptq.MISLABELLED] = True
        matrices = [
            name.removesuffix(".weight")
            for name, tensor in self.plain.items()
            if name.endswith(".weight") and len(tensor.shape) == 2
        ]
        linears = {
            name for name in [*matrices, self.known.head if self.known else HEAD] if not EMBEDDING.fullmatch(name)
        }
        return Contents(dict(sorted(packed.items())), tuple(sorted(linears - packed.keys())))

    def stored(self, name: str, shape: tuple[int, ...] | None = None) -> StoredTensor:
        if name not in self.plain:
            raise QuantkitError(f"{self} lacks the unquantized tensor {name}, which its config.json calls for.")
        self.require_shape(name, self.plain[name].shape, shape)
        return self.plain[name]

    def tensor(self, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
        return self.stored(name, shape).read()

    def optional(self, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
        return self.tensor(name, shape) if name in self.plain else None

    def linear_shape(self, name: str) -> tuple[int, int]:
        if name in self.parts:
            return self.contents.packed[name].rows, self.contents.packed[name].columns
        rows, columns = self._matrix(name).shape
        return (columns, rows) if self._is_transposed(name) else (rows, columns)

    def _matrix(self, name: str) -> StoredTensor:
        if is_head(name) and f"{name}.weight" not in self.plain and self.ties_embeddings:
            name = self.anatomy.embedding
        if len((matrix := self.stored(f"{name}.weight")).shape) != 2:
            raise QuantkitError(f"{name}.weight in {self} has shape {list(matrix.shape)}, and is no matrix.")
        return matrix

    def _is_transposed(self, name: str) -> bool:
        return self.anatomy.family.transposed and block_of(name) is not None

    def quantized(self, name: str) -> QuantizedWeight:
        found = self.quantization
        assert found is not None
        weight = found.layout.read(self.parts[name], self.contents.packed[name], found.settings)
        require_finite(f"The scales of {name} in {self}", weight.scales)
        return weight

    def weight(self, name: str) -> Weight:
        """A linear's weights, [outputs, inputs]. A tied head gives the embedding."""
        if name in self.parts:
            return self.quantized(name)
        matrix = self._matrix(name).read() if is_head(name) else self._matrix(name).precise()
        return matrix.T if self._is_transposed(name) else matrix

    @property
    def ties_embeddings(self) -> bool:
        return self.known is not None and bool(self.known["tie_word_embeddings"])

    def require_shape(self, name: str, found: tuple[int, ...], wanted: tuple[int, ...] | None) -> None:
        if wanted is not None and tuple(found) != tuple(wanted):
            raise QuantkitError(f"{name} in {self} has shape {list(found)}, but config.json implies {list(wanted)}.")


def is_finite(tensor: np.ndarray) -> bool:
    if tensor.dtype not in (np.float16, BFLOAT16):
        return bool(np.isfinite(tensor).all())
    # NumPy tests 16-bit floats one at a time. As integers, those that are not finite are the largest of each sign.
    infinity = int(np.array(np.inf, tensor.dtype).view(np.int16))
    positive, negative = tensor.view(np.int16).max(initial=0), tensor.view(np.uint16).max(initial=0)
    return bool(positive < infinity and negative < 0x8000 + infinity)


def require_finite(what: str, tensor: np.ndarray) -> None:
    if not is_finite(tensor):
        raise QuantkitError(f"{what}: NaN or infinity found. Download the model again, or use an earlier copy of it.")
