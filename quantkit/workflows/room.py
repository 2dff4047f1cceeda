"""Whether this machine has the memory and disk to fetch and quantize a model."""

import shutil
from dataclasses import replace
from pathlib import Path

from quantkit.errors import QuantkitError, gigabytes
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.files import Location, user_path
from quantkit.formats.writer import Writer
from quantkit.machine import available_memory
from quantkit.workflows.dataset import gather
from quantkit.workflows.forecast import Forecast
from quantkit.workflows.outline import Outline, outline
from quantkit.workflows.recipe import Recipe
from quantkit.workflows.selection import select


def forecast_of(source: Checkpoint, recipe: Recipe, tp: int) -> Forecast:
    kind, contents = select(source, recipe, tp)
    tokens, length = recipe.samples * recipe.seq_len * (recipe.method != "rtn"), recipe.seq_len
    if tokens and recipe.calibration:
        lengths = list(map(len, gather(source, replace(recipe, held_out_tokens=0, extra_samples=0)).rows))
        tokens, length = sum(lengths), max(lengths)
    return Forecast(Writer(source, contents, kind), recipe, tokens, length)


def memory_shortfall(forecast: Forecast, neighbours: int = 1) -> list[str]:
    if (needed := forecast.needed_ram_bytes * neighbours) <= (free := available_memory()):
        return []
    lighter = "" if forecast.recipe.method == "rtn" else ", or choose a lighter recipe: `quantkit plan` compares them"
    return [f"Quantizing needs {gigabytes(needed)} of memory, and {gigabytes(free)} are free. Free some{lighter}."]


def shortfalls(found: Outline, forecast: Forecast | None) -> list[str]:
    problems = memory_shortfall(forecast) if forecast else []
    if found.download:
        from huggingface_hub.constants import HF_HUB_CACHE

        folder = next(own for own in (Path(HF_HUB_CACHE), *Path(HF_HUB_CACHE).absolute().parents) if own.exists())
        if found.download > (free := shutil.disk_usage(folder).free):
            problems.append(
                f"The download takes {gigabytes(found.download)}, and the Hub's cache has {gigabytes(free)} free. "
                "Set HF_HOME to a folder on a larger disk."
            )
    return problems


def require_room_before_download(model: Location, revision: str | None, recipe: Recipe, tp: int) -> None:
    if user_path(model).exists():
        return
    found = outline(model, revision, presets=False)
    if found.download:
        source = found.as_source()
        if problems := shortfalls(found, forecast_of(source, replace(recipe, calibration=[]), tp) if source else None):
            raise QuantkitError(problems[0])
