"""Write a Llama-shaped checkpoint as one GGUF file, a tensor at a time."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from quantkit.architectures.blocks import HEAD
from quantkit.architectures.llama_shape import LlamaShape
from quantkit.errors import QuantkitError
from quantkit.formats.card import Provenance, front_matter
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.gguf_tensors import block_type, blocks
from quantkit.formats.gguf_vocabulary import Vocabulary
from quantkit.formats.output import GGUF_MARK
from quantkit.progress import Progress
from quantkit.weights import BFLOAT16, QuantizedWeight

log = logging.getLogger(__name__)

FLOAT_TYPES = {np.dtype(np.float16): "F16", BFLOAT16: "BF16"}


@dataclass(frozen=True)
class Entry:
    shape: tuple[int, ...]
    kind: str
    make: Callable[[], np.ndarray]

    @property
    def nbytes(self) -> int:
        block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.kind]]
        return math.prod(self.shape) // block * size


def write_gguf(source: Checkpoint, path: Path, provenance: Provenance, progress: Progress) -> None:
    shape, vocabulary = LlamaShape(source.anatomy), Vocabulary(source)
    entries = _entries(source, shape)
    writer = gguf.GGUFWriter(path, str(source.anatomy.family.gguf))
    writer.add_quantized_by(GGUF_MARK)
    _describe(writer, source, shape, provenance)
    vocabulary.write(writer)
    for name, entry in entries.items():
        writer.add_tensor_info(
            name, entry.shape, np.dtype(np.float32), entry.nbytes, gguf.GGMLQuantizationType[entry.kind]
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for done, entry in enumerate(entries.values(), 1):
            writer.write_tensor_data(np.ascontiguousarray(entry.make()).view(np.uint8))
            progress("Exporting", done, len(entries))
    finally:
        writer.close()


def _entries(source: Checkpoint, shape: LlamaShape) -> dict[str, Entry]:
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == source.anatomy.family.gguf)
    names = gguf.get_tensor_name_map(architecture, source.blocks)
    stored = {name: _plain_entry(source, name) for name in source.plain}
    stored |= {f"{name}.weight": _packed_entry(source, name) for name in source.contents.packed}
    entries = {}
    for name, entry in sorted(stored.items()):
        renamed = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if renamed is None:
            raise QuantkitError(
                f"llama.cpp has no place for {name} of {source}. Use --format gptq or compressed-tensors."
            )
        if source.anatomy.family.gguf == "llama" and (".q_proj." in name or ".k_proj." in name):
            entry = Entry(entry.shape, entry.kind, partial(_interleaved, entry.make, shape.head_dim))
        entries[renamed] = entry
    if (rope := shape.rope(0)) and rope.settings["rope_type"] == "llama3":
        divisors = rope.frequency_divisors().astype(np.float32)
        entries["rope_freqs.weight"] = Entry(divisors.shape, "F32", lambda: divisors)
    if f"{HEAD}.weight" not in stored:
        source.weight(HEAD)  # llama.cpp ties a missing head, so make sure that the config does
    return entries


def _plain_entry(source: Checkpoint, name: str) -> Entry:
    stored = source.plain[name]
    if len(stored.shape) > 1 and stored.dtype in FLOAT_TYPES:
        return Entry(stored.shape, FLOAT_TYPES[stored.dtype], stored.read)
    return Entry(stored.shape, "F32", lambda: stored.read().astype(np.float32, copy=False))


def _packed_entry(source: Checkpoint, name: str) -> Entry:
    linear = source.contents.packed[name]
    weight: Callable[[], QuantizedWeight] = partial(source.quantized, name)
    return Entry((linear.rows, linear.columns), block_type(linear.scheme), lambda: blocks(name, weight()))


def _interleaved(make: Callable[[], np.ndarray], head_dim: int) -> np.ndarray:
    """llama.cpp's Llama rotates neighbouring pairs, where transformers pairs each head's two halves."""
    rows = make()
    return rows[np.arange(len(rows)).reshape(-1, 2, head_dim // 2).swapaxes(1, 2).ravel()]


def _describe(writer: gguf.GGUFWriter, source: Checkpoint, shape: LlamaShape, provenance: Provenance) -> None:
    context, rope = source.context, source.anatomy.rope()
    if (window := min(filter(None, map(shape.window, range(source.blocks))), default=context)) < context:
        log.warning(f"llama.cpp ignores this model's sliding window, so the file's context is {window:,} tokens.")
        context = window
    writer.add_name(provenance.base_model)
    writer.add_description(f"Quality: {provenance.quality_statement}")
    if isinstance(licence := front_matter(source.files).get("license"), str):
        writer.add_license(licence)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{block_type(source.contents.schemes[0])}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_context_length(context)
    writer.add_block_count(source.blocks)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.intermediate)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_layer_norm_rms_eps(shape.epsilon)
    writer.add_rope_dimension_count(shape.head_dim)
    writer.add_rope_freq_base(float(rope["rope_theta"]))
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(float(rope["factor"]))
