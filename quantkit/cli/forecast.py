"""The plan command."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

import quantkit
from quantkit.cli.common import Json, KvBits, Model, Recipe, Revision, show, size

if TYPE_CHECKING:
    from quantkit.workflows.plan import Planned


def plan(
    model: Model,
    recipe: Recipe = "int4",
    context: Annotated[int | None, Option(help="Tokens in each sequence. Default: 8192.")] = None,
    batch_size: Annotated[int, Option(help="Sequences at once.")] = 1,
    kv_bits: KvBits = 16,
    gpu: Annotated[str | None, Option(metavar="NAME", help="Such as H100. Default: several.")] = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Forecast size, memory and time. It reads only a model's config and tensor headers."""
    options = {"context": context, "batch_size": batch_size, "kv_bits": kv_bits, "gpu": gpu, "revision": revision}
    show_plan(quantkit.plan(model, recipe, **options), as_json)  # type: ignore[arg-type]


def show_plan(result: "Planned", as_json: bool) -> None:
    lines = [f"Checkpoint   {size(result.checkpoint_bytes)}, {result.scheme or 'quantized already'}"]
    lines += [f"Download     {size(result.download_bytes)}"] * bool(result.download_bytes)
    if result.scheme:
        ram, vram = size(result.quantize_ram_bytes), size(result.quantize_vram_bytes)
        lines.append(f"Quantizing   about {_duration(result.quantize_seconds)} on this CPU")
        lines.append(f"             {ram} of RAM, {size(result.quantize_disk_bytes)} of disk; a GPU would need {vram}")
    counts = ", ".join(f"{count} x {name}" for name, count in result.gpus.items() if count)
    lines += [
        f"KV cache     {size(result.kv_bytes)} at {result.context:,} tokens",
        f"Generating   {size(result.generate_ram_bytes)} of RAM, up to {result.decode_tokens_per_s:.3g} tokens/s",
        f"Serving      {counts or 'does not fit on 32 GPUs'}",
    ]
    show(result, as_json, *lines, *result.remarks)


def _duration(seconds: float) -> str:
    unit, name = next(
        own for own in ((86400, "days"), (3600, "hours"), (60, "minutes"), (0, "s")) if seconds >= 2 * own[0]
    )
    return f"{seconds / unit:.1f} {name}" if unit else f"{seconds:.0f} s"
