"""Say whether an engine will load a checkpoint, from its config, headers and scales."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from quantkit.errors import require_at_least, require_choice
from quantkit.formats import engines, gptq
from quantkit.formats.checkpoint import Checkpoint, is_finite
from quantkit.formats.engines import Candidate, Problem, export_to
from quantkit.formats.files import Location
from quantkit.formats.settings import CONFIG_KEYS, Quantization
from quantkit.formats.tensors import INDEX, SINGLE
from quantkit.formats.tokenizer import has_tokenizer


@dataclass(frozen=True)
class Verdict:
    loads: bool
    engine: str
    tp: int
    format: str
    schemes: list[str]
    kernel: str | None
    problems: list[Problem]
    command: str | None


def check(checkpoint: Location, engine: str = "vllm", tp: int = 1, *, revision: str | None = None) -> Verdict:
    require_choice("engine", engine, engines.ENGINES)
    require_at_least("--tp", tp, 1)
    source = Checkpoint(checkpoint, revision)
    source.require_complete()
    found, contents = source.quantization, source.contents
    candidate = Candidate(
        found.format if found else "unquantized", found.settings if found else {}, contents, source.config
    )
    problems = [*(_damage(source, found, engine) if found else ()), *engines.problems(engine, candidate, tp)]
    if not found and any(source.config.get(key) for key in CONFIG_KEYS):
        problems.append(Problem("No weight is quantized, but config.json says so.", "Remove its quantization_config."))
    if engine == "transformers" and not source.files.find_all([SINGLE, INDEX]):
        problems.append(Problem(f"transformers looks for {SINGLE} or its index.", "Rename the weights file."))
    if engine != "transformers" and not has_tokenizer(source.files):
        problems.append(Problem("It has no tokenizer.", "Copy the tokenizer's files from the original model."))
    kernel, command = (
        (None, None) if problems else (engines.kernel(engine, candidate), _command(source, engine, tp, revision))
    )
    return Verdict(
        not problems, engine, tp, candidate.format, list(map(str, contents.schemes)), kernel, problems, command
    )


def _damage(source: Checkpoint, found: Quantization, engine: str) -> Iterator[Problem]:
    scales = {
        f"{name}.{key}": own for name, parts in source.parts.items() for key, own in parts.items() if "scale" in key
    }
    if bad := [name for name, tensor in scales.items() if not is_finite(tensor.read())]:
        others = f", as do {len(bad) - 1} more" if bad[1:] else ""
        yield Problem(f"{bad[0]} holds NaN or infinity{others}.", engines.REQUANTIZE)
    kind = found.format if found.format != "fp8" else "compressed-tensors"
    if (
        "quant_method" not in (source.config.get("quantization_config") or found.settings)
        or found.place != "config.json"
    ):
        yield Problem("config.json does not name the quantization method.", export_to(kind))
    if found.format in ("gptq", "awq") and not found.settings.get("dynamic"):
        usual, declared = source.contents.schemes[0], found.settings
        if (declared.get("bits"), declared.get("group_size", -1)) != (usual.bits, usual.group_size):
            yield Problem(
                f"The config's bits or group_size do not match the tensors, which are {usual}.", export_to(kind)
            )
    if found.layout is gptq.LAYOUT and engine == "transformers":  # the servers never read symmetric zeros
        name, linear = next(iter(source.contents.packed.items()))
        if gptq.names_wrong_version(source.parts[name], linear, found.settings):
            yield Problem(
                "Its zero points are not of the version that the config names: the output would be garbage.",
                export_to(kind),
            )


def _command(source: Checkpoint, engine: str, tp: int, revision: str | None) -> str:
    name = f"./{source}" if str(source).startswith("-") else str(source)
    if engine == "transformers":
        return f"AutoModelForCausalLM.from_pretrained({name!r}{f', revision={revision!r}' if revision else ''})"
    words = (
        ["vllm", "serve", name] if engine == "vllm" else ["python", "-m", "sglang.launch_server", "--model-path", name]
    )
    words += ["--tensor-parallel-size" if engine == "vllm" else "--tp-size", str(tp)] * (tp > 1)
    return shlex.join(words + (["--revision", revision] if revision else []))
