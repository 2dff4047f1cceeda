"""Take a model through the driver into shards: once, or a second time on more tokens."""

import gc
import logging
import math
import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quantkit.backends import open_backend
from quantkit.backends.network import Network
from quantkit.calibration.rows import Row
from quantkit.evaluation.divergence import compare
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.files import Files
from quantkit.formats.output import SCRATCH, write_json
from quantkit.formats.writer import OUTSIDE, Writer
from quantkit.inference.runner import Runner
from quantkit.pipeline.autoround import AutoRoundDriver
from quantkit.pipeline.budgets import FISHER_TOKENS
from quantkit.pipeline.driver import Driver
from quantkit.pipeline.results import Results
from quantkit.pipeline.run import Plan, Run
from quantkit.pipeline.sensitivity import residual_metrics
from quantkit.pipeline.snapshots import Snapshots
from quantkit.progress import Progress
from quantkit.team import Team
from quantkit.workflows.continuation import continue_rows
from quantkit.workflows.dataset import Calibration, spread
from quantkit.workflows.recipe import Recipe

log = logging.getLogger(__name__)

OUTCOME, ROWS = "outcome.json", "rows.json"
WORST_LAYERS = 3


@dataclass(frozen=True)
class Outcome:
    tokens: int
    resumed_blocks: int
    fallbacks: list[str]
    starved_experts: list[str]
    quality: dict[str, Any] | None


@dataclass(frozen=True)
class Passes:
    """Only the leader writes shards. In the others' `staging` lie just their activations."""

    writer: Writer
    staging: Path
    data: Calibration
    team: Team
    progress: Progress

    def run(self, recipe: Recipe) -> Outcome:
        if not recipe.extra_samples:
            return self._one(self.staging, recipe, self.data.rows)
        (draft := self.staging / "first").mkdir(exist_ok=True)
        first = self._one(draft, replace(recipe, fisher=False, rescale=False), self.data.rows)
        written = self.team.from_leader(self._written_rows(draft, recipe) if self.team.leads else [])
        second = self._one(self.staging, recipe, self.data.rows + self.data.spare + written)
        before, after = (own.quality["kl"] if own.quality else math.inf for own in (first, second))
        log.info(f"Held-out KL: {before:.4f} on {first.tokens:,} tokens, and {after:.4f} on {second.tokens:,}.")
        if after <= before:
            return replace(second, resumed_blocks=first.resumed_blocks + second.resumed_blocks)
        for shard in map(self.writer.shard_name, self.writer.shards if self.team.leads else ()):
            shutil.copyfile(draft / shard, self.staging / shard)
        return first

    def _written_rows(self, draft: Path, recipe: Recipe) -> list[Row]:
        """The first pass's result writes them: it takes a quarter of the original's memory, and is far quicker."""
        tokens = recipe.extra_samples * recipe.seq_len - sum(map(len, self.data.spare))
        if tokens > 0 and not (draft / ROWS).exists():
            self.writer.finish(draft)
            on_gpu = torch.get_default_device().type == "cuda"
            runner = Runner(open_backend(Checkpoint(draft), "auto" if on_gpu else "cpu"))
            length = min(recipe.seq_len, self.writer.source.context)
            rows = continue_rows(runner, self.data.rows + self.data.spare, tokens, length, self.progress)
            write_json(draft / ROWS, {"rows": rows})
            del runner
            gc.collect()  # or its weights stay through the second pass, and Windows cannot remove their files
        return Files(draft).json(ROWS).get("rows", [])

    def _one(self, folder: Path, recipe: Recipe, rows: list[Row]) -> Outcome:
        source = self.writer.source
        if finished := self.team.from_leader(Files(folder).json(OUTCOME)):
            return replace(Outcome(**finished), resumed_blocks=source.blocks)
        results = Results(self.writer, folder, self.team)
        outcome = self._through_blocks(self._driver(recipe, rows), results)
        results.close(OUTSIDE.block)  # only now, since the driver has the head mapped
        if self.team.leads:
            write_json(folder / OUTCOME, asdict(outcome))
        return outcome

    def _driver(self, recipe: Recipe, rows: list[Row]) -> Driver:
        schemes = {name: linear.scheme for name, linear in self.writer.contents.packed.items()}
        plan = Plan(schemes, recipe.positive_scales, recipe.iterations, recipe.correction, recipe.rescale)
        network, scratch = Network(self.writer.source), self.staging / SCRATCH
        kind = AutoRoundDriver if recipe.method == "autoround" else Driver
        driver = kind(network, plan, rows, self.data.held_out, scratch, self.team)
        if recipe.fisher:
            probe = Run(network, Plan(), spread(rows, FISHER_TOKENS), [], scratch / "backward", self.team)
            for name, metric in residual_metrics(probe, self.progress):
                driver.run.shelf[name] = metric
                driver.run.metrics.add(name)
        return driver

    def _through_blocks(self, driver: Driver, results: Results) -> Outcome:
        """Blocks that an earlier run finished after its last snapshot are replayed, to rebuild the streams."""
        blocks = self.writer.source.blocks
        finished = results.finished_blocks
        snapshots = Snapshots(driver.run, results.folder)
        for block in range(snapshots.restore(finished), blocks):
            self.progress("Quantizing", block, blocks)
            driver.quantize_block(block, results)
            snapshots.save_if_due(block + 1)
        self.progress("Quantizing", blocks, blocks)
        quality = self._quality(driver)
        return Outcome(driver.run.tokens, finished, sorted(results.fallbacks), sorted(results.starved), quality)

    def _quality(self, driver: Driver) -> dict[str, Any] | None:
        own = [compare(original, result, tokens).cpu() for tokens, original, result in driver.held_out_logits()]
        if not (scores := [part for theirs in self.team.gather(own) for part in theirs]):
            return None
        kl, agreement = torch.cat(scores)[:, :2].mean(0).tolist()
        growth = np.sum(self.team.gather(driver.error_growth()), 0) / (tokens := sum(map(len, scores)))
        branches = zip(self.writer.source.anatomy.branches, growth.tolist(), strict=True)
        worst = [(own.name, value) for own, value in sorted(branches, key=lambda own: -own[1])[:WORST_LAYERS]]
        quality = {"kl": kl, "top1_agreement": agreement, "tokens": tokens}
        quality["text"] = "calibration" if self.data.own_held_out else "bundled"
        quality["worst_layers"] = [{"name": name, "added_error": value} for name, value in worst if value > 0]
        return quality if math.isfinite(kl) else None
