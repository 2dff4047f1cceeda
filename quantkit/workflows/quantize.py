"""Quantize a model, from its files to a finished output."""

import hashlib
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from quantkit import __version__
from quantkit.errors import QuantkitError, require_choice
from quantkit.formats.card import Provenance
from quantkit.formats.checkpoint import Checkpoint, require_finite
from quantkit.formats.companions import companion_files
from quantkit.formats.files import Location, local_paths
from quantkit.formats.output import Output
from quantkit.formats.writer import Writer
from quantkit.machine import physical_cores
from quantkit.progress import Progress, silent
from quantkit.workflows.dataset import gather
from quantkit.workflows.export import Exported, deliver, require_gguf_name
from quantkit.workflows.recipe import DEFAULT, load_recipe
from quantkit.workflows.selection import select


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
    data = gather(source, chosen)
    companion_files(source.files)  # downloads them now, not after hours of work
    settings = replace(chosen, group_size=contents.schemes[0].group_size, format=kind, calibration=[], description="")
    digest = _weights_digest(source, progress)
    key = hashlib.sha256(repr([__version__, digest, source.config, settings, contents, data.rows]).encode()).hexdigest()
    # torch is imported from here on, so that any mistake above is reported at once.
    from quantkit.workflows.budget import spend_bits
    from quantkit.workflows.passes import write_shards

    # GGUF is converted from finished shards, so that it too can resume.
    writer = Writer(source, contents, "gptq" if kind == "gguf" else kind)
    copies = 1 + 2 * (kind == "gguf") + bool(chosen.extra_samples)
    with target.writing(key, int(writer.size * copies * (chosen.target_bits or 4) / 4)) as folder:
        if chosen.target_bits is not None:
            contents = spend_bits(source, contents, kind, chosen.target_bits, data.rows, folder, progress)
            writer = Writer(source, contents, writer.kind)
        outcome = write_shards(writer, folder, chosen, data, progress)
        provenance = Provenance(
            base_model=source.files.name,
            base_on_hub=source.files.public_id is not None,
            recipe={key: value for key, value in asdict(settings).items() if key not in ("calibration", "description")},
            calibration_tokens=outcome.tokens,
            calibration_digests=data.digests,
            quality=outcome.quality,
        )
        names = writer.finish(folder)
        result = deliver(Checkpoint(folder), names, source.files, target, kind, provenance, start, progress)
    return Quantized(
        **asdict(result),
        scheme="; ".join(map(str, contents.schemes)),
        calibration_tokens=provenance.calibration_tokens,
        resumed_blocks=outcome.resumed_blocks,
        fallbacks=outcome.fallbacks,
        held_out=provenance.quality,
    )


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
