"""Take a model through the driver into shards: once, or a second time on more tokens."""

import logging
import math
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from quantkit.backends import open_backend
from quantkit.backends.network import Network
from quantkit.calibration.rows import Row
from quantkit.evaluation.divergence import compare
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.files import Files
from quantkit.formats.output import SCRATCH, write_json
from quantkit.formats.writer import Writer
from quantkit.inference.runner import Runner
from quantkit.pipeline.autoround import AutoRoundDriver
from quantkit.pipeline.driver import Driver
from quantkit.pipeline.run import Plan, Run
from quantkit.pipeline.sensitivity import residual_metrics
from quantkit.progress import Progress
from quantkit.workflows.calibrate import continue_rows
from quantkit.workflows.dataset import Calibration, spread
from quantkit.workflows.recipe import Recipe

log = logging.getLogger(__name__)

FISHER_TOKENS = 16384


@dataclass(frozen=True)
class Outcome:
    tokens: int
    resumed_blocks: int
    fallbacks: list[str]
    quality: dict[str, Any] | None


def write_shards(
    writer: Writer,
    folder: Path,
    recipe: Recipe,
    data: Calibration,
    progress: Progress,
) -> Outcome:
    scratch = folder / SCRATCH
    if not recipe.extra_samples:
        return _one_pass(writer, folder, scratch, recipe, data.rows, data.held_out, progress)
    (draft := folder / "first").mkdir(exist_ok=True)
    plain = replace(recipe, fisher=False, rescale=False)
    first = _one_pass(writer, draft, scratch, plain, data.rows, data.held_out, progress)
    writer.finish(draft)
    rows = data.rows + data.spare
    missing = recipe.extra_samples * recipe.seq_len - sum(map(len, data.spare))
    rows += _written_rows(draft, rows, missing, min(recipe.seq_len, writer.source.context), progress)
    second = _one_pass(writer, folder, scratch, recipe, rows, data.held_out, progress)
    before, after = (own.quality["kl"] if own.quality else math.inf for own in (first, second))
    log.info(f"Held-out KL: {before:.4f} on {first.tokens:,} tokens, and {after:.4f} on {second.tokens:,}.")
    if after <= before:
        return replace(second, resumed_blocks=first.resumed_blocks + second.resumed_blocks)
    for shard in map(writer.shard_name, writer.shards):
        shutil.copyfile(draft / shard, partial := folder / "shard.partial")
        partial.replace(folder / shard)
    return first


def _written_rows(draft: Path, rows: list[Row], tokens: int, length: int, progress: Progress) -> list[Row]:
    """The first pass's result writes them: it takes a quarter of the original's memory, and is far quicker."""
    if tokens > 0 and not (draft / "rows.json").exists():
        written = continue_rows(Runner(open_backend(Checkpoint(draft), "cpu")), rows, tokens, length, progress)
        write_json(draft / "rows.json", {"rows": written})
    return Files(draft).json("rows.json").get("rows", [])


def _one_pass(
    writer: Writer,
    folder: Path,
    scratch: Path,
    recipe: Recipe,
    rows: list[Row],
    held_out: list[Row],
    progress: Progress,
) -> Outcome:
    """Blocks that an earlier run has finished are replayed, to rebuild the streams."""
    source = writer.source
    schemes = {name: linear.scheme for name, linear in writer.contents.packed.items()}
    plan = Plan(schemes, recipe.positive_scales, recipe.iterations, recipe.correction, recipe.rescale)
    network, resumed = Network(source), 0
    driver = (AutoRoundDriver if recipe.method == "autoround" else Driver)(network, plan, rows, held_out, scratch)
    if recipe.fisher:
        probe = Run(network, Plan(), spread(rows, FISHER_TOKENS), [], scratch / "backward")
        for name, metric in residual_metrics(probe, progress):
            driver.run.shelf[name] = metric
            driver.run.metrics.add(name)
        del probe
    for block in range(source.blocks):
        progress("Quantizing", block, source.blocks)
        known = writer.written(folder, block)
        weights = driver.quantize_block(block, known)
        if known is None:
            writer.write(folder, block, weights.__getitem__)
        else:
            resumed += 1
    progress("Quantizing", source.blocks, source.blocks)
    for shard in set(writer.shards) - set(range(source.blocks)):
        writer.write(folder, shard, source.quantized)
    return Outcome(sum(map(len, rows)), resumed, driver.run.fallbacks, _quality(driver) if held_out else None)


def _quality(driver: Driver) -> dict[str, Any] | None:
    scores = torch.cat([compare(original, result, tokens) for tokens, original, result in driver.held_out_logits()])
    kl, agreement = scores[:, :2].mean(0).tolist()
    return {"kl": kl, "top1_agreement": agreement, "tokens": len(scores)} if math.isfinite(kl) else None
