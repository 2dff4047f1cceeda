"""Commands that write or inspect checkpoints."""

import logging
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

import quantkit
from quantkit.cli.common import SOURCES, Adapter, Checkpoint, Json, Model, Recipe, Revision, Tp, show, size
from quantkit.cli.forecast import show_plan
from quantkit.cli.progress import progress_display
from quantkit.team import joined

if TYPE_CHECKING:
    from quantkit.workflows.export import Exported

Output = Annotated[str, Option("--output", "-o", metavar="OUT", help="The folder, or .gguf file, to write.")]
FORMATS = "gptq, awq, compressed-tensors, auto-round or gguf"


def quantize(
    model: Model,
    output: Output,
    recipe: Recipe = "int4",
    method: Annotated[str | None, Option(help="gptq, autoround or rtn.")] = None,
    bits: Annotated[int | None, Option(help="4 or 8.")] = None,
    group_size: Annotated[int | None, Option(help="Weights that share a scale; -1 is a whole channel.")] = None,
    target_bits: Annotated[float | None, Option(help="Mix in smaller groups and 8 bits, up to this mean.")] = None,
    asymmetric: Annotated[bool, Option("--asymmetric", help="Give each group a zero point.")] = False,
    positive_scales: Annotated[bool, Option("--positive-scales", help="For kernels that drop a scale's sign.")] = False,
    skip: Annotated[list[str] | None, Option(metavar="PATTERN", help="Leave linears in 16 bits. Repeatable.")] = None,
    adapter: Adapter = None,
    format: Annotated[str | None, Option(help=f"auto, {FORMATS}.")] = None,
    tp: Tp = 1,
    calibration: Annotated[list[str] | None, Option(metavar="SOURCE", help=SOURCES)] = None,
    samples: Annotated[int | None, Option(help="Calibrate on up to this many times --seq-len tokens.")] = None,
    seq_len: Annotated[int | None, Option(help="The most tokens in a calibration row.")] = None,
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    dry_run: Annotated[bool, Option("--dry-run", help="Only forecast size, memory and time.")] = False,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Quantize a model, one block at a time. Run it again to resume."""
    options: dict[str, Any] = {
        "method": method,
        "bits": bits,
        "group_size": group_size,
        "target_bits": target_bits,
        "symmetric": False if asymmetric else None,
        "positive_scales": positive_scales or None,
        "skip": skip or None,
        "format": format,
        "tp": tp,
        "calibration": calibration,
        "samples": samples,
        "seq_len": seq_len,
        "adapter": adapter,
        "device": device,
        "revision": revision,
    }
    if dry_run:
        return show_plan(quantkit.plan(model, recipe, **options), as_json)
    with joined() as team, progress_display() as progress:
        options["team"] = team
        if not team.leads:
            logging.getLogger("quantkit").setLevel(logging.ERROR)
            quantkit.quantize(model, output, recipe, **options)
            return None
        result = quantkit.quantize(model, output, recipe, progress=progress, **options)
    lines = [_written(result), f"Scheme: {result.scheme}, calibrated on {result.calibration_tokens:,} tokens."]
    if quality := result.held_out:
        text = "your data" if quality["text"] == "calibration" else "the bundled text"
        lines.append(f"KL to the original: {quality['kl']:.4f}, on {quality['tokens']:,} held-out tokens of {text}.")
        if worst := [f"{own['name']} ({own['added_error']:.2%})" for own in quality["worst_layers"]]:
            lines.append(f"Layers that add most error to the residual: {', '.join(worst)}.")
    if result.resumed_blocks:
        lines.append(f"Resumed {result.resumed_blocks} finished blocks.")
    if starved := result.starved_experts:
        lines.append(
            f"Experts that saw too few tokens, and were calibrated on others' too: {len(starved)}, such as "
            f"{starved[0]}. More --samples, or more varied text, would reach them."
        )
    if result.fallbacks:
        lines.append(f"Rounded to nearest for want of usable statistics: {', '.join(result.fallbacks)}.")
    return show(result, as_json, *lines, _next(result, "generate", "Why is the sky blue?"))


def export(
    checkpoint: Checkpoint,
    output: Output,
    format: Annotated[str, Option(help=f"{FORMATS}.")],
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Repack a checkpoint in another format. No weight changes."""
    with progress_display() as progress:
        result = quantkit.export(checkpoint, output, format, revision=revision, progress=progress)
    show(result, as_json, _written(result), _next(result, "check"))


def _written(result: "Exported") -> str:
    return (
        f"Wrote {result.output} ({result.format}, {size(result.size_bytes)}) in {result.seconds:.0f} s: "
        f"{result.bits_per_weight:.2f} bits per quantized weight, "
        f"{result.model_bits_per_weight:.2f} over the whole model."
    )


def _next(result: "Exported", command: str, *arguments: str) -> str:
    if result.format != "gguf":
        return f"Next: {shlex.join(['quantkit', command, result.output, *arguments])}"
    path = Path(result.output)
    return f"Next: {shlex.join(['llama-cli', '-m', str(path / 'model.gguf' if path.is_dir() else path)])}"


def check(
    checkpoint: Checkpoint,
    engine: Annotated[str, Option(help="vllm, sglang or transformers.")] = "vllm",
    tp: Tp = 1,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Say whether an engine will load a checkpoint, and how."""
    verdict = quantkit.check(checkpoint, engine, tp, revision=revision)
    subject = f"{checkpoint} ({'; '.join([verdict.format, *verdict.schemes])})"
    where = f"{engine} at --tp {tp}" if tp > 1 else engine
    if verdict.loads:
        show(verdict, as_json, f"{subject} loads on {where}.", f"Kernel: {verdict.kernel}.", str(verdict.command))
        return
    show(verdict, as_json, f"{subject} will not run on {where}.", *(f"- {problem}" for problem in verdict.problems))
    raise Exit(1)


def recipes(as_json: Json = False) -> None:
    """List the bundled recipes."""
    from quantkit.workflows.recipe import bundled, load_recipe

    loaded = {name: load_recipe(name) for name in bundled()}
    lines = [f"{name:<{max(map(len, loaded))}}  {recipe.description}" for name, recipe in loaded.items()]
    show({"recipes": [{"name": name, **asdict(recipe)} for name, recipe in loaded.items()]}, as_json, *lines)
