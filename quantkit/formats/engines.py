"""Will a serving engine load a checkpoint, and on which kernel?

The rules follow the source of vLLM 0.36, SGLang 1.0 and transformers 5.27.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from quantkit.architectures.attention import shares_heads
from quantkit.architectures.blocks import VISION, expert_of, is_head
from quantkit.architectures.families import GATED
from quantkit.formats.layout import Contents, Settings
from quantkit.weights import PER_CHANNEL, Scheme

ENGINES = {"vllm": "vLLM", "sglang": "SGLang", "transformers": "transformers"}
MARLIN_GROUPS = (PER_CHANNEL, 32, 64, 128)
MACHETE_GROUPS = (PER_CHANNEL, 64, 128)
GPTQMODEL_GROUPS = (PER_CHANNEL, 16, 32, 64, 128, 256, 512, 1024)  # for AWQ, up to 128
SPLIT_BY_INPUT = ("o_proj", "down_proj", "c_proj", ".w2", "out_proj", "output_linear")
PACKAGES = {
    "gptq": "optimum and gptqmodel",
    "awq": "gptqmodel",
    "compressed-tensors": "compressed-tensors",
    "auto-round": "auto-round",
    "fp8": "transformers' own FP8 layers",
}
MOST_RANKS = 64
REQUANTIZE = "Quantize the original model with `quantkit quantize`."


@dataclass(frozen=True)
class Problem:
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


@dataclass(frozen=True)
class Candidate:
    """A checkpoint as an engine would see it."""

    format: str
    settings: Settings
    contents: Contents
    config: Mapping[str, Any]

    @property
    def tensors(self) -> str:
        """auto-round wraps another format's tensors."""
        if self.format != "auto-round":
            return self.format
        return "awq" if self.settings["checkpoint_format"] == "awq" else "gptq"


def export_to(kind: str) -> str:
    return f"Convert it with `quantkit export --format {kind}`, which changes no weight."


def problems(engine: str, candidate: Candidate, tp: int) -> list[Problem]:
    rules = [_spelling(engine, candidate), _family(engine, candidate)]
    if engine == "transformers":
        rules.append(_transformers(candidate))
    else:
        rules += [_scheme(engine, candidate, scheme) for scheme in candidate.contents.schemes]
        rules += [_fused(candidate.contents), _tensor_parallel(candidate, tp)]
    return list(dict.fromkeys(problem for rule in rules for problem in rule))


def _spelling(engine: str, candidate: Candidate) -> Iterator[Problem]:
    settings, kind = candidate.settings, candidate.format
    if not candidate.contents.packed:
        return
    if settings.get("quant_method", kind) != kind:
        yield Problem(f"{ENGINES[engine]} does not know quant_method {settings['quant_method']!r}.", export_to(kind))
    elif kind == "auto-round" and engine != "transformers" and settings["checkpoint_format"] == "gptq_v2":
        yield Problem(
            f"{ENGINES[engine]} takes only auto-round's GPTQ and AWQ packings.", export_to("compressed-tensors")
        )


def _family(engine: str, candidate: Candidate) -> Iterator[Problem]:
    name, kind, packed = ENGINES[engine], str(candidate.config.get("model_type")), candidate.contents.packed
    experts = [own.scheme for linear, own in packed.items() if expert_of(linear) is not None]
    compressed = candidate.format == "compressed-tensors"
    if engine == "transformers":
        if experts and kind == "granitemoehybrid":
            yield Problem("transformers takes Granite's experts only stacked and unquantized.", "Serve it with vLLM.")
        elif experts and not compressed and candidate.format != "fp8":
            yield Problem(
                "transformers loads quantized experts only from compressed-tensors.", export_to("compressed-tensors")
            )
        elif not kind.startswith("llama4") and not all(scheme.symmetric for scheme in experts):
            yield Problem("transformers drops the zero points of these experts.", "Quantize without --asymmetric.")
        return
    if engine == "vllm" and kind in ("mamba", "jamba"):
        yield Problem(f"vLLM has had no {kind} model since 0.35.", "Run it with `quantkit generate` or transformers.")
    queries = [own.scheme for linear, own in packed.items() if linear.endswith(".q_proj") and not VISION.match(linear)]
    permuted = engine == "vllm" and compressed and all(scheme.symmetric for scheme in queries)
    if kind.startswith("llama4") and queries and not permuted:
        yield Problem(
            f"{name} reorders Llama 4's queries and keys as it loads them, but not tensors like these, so the output "
            "would be garbage.",
            REQUANTIZE,
        )


def _scheme(engine: str, candidate: Candidate, scheme: Scheme) -> Iterator[Problem]:
    name, tensors = ENGINES[engine], candidate.tensors
    if scheme.activations != "unquantized" or scheme.number == "float":
        if scheme.number == "int" and scheme.group_size != PER_CHANNEL:
            yield Problem(f"{name} runs W8A8 only with per-channel weights.", "Quantize with `--recipe w8a8`.")
        return
    if scheme.bits not in (4, 8) and (candidate.format == "gptq" or engine == "sglang"):
        yield Problem(f"{name} takes 4-bit and 8-bit codes, not {scheme.bits}-bit.", export_to(candidate.format))
    if tensors == "gptq" and not (scheme.symmetric and candidate.settings.get("sym", True)):
        yield Problem(f"{name} refuses asymmetric GPTQ.", export_to("compressed-tensors"))
    if scheme.act_order and (engine == "vllm" or tensors != "gptq" or not candidate.settings.get("desc_act")):
        yield Problem(f"{name} cannot run these act-order groups: it refuses them or ignores g_idx.", REQUANTIZE)
    elif engine == "vllm" and candidate.settings.get("desc_act") and scheme.group_size != PER_CHANNEL:
        yield Problem("vLLM refuses desc_act: true, though these groups are in order.", export_to("gptq"))
    if scheme.group_size not in MARLIN_GROUPS:
        yield Problem(
            f"{name} takes groups of 32, 64 or 128, or whole channels, not {scheme.group_size}.",
            "Quantize with one of those as --group-size.",
        )


def _fused(contents: Contents) -> Iterator[Problem]:
    members: dict[tuple[str, tuple[str, ...]], set[Scheme | None]] = defaultdict(set)
    for name in [*contents.packed, *contents.dense]:
        parent, _, leaf = name.rpartition(".")
        scheme = contents.packed[name].scheme if name in contents.packed else None
        if expert_of(name) is not None:
            members[name.partition(".experts.")[0], ("the experts",)].add(scheme)
        for fused in (("q_proj", "k_proj", "v_proj"), GATED.inputs):
            if leaf in fused and not VISION.match(name):
                members[parent, fused].add(scheme)
    if mixed := [key for key, schemes in members.items() if len(schemes) > 1]:
        parent, fused = mixed[0]
        yield Problem(f"The engine fuses {', '.join(fused)}, and in {parent} they are not quantized alike.", REQUANTIZE)


def _tensor_parallel(candidate: Candidate, tp: int) -> Iterator[Problem]:
    config = candidate.config.get("text_config") or candidate.config
    heads = config.get("num_attention_heads") or config.get("n_head") or tp
    kv_heads = listed if isinstance(listed := config.get("num_key_value_heads"), int) and listed else heads

    if not shares_heads(heads, kv_heads, tp):
        sizes = ", ".join(str(size) for size in range(1, MOST_RANKS + 1) if shares_heads(heads, kv_heads, size))
        yield Problem(f"{tp} ranks cannot share {heads} attention heads and {kv_heads} KV heads.", f"Use --tp {sizes}.")
        return
    split = {name: own for name, own in candidate.contents.packed.items() if name.endswith(SPLIT_BY_INPUT)}
    for name, linear in split.items():
        group = linear.scheme.group_size
        if (tp > 1 or linear.scheme.number == "int") and linear.columns % (tp * max(group, 32 // linear.scheme.bits)):
            fits = [size for size in (128, 64, 32) if all(own.columns % (tp * size) == 0 for own in split.values())]
            yield Problem(
                f"With --tp {tp}, each rank gets {linear.columns / tp:g} inputs of {name}, "
                f"which cuts a group of {group}.",
                f"Quantize with --group-size {fits[0] if fits else PER_CHANNEL}, or use fewer ranks.",
            )
            return


def _transformers(candidate: Candidate) -> Iterator[Problem]:
    contents, settings = candidate.contents, candidate.settings
    if candidate.format in ("gptq", "awq"):
        if len({(scheme.bits, scheme.group_size) for scheme in contents.schemes}) > 1:
            yield Problem(
                "transformers takes one width and group size for all layers.", export_to("compressed-tensors")
            )
        sizes = GPTQMODEL_GROUPS if candidate.format == "gptq" else GPTQMODEL_GROUPS[:5]
        if odd := [scheme.group_size for scheme in contents.schemes if scheme.group_size not in sizes]:
            yield Problem(f"gptqmodel has no kernel for groups of {odd[0]}.", export_to("compressed-tensors"))
        if any(map(is_head, contents.packed)):
            yield Problem("transformers cannot load a quantized head in this format.", export_to("compressed-tensors"))
    if candidate.format == "gptq" and contents.skipped and not settings.get("modules_in_block_to_quantize"):
        yield Problem(f"transformers would expect {contents.skipped[0]} to be quantized.", export_to("gptq"))
    version_1 = candidate.format == "gptq" and settings["checkpoint_format"] == "gptq"
    if version_1 and not settings.get("sym", True) and "gptqmodel" not in str(settings.get("meta")):
        yield Problem("gptqmodel refuses asymmetric version 1 files that it did not write.", export_to("gptq"))
    if candidate.format == "compressed-tensors" and any(scheme.act_order for scheme in contents.schemes):
        yield Problem("compressed-tensors no longer loads act-order groups.", export_to("gptq"))


def kernel(engine: str, candidate: Candidate) -> str:
    if not candidate.contents.packed:
        return "unquantized"
    if engine == "transformers":
        both = candidate.format == "auto-round" and candidate.tensors == "awq"
        return f"through {PACKAGES[candidate.format]}{' and gptqmodel, without which it loads as noise' * both}"
    return "; ".join(dict.fromkeys(_kernel(engine, candidate.contents, own) for own in candidate.contents.schemes))


def _kernel(engine: str, contents: Contents, scheme: Scheme) -> str:
    if scheme.number == "float":
        return "FP8 tensor cores, or weight-only Marlin on GPUs without them"
    if scheme.activations != "unquantized":
        return "int8 tensor cores"
    if scheme.bits not in (4, 8):
        return "Humming"
    widths = [
        own.columns
        for name, own in contents.packed.items()
        if expert_of(name) is not None and not name.endswith(SPLIT_BY_INPUT)
    ]
    if any(width % 128 for width in widths):
        return "Marlin, and a slower fallback for the experts"
    elsewhere = "Marlin" if scheme.symmetric or scheme.bits == 4 else "a slower fallback"
    if engine == "sglang":
        return elsewhere
    tiled = all(own.columns % 64 == 0 and own.rows % 128 == 0 for own in contents.packed.values())
    if tiled and scheme.group_size in MACHETE_GROUPS:
        return f"Machete on Hopper, {elsewhere} on other GPUs"
    return elsewhere if tiled else f"{elsewhere}, with some layers padded (slower)"
