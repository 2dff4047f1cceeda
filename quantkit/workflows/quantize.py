"""Quantize a model, from its files to a finished output."""

import hashlib
import logging
import math
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from quantkit import __version__, bundle
from quantkit.calibration.rows import Row, RowReader
from quantkit.errors import QuantkitError, require_choice
from quantkit.formats.card import Provenance
from quantkit.formats.checkpoint import Checkpoint, require_finite
from quantkit.formats.companions import companion_files
from quantkit.formats.files import Location, file_digest, local_paths
from quantkit.formats.layout import Contents
from quantkit.formats.output import Output
from quantkit.formats.tokenizer import has_tokenizer
from quantkit.formats.writer import Writer
from quantkit.machine import physical_cores
from quantkit.progress import Progress, silent
from quantkit.workflows.export import Exported, deliver, require_gguf_name
from quantkit.workflows.recipe import DEFAULT, Recipe, load_recipe
from quantkit.workflows.selection import select

if TYPE_CHECKING:
    from quantkit.pipeline.driver import Driver

log = logging.getLogger(__name__)

HELD_OUT_ROW = 256


@dataclass(frozen=True)
class Quantized(Exported):
    scheme: str
    calibration_tokens: int
    resumed_blocks: int
    fallbacks: list[str]  # linears that were rounded to nearest, because their statistics were unusable
    held_out: dict[str, Any] | None


def quantize(
    model: Location,
    output: Location,
    recipe: Location = DEFAULT,
    *,
    calibration: Location | Sequence[Location] | None = None,
    tp: int = 1,
    device: str = "cpu",
    revision: str | None = None,
    progress: Progress = silent,
    **overrides: Any,
) -> Quantized:
    """Quantize a folder or Hub id into `output`. Keyword arguments that are not None override the recipe's keys."""
    start = time.perf_counter()
    require_choice("device", device, ["cpu"])
    overrides["calibration"] = [os.fspath(path) for path in local_paths(calibration or ())] or None
    chosen = load_recipe(recipe).overridden({key: value for key, value in overrides.items() if value is not None})
    source = Checkpoint(model, revision)
    if source.quantization:
        raise QuantkitError(
            f"{source} is already quantized ({source.quantization.format}), and rounding twice adds error. Pass the "
            "original model, or change the format with `quantkit export`."
        )
    target = Output(output, source.files)
    chosen = replace(chosen, format="gguf") if target.is_file and chosen.format == "auto" else chosen
    kind, contents = select(source, chosen, tp)
    require_gguf_name(target, kind, source)
    digests, rows, held_out = _rows(source, chosen)
    companion_files(source.files)  # downloads them now, not after hours of work
    settings = replace(chosen, group_size=contents.schemes[0].group_size, format=kind, calibration=[], description="")
    digest = _weights_digest(source, progress)
    # torch is imported from here on, so that any mistake above is reported at once.
    if chosen.target_bits is not None:
        from quantkit.workflows.budget import spend_bits

        contents = spend_bits(source, contents, kind, chosen.target_bits, rows, progress)
    # GGUF is converted from finished shards, so that it too can resume.
    writer = Writer(source, contents, "gptq" if kind == "gguf" else kind)
    key = hashlib.sha256(repr([__version__, digest, source.config, settings, contents, rows]).encode()).hexdigest()
    with target.writing(key, writer.size * (3 if kind == "gguf" else 1)) as folder:
        driver = _driver(source, contents, chosen, rows, held_out)
        resumed = _write_shards(driver, writer, folder, progress)
        provenance = Provenance(
            base_model=source.files.name,
            base_on_hub=source.files.public_id is not None,
            recipe={key: value for key, value in asdict(settings).items() if key not in ("calibration", "description")},
            calibration_tokens=sum(map(len, rows)),
            calibration_digests=digests,
            quality=_quality(driver) if held_out else None,
        )
        names = writer.finish(folder)
        result = deliver(Checkpoint(folder), names, source.files, target, kind, provenance, start, progress)
    return Quantized(
        **asdict(result),
        scheme="; ".join(map(str, contents.schemes)),
        calibration_tokens=provenance.calibration_tokens,
        resumed_blocks=resumed,
        fallbacks=driver.run.fallbacks,
        held_out=provenance.quality,
    )


def _rows(source: Checkpoint, recipe: Recipe) -> tuple[list[str], list[Row], list[Row]]:
    """The calibration files' digests, their rows, and the held-out rows."""
    paths = local_paths(recipe.calibration) or [bundle.CORPUS]
    if recipe.method == "rtn":
        if recipe.calibration:
            log.warning("The rtn method uses no calibration, so those files are not read.")
        paths = []
    rows = RowReader(source, recipe.seq_len).read(paths, recipe.samples * recipe.seq_len)
    if paths:
        if not rows:
            raise QuantkitError(f"{paths[0]} holds no text. Give a file with some.")
        log.info(f"Calibrating on {sum(map(len, rows)):,} tokens in {len(rows):,} rows.")
    digests = [file_digest(path) for path in paths]
    if not (recipe.held_out_tokens and has_tokenizer(source.files)):
        return digests, rows, []
    reader = RowReader(source, HELD_OUT_ROW)
    fits = reader.tokenizer.backend.get_vocab_size() <= source.vocabulary
    return digests, rows, reader.read([bundle.HELD_OUT], recipe.held_out_tokens) if fits else []


def _weights_digest(source: Checkpoint, progress: Progress) -> str:
    """The same pass finds a damaged weight before hours are spent."""

    def digest(name: str) -> bytes:
        tensor = source.tensor(name)
        require_finite(f"{name} in {source}", tensor)
        return hashlib.sha256(tensor.reshape(-1).view(np.uint8).data).digest()

    names = sorted(source.plain)
    total = hashlib.sha256(repr(names).encode())
    with ThreadPoolExecutor(min(physical_cores(), 4)) as pool:
        for done, own in enumerate(pool.map(digest, names), 1):
            total.update(own)
            progress("Checking the weights", done, len(names))
    return total.hexdigest()


def _driver(source: Checkpoint, contents: Contents, recipe: Recipe, rows: list[Row], held_out: list[Row]) -> "Driver":
    from quantkit.backends.network import Network
    from quantkit.pipeline.autoround import AutoRoundDriver
    from quantkit.pipeline.branch import Plan
    from quantkit.pipeline.driver import Driver

    schemes = {name: linear.scheme for name, linear in contents.packed.items()}
    plan = Plan(schemes, recipe.positive_scales, recipe.iterations, recipe.correction)
    return (AutoRoundDriver if recipe.method == "autoround" else Driver)(Network(source), plan, rows, held_out)


def _write_shards(driver: "Driver", writer: Writer, folder: Path, progress: Progress) -> int:
    """Returns how many blocks an earlier run had finished. Those are replayed, to rebuild the streams."""
    blocks, resumed = writer.source.blocks, 0
    for block in range(blocks):
        progress("Quantizing", block, blocks)
        known = writer.written(folder, block)
        weights = driver.quantize_block(block, known)
        if known is None:
            writer.write(folder, block, weights.__getitem__)
        else:
            resumed += 1
    progress("Quantizing", blocks, blocks)
    for shard in set(writer.shards) - set(range(blocks)):
        writer.write(folder, shard, writer.source.quantized)
    return resumed


def _quality(driver: "Driver") -> dict[str, Any] | None:
    import torch

    from quantkit.evaluation.divergence import compare

    scores = torch.cat([compare(original, result, tokens) for tokens, original, result in driver.held_out_logits()])
    kl, agreement = scores[:, :2].mean(0).tolist()
    return {"kl": kl, "top1_agreement": agreement, "tokens": len(scores)} if math.isfinite(kl) else None
