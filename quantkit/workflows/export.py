"""Repack a quantized checkpoint in another format. The integers and scales stay the same."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from quantkit.errors import QuantkitError, require_choice
from quantkit.formats.card import Provenance, write_card
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.companions import copy_files
from quantkit.formats.files import Files, Location
from quantkit.formats.output import Output
from quantkit.formats.writer import FORMATS, Writer, require_fit, stored_bytes
from quantkit.progress import Progress, silent

log = logging.getLogger(__name__)

GGUF_NAME = "model.gguf"


@dataclass(frozen=True)
class Exported:
    output: str
    format: str
    size_bytes: int
    bits_per_weight: float  # of the quantized linears as stored, with their scales and zero points
    model_bits_per_weight: float  # of the whole model, with its embeddings
    seconds: float


def export(
    checkpoint: Location, output: Location, format: str, *, revision: str | None = None, progress: Progress = silent
) -> Exported:
    start = time.perf_counter()
    require_choice("format", format, FORMATS)
    source = Checkpoint(checkpoint, revision)
    if not source.quantization:
        raise QuantkitError(f"{source} is not quantized. Use `quantkit quantize --format {format}`.")
    source.require_complete()
    target, contents = Output(output, source.files), source.contents.widened()
    require_fit(format, contents, source)
    require_gguf_name(target, format, source)
    if contents != source.contents:
        log.warning("Codes of fewer than 4 bits are widened to 4. The weights are the same, and the files larger.")
    if format != "compressed-tensors" and any(scheme.activations != "unquantized" for scheme in contents.schemes):
        log.warning(f"The {format} format has no quantized activations, so the result is weight-only.")
    writer = Writer(source, contents, format)
    with target.writing(None, writer.size) as folder:
        provenance, names = Provenance.of(source.files), []
        if format != "gguf":
            with ThreadPoolExecutor(2) as pool:  # one repacks while the other writes
                jobs = pool.map(lambda shard: writer.write(folder, shard, source.quantized), writer.shards)
                for done, _ in enumerate(jobs, 1):
                    progress("Exporting", done, len(writer.shards))
            names = writer.finish(folder)
        written = Checkpoint(folder) if names else source
        return deliver(written, names, source.files, target, format, provenance, start, progress)


def require_gguf_name(target: Output, kind: str, source: Checkpoint) -> None:
    if target.is_file and kind != "gguf":
        raise QuantkitError(f"{target.path} is named like a GGUF file, and the {kind} format is a folder.")
    if kind == "gguf":
        from quantkit.formats.gguf_vocabulary import Vocabulary

        Vocabulary(source)  # refuses a tokenizer that llama.cpp lacks


def deliver(
    checkpoint: Checkpoint,
    names: list[str],
    origin: Files,
    target: Output,
    kind: str,
    provenance: Provenance,
    start: float,
    progress: Progress,
) -> Exported:
    """Add the card to a checkpoint's staged files, or convert them to GGUF, and commit the result."""
    contents, folder = checkpoint.contents, target.staging
    packed = sum(tensor.nbytes for name, tensor in checkpoint.tensors.items() if name not in checkpoint.plain)
    plain_bytes = sum(tensor.nbytes for tensor in checkpoint.plain.values())
    plain_weights = sum(tensor.nbytes // tensor.dtype.itemsize for tensor in checkpoint.plain.values())
    weights = sum(linear.rows * linear.columns for linear in contents.packed.values())
    card = write_card(folder, origin, provenance, kind, contents)
    if kind == "gguf":
        from quantkit.formats.gguf_file import write_gguf

        write_gguf(checkpoint, folder / GGUF_NAME, provenance, progress)
        packed = sum(stored_bytes(kind, linear) for linear in contents.packed.values())
        names = [*copy_files(origin, folder, legal_only=True), GGUF_NAME]
    size = target.commit([card, *names], provenance.manifest())
    whole = 8 * (packed + plain_bytes) / (weights + plain_weights)
    return Exported(str(target.path), kind, size, 8 * packed / weights, whole, time.perf_counter() - start)
