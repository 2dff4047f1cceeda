"""Before any download: what a model takes to quantize, to run here and to serve on GPUs."""

from dataclasses import dataclass, replace
from typing import Any

from quantkit.architectures.anatomy import Anatomy
from quantkit.architectures.attention import AttentionShape
from quantkit.architectures.families import anatomy_of
from quantkit.backends.footprint import RUNNING_BYTES, Footprint
from quantkit.errors import gigabytes, require_at_least, require_choice
from quantkit.formats.adapter import adapter_files
from quantkit.formats.files import Location
from quantkit.machine import available_memory, physical_cores
from quantkit.pipeline.budgets import GPU_WORKING_SHARE
from quantkit.workflows.device import require_device
from quantkit.workflows.forecast import Forecast
from quantkit.workflows.outline import Outline, outline
from quantkit.workflows.recipe import DEFAULT, chosen_recipe, load_recipe
from quantkit.workflows.room import forecast_of, shortfalls

# GiB that each offers to a program.
GPUS = {
    "B200": 178,
    "H200": 140,
    "H100": 79.6,
    "A100": 80,
    "A100-40": 40,
    "L40S": 45,
    "RTX-5090": 31.8,
    "RTX-4090": 24,
    "L4": 22.5,
    "A10G": 22.5,
}
USABLE, ENGINE_BYTES = 0.9, 2 * 2**30  # vLLM's default share, and its activations and graphs
USUAL_CONTEXT = 8192
LONG_SECONDS = 24 * 3600
QUICKER = "int4-fast"


@dataclass(frozen=True)
class Planned:
    checkpoint_bytes: int
    download_bytes: int
    context: int
    kv_bytes: int
    generate_ram_bytes: int
    decode_tokens_per_s: float  # the most that this machine's memory allows one sequence, without speculation
    gpus: dict[str, int | None]  # how many of each serve it
    # These are 0 for a checkpoint that is quantized already.
    quantize_ram_bytes: int = 0
    quantize_vram_bytes: int = 0
    quantize_disk_bytes: int = 0
    quantize_seconds: float = 0.0
    scheme: str | None = None
    remarks: tuple[str, ...] = ()


def plan(
    model: Location,
    recipe: Location = DEFAULT,
    *,
    context: int | None = None,
    batch_size: int = 1,
    kv_bits: int = 16,
    gpu: str | None = None,
    tp: int = 1,
    adapter: Location | None = None,
    device: str = "auto",
    revision: str | None = None,
    **overrides: Any,
) -> Planned:
    """Reads only a config and tensor headers. Keyword arguments that are not None override the recipe's keys."""
    require_at_least("--context", context, 1)
    require_at_least("--batch-size", batch_size, 1)
    require_choice("--kv-bits", kv_bits, (16, 8))
    require_device(device)  # neither changes the forecast, but a dry run should stop where the real one would
    if adapter is not None:
        adapter_files(adapter)
    names = list(GPUS) if gpu is None else [_gpu_name(gpu)]
    chosen, found = chosen_recipe(recipe, overrides), outline(model, revision)
    anatomy = anatomy_of(found.config)
    attention, source = AttentionShape.read(anatomy), found.as_source()
    forecast = forecast_of(source, chosen, tp) if source else None
    size = forecast.checkpoint_bytes if forecast else found.size
    context = context or min(USUAL_CONTEXT, anatomy.context)
    kv = batch_size * attention.cache_bytes(context, kv_bits)
    footprint = forecast.footprint if forecast else _stored_footprint(anatomy, found)

    from quantkit.kernels.bandwidth import memory_bandwidth

    result = Planned(
        checkpoint_bytes=size,
        download_bytes=found.download,
        context=context,
        kv_bytes=kv,
        generate_ram_bytes=int(RUNNING_BYTES + footprint.held + kv * (1 + 32 / kv_bits / attention.head_dim)),
        decode_tokens_per_s=memory_bandwidth(physical_cores()) / footprint.read,
        gpus={name: _gpu_count(GPUS[name], size, kv, attention) for name in names},
    )
    result = _with_quantizing(result, forecast, tp) if forecast else result
    remarks = [*result.remarks, *shortfalls(found, forecast)]
    if result.generate_ram_bytes > (free := available_memory()):
        paging = " Experts would be read from disk as they are needed." * (
            result.generate_ram_bytes - footprint.experts < free
        )
        remarks.append(f"Generating at this context does not fit in the {gigabytes(free)} that are free here.{paging}")
    if context > anatomy.context:
        remarks.append(f"This model's config allows only {anatomy.context:,} tokens of context.")
    return replace(result, remarks=tuple(remarks))


def _stored_footprint(anatomy: Anatomy, found: Outline) -> Footprint:
    tensors = {anatomy.canonical(name): tensor for name, tensor in found.tensors.items()}
    settings = found.config.get("quantization_config") or {}
    groups = [own.get("weights") or {} for own in (settings.get("config_groups") or {}).values()]
    narrow = min((own.get("num_bits", 8) for own in groups), default=settings.get("bits", 4)) <= 4
    return Footprint.stored(anatomy, tensors, narrow)


def _gpu_name(given: str) -> str:
    spelt = given.upper().replace(" ", "-").removesuffix("GB").removesuffix("-80")
    name = next((name for name in GPUS if spelt in (name, name.removeprefix("RTX-"), name.replace("-", ""))), spelt)
    require_choice("GPU", name, GPUS)
    return name


def _with_quantizing(result: Planned, forecast: Forecast, tp: int) -> Planned:
    from quantkit.pipeline.rates import measure_rates

    rates, remarks = measure_rates(), []
    seconds = forecast.seconds(rates)
    if seconds > LONG_SECONDS:
        quick = replace(forecast.recipe, method="gptq", extra_samples=0, fisher=False, calibration=[])
        quick = replace(quick, samples=load_recipe(QUICKER).samples, seq_len=load_recipe(QUICKER).seq_len)
        if (sooner := forecast_of(forecast.source, quick, tp).seconds(rates)) < seconds / 1.5:
            remarks.append(f"That is long. --recipe {QUICKER} takes about {sooner / 3600:.0f} hours here.")
    return replace(
        result,
        quantize_ram_bytes=forecast.ram_bytes,
        quantize_vram_bytes=int(forecast.working_bytes / GPU_WORKING_SHARE),
        quantize_disk_bytes=forecast.disk_bytes,
        quantize_seconds=seconds,
        scheme=str(forecast.writer.contents.schemes[0]),
        remarks=tuple(remarks),
    )


def _gpu_count(gibibytes: float, weights: int, kv: int, attention: AttentionShape) -> int | None:
    """The fewest that share the heads and hold it all. Ranks beyond the KV heads repeat the cache."""
    for count in (1, 2, 4, 8, 16, 32):
        each = weights / count + kv / min(count, attention.kv_heads) + ENGINE_BYTES
        if attention.splits_over(count) and each <= USABLE * gibibytes * 2**30:
            return count
    return None
