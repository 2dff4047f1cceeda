"""Decide, before any work, which linears a recipe quantizes and how, and whether the result will load."""

import logging
from collections.abc import Sequence
from fnmatch import fnmatchcase

from quantkit.errors import QuantkitError, require_at_least
from quantkit.formats import engines
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.layout import Contents, PackedLinear
from quantkit.formats.settings import identify
from quantkit.formats.writer import FOLDER_FORMATS, require_fit
from quantkit.weights import PER_CHANNEL
from quantkit.workflows.recipe import Recipe

log = logging.getLogger(__name__)

GROUP_SIZES = (128, 64, 32)


def select(source: Checkpoint, recipe: Recipe, tp: int) -> tuple[str, Contents]:
    """Return the output's format and contents."""
    require_at_least("--tp", tp, 1)
    source.require_complete()
    model, family = source.anatomy, source.anatomy.family
    groups = [group for branch in model.branches for group in branch.groups]
    unusual = bool(model.routers) or model.is_recurrent
    if unusual and recipe.method == "autoround":
        raise QuantkitError("The autoround method takes neither experts nor recurrent layers. Use gptq.")
    misread = ["q_proj", "k_proj", "v_proj"] if model.kind == "llama4_text" else []
    if misread:
        log.info("Llama 4's q, k and v stay in 16 bits: engines reorder them on loading, and garble quantized ones.")
    skipped = _skipped(groups, recipe.skip + misread, source.contents.dense)
    shapes = {name: source.linear_shape(name) for group in groups for name in group if name not in skipped}
    if not shapes:
        raise QuantkitError("--skip matches every linear, so nothing is left to quantize.")
    scheme = recipe.scheme(_group_size(shapes, recipe, tp))
    packed = {name: PackedLinear(rows, columns, scheme) for name, (rows, columns) in sorted(shapes.items())}
    contents = Contents(packed, tuple(name for name in source.contents.dense if name not in packed))
    kind = recipe.format
    if kind == "auto":
        plain = scheme.symmetric and scheme.activations == "unquantized" and recipe.target_bits is None
        plain = plain and not unusual and not model.wrapped
        kind = "gptq" if plain or family.transposed else "compressed-tensors"
    if recipe.quantize_activations and family.transposed:
        raise QuantkitError("No format holds gpt2's layers with quantized activations. Use --recipe int8.")
    require_fit(kind, contents, source)
    if recipe.quantize_activations and kind != "compressed-tensors":
        raise QuantkitError(f"The {kind} format cannot record quantized activations. Use --format compressed-tensors.")
    if kind != "gguf":
        _require_loadable(source, kind, contents, tp)
    return kind, contents


def _matches(name: str, pattern: str) -> bool:
    """A pattern is a glob over whole parts of a name: `down_proj`, `layers.0`, `layers.3?.mlp`."""
    return any(fnmatchcase(name, form) for own in (pattern, f"*.{pattern}") for form in (own, f"{own}.*"))


def _skipped(groups: list[list[str]], patterns: list[str], every: Sequence[str]) -> set[str]:
    names = [name for group in groups for name in group]
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in every):
            raise QuantkitError(f"--skip {pattern!r} matches no linear. They have names like {names[-1]}.")
    asked = {name for name in names if any(_matches(name, pattern) for pattern in patterns)}
    skipped = {name for group in groups if asked & set(group) for name in group}
    if extra := sorted(skipped - asked):
        log.warning(f"Engines fuse some linears with others, so {len(extra)} more are skipped, such as {extra[0]}.")
    return skipped


def _group_size(shapes: dict[str, tuple[int, int]], recipe: Recipe, tp: int) -> int:
    def misfit(size: int, ranks: int) -> str | None:
        split = engines.SPLIT_BY_INPUT
        return next((n for n, (_, k) in shapes.items() if k % (size * (ranks if n.endswith(split) else 1))), None)

    if name := misfit(32 // recipe.bits, 1):
        raise QuantkitError(f"{name} has {shapes[name][1]} inputs, which do not fill 32-bit words. Use --skip.")
    fitting = [size for size in GROUP_SIZES if not misfit(size, tp)]
    wanted = recipe.group_size or (fitting or GROUP_SIZES[-1:])[0]
    if wanted != PER_CHANNEL and (name := misfit(wanted, 1 if recipe.group_size else tp)):
        ranks = f" over {tp} ranks" if tp > 1 else ""
        raise QuantkitError(
            f"Groups of {wanted} do not divide the {shapes[name][1]} inputs of {name}{ranks}. These values of "
            f"--group-size fit: {', '.join(map(str, [*fitting, PER_CHANNEL]))} (-1 is per channel)."
        )
    return wanted


def _require_loadable(source: Checkpoint, kind: str, contents: Contents, tp: int) -> None:
    """Refuse what no engine, or not this many ranks, will load. Say at once what vLLM alone will not."""
    settings = FOLDER_FORMATS[kind].settings(contents)
    identify(settings)
    candidate = engines.Candidate(kind, settings, contents, source.config)
    if problems := engines.problems("vllm", candidate, tp):
        if tp > 1 or engines.problems("transformers", candidate, 1):
            raise QuantkitError(f"vLLM would not load the result. {problems[-1]}")
        log.warning(f"transformers will load the result, but vLLM will not. {problems[0]}")
