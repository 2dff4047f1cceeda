"""Quantize a model, from its files to a finished output."""

import hashlib
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from quantkit import __version__
from quantkit.errors import QuantkitError
from quantkit.formats.adapter import adapter_files
from quantkit.formats.card import Provenance
from quantkit.formats.checkpoint import Checkpoint, require_finite
from quantkit.formats.companions import companion_files
from quantkit.formats.files import Location
from quantkit.formats.output import Output
from quantkit.formats.source import open_source
from quantkit.formats.writer import Writer
from quantkit.machine import physical_cores
from quantkit.progress import Progress, silent
from quantkit.team import ALONE, Team
from quantkit.workflows.dataset import gather
from quantkit.workflows.device import chosen_device, require_device
from quantkit.workflows.export import Exported, deliver, require_gguf_name
from quantkit.workflows.forecast import Forecast
from quantkit.workflows.recipe import DEFAULT, chosen_recipe
from quantkit.workflows.room import memory_shortfall, require_room_before_download
from quantkit.workflows.selection import select

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Quantized(Exported):
    scheme: str
    calibration_tokens: int
    resumed_blocks: int
    fallbacks: list[str]  # linears that were rounded to nearest, because their statistics were unusable
    starved_experts: list[str]  # those that saw too few tokens, and were rounded on other experts' too
    held_out: dict[str, Any] | None


def quantize(
    model: Location,
    output: Location,
    recipe: Location = DEFAULT,
    *,
    adapter: Location | None = None,
    tp: int = 1,
    device: str = "auto",
    revision: str | None = None,
    team: Team = ALONE,
    progress: Progress = silent,
    **overrides: Any,
) -> Quantized:
    """Quantize a folder or Hub id into `output`. Keyword arguments that are not None override the recipe's keys."""
    start = time.perf_counter()
    require_device(device)
    chosen = chosen_recipe(recipe, overrides)
    if team.size > 1 and chosen.method == "autoround":
        raise QuantkitError("The autoround method runs in one process. Start it without torchrun.")
    require_room_before_download(model, revision, chosen, tp)
    source = open_source(model, revision, adapter)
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
    if data.description:
        log.info(data.description)
    # Now, and not after hours in which a file may have changed or the network gone.
    digests = [own.digest for own in data.sources]
    companion_files(source.files)
    settings = replace(chosen, group_size=contents.schemes[0].group_size, format=kind, calibration=[], description="")
    writer, lengths = Writer(source, contents, kind), list(map(len, data.rows))
    forecast = Forecast(writer, settings, sum(lengths), max(lengths, default=1), team.size)
    if problems := memory_shortfall(forecast, team.neighbours):
        raise QuantkitError(problems[0])
    state = [__version__, _weights_digest(source, progress), source.config, settings, contents, data.rows]
    key = hashlib.sha256(repr([*state, data.spare, data.held_out]).encode()).hexdigest()
    if len(set(team.gather(key))) > 1:
        raise QuantkitError("The processes differ in weights, calibration, recipe or release. Give each the same.")
    # torch is imported from here on, so that any mistake above is reported at once.
    from quantkit.architectures.modules import computing_on
    from quantkit.workflows.budget import spend_bits
    from quantkit.workflows.passes import Passes

    with (
        computing_on(chosen_device(device, forecast, team)),
        target.writing(key, forecast.disk_bytes) if team.leads else target.helping(key, team.rank) as folder,
    ):
        if chosen.target_bits is not None:
            if team.leads:
                contents = spend_bits(source, contents, kind, chosen.target_bits, data.rows, folder, progress)
            writer = Writer(source, contents := team.from_leader(contents), kind)
        outcome, result = Passes(writer, folder, data, team, progress).run(chosen), None
        if team.leads:
            tuned = "" if adapter is None else f" with the adapter {adapter_files(adapter).name}"
            provenance = Provenance(
                base_model=source.files.name + tuned,
                base_on_hub=source.files.public_id is not None and not tuned,
                recipe={key: own for key, own in asdict(settings).items() if key not in ("calibration", "description")},
                calibration_tokens=outcome.tokens,
                calibration_digests=digests,
                quality=outcome.quality,
            )
            names = writer.finish(folder)
            result = deliver(Checkpoint(folder), names, source.files, target, kind, provenance, start, progress)
        result = team.from_leader(result)
    assert result is not None
    return Quantized(
        **asdict(result),
        scheme="; ".join(map(str, contents.schemes)),
        calibration_tokens=outcome.tokens,
        resumed_blocks=outcome.resumed_blocks,
        fallbacks=outcome.fallbacks,
        starved_experts=outcome.starved_experts,
        held_out=outcome.quality,
    )


def _weights_digest(source: Checkpoint, progress: Progress) -> str:
    """The same pass finds a damaged weight before hours are spent."""

    def digest(name: str) -> bytes:
        total = hashlib.sha256()
        for part in source.stored(name).parts():
            require_finite(f"{name} in {source}", part)
            total.update(part.view(np.uint8).data)
        return total.digest()

    names = sorted(source.plain)
    total = hashlib.sha256(repr(names).encode())
    with ThreadPoolExecutor(min(physical_cores(), 4)) as pool:
        for done, own in enumerate(pool.map(digest, names), 1):
            total.update(own)
            progress("Checking the weights", done, len(names))
    return total.hexdigest()
