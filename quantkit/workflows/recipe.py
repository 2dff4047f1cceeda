"""Recipes: YAML files that say how to quantize, checked when they are loaded."""

import os
import reprlib
import types
import typing
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import yaml

from quantkit import bundle
from quantkit.calibration.records import reading
from quantkit.calibration.sources import Source, sources_of
from quantkit.errors import QuantkitError, require_at_least, require_choice
from quantkit.formats.card import YAML_FAILURES
from quantkit.formats.files import Location, user_path
from quantkit.formats.writer import FORMATS
from quantkit.weights import PER_CHANNEL, Scheme

DEFAULT = "int4"
METHODS = ("gptq", "autoround", "rtn")
KIND_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false", list: "a list of texts"}


@dataclass(frozen=True)
class Recipe:
    description: str = ""
    method: str = "gptq"
    number: str = "int"
    bits: int = 4
    group_size: int | None = None  # None: the largest of 128, 64 and 32 that fits
    target_bits: float | None = None
    symmetric: bool = True
    positive_scales: bool = False
    quantize_activations: bool = False
    skip: list[str] = field(default_factory=list)
    format: str = "auto"
    calibration: list[str] = field(default_factory=list)
    samples: int = 128
    seq_len: int = 512
    pack: bool = False
    extra_samples: int = 0
    correction: float = 0.5
    fisher: bool = False
    rescale: bool = False
    iterations: int = 200
    held_out_tokens: int = 1024

    def __post_init__(self) -> None:
        for own in fields(self):
            _require_kind(own.name, getattr(self, own.name), own.type)
        require_choice("method", self.method, METHODS)
        require_choice("number", self.number, ("int", "fp8"))
        require_choice("bits", self.bits, (4, 8))
        require_choice("format", self.format, ("auto", *FORMATS))
        require_at_least("samples", self.samples, 1)
        require_at_least("seq_len", self.seq_len, 2)
        require_at_least("extra_samples", self.extra_samples, 0)
        require_at_least("iterations", self.iterations, 1)
        require_at_least("held_out_tokens", self.held_out_tokens, 0)
        if self.group_size not in (None, PER_CHANNEL) and (self.group_size < 8 or self.group_size % 8):
            raise QuantkitError(f"group_size must be a multiple of 8, or -1 for whole channels, not {self.group_size}.")
        if not 0 <= self.correction <= 1:
            raise QuantkitError(f"correction must be from 0 to 1, not {self.correction}.")
        if self.target_bits is not None and not 4 < self.target_bits < 9:
            raise QuantkitError(f"target_bits counts scales, so it must be between 4 and 9, not {self.target_bits}.")
        if self.target_bits is not None and (self.bits != 4 or self.method == "rtn"):
            raise QuantkitError("target_bits starts from bits: 4, and needs a method that calibrates.")
        if self.method != "gptq" and (self.extra_samples or self.fisher or self.rescale):
            raise QuantkitError(f"extra_samples, fisher and rescale belong to the gptq method, not {self.method}.")
        if self.method == "autoround" and (self.positive_scales or self.quantize_activations):
            raise QuantkitError("The autoround method has neither positive_scales nor quantize_activations. Use gptq.")
        if self.number == "fp8" and (self.method != "rtn" or not self.quantize_activations):
            raise QuantkitError("FP8 needs method: rtn and quantize_activations: true. Start from the fp8 recipe.")
        if self.quantize_activations and (self.bits, self.group_size, self.symmetric) != (8, PER_CHANNEL, True):
            raise QuantkitError("Quantized activations need bits: 8, group_size: -1 and symmetric: true.")

    def scheme(self, group_size: int) -> Scheme:
        return Scheme(
            self.bits,
            group_size,
            self.symmetric,
            number="float" if self.number == "fp8" else "int",
            activations="dynamic" if self.quantize_activations else "unquantized",
        )

    def overridden(self, changes: dict[str, Any]) -> "Recipe":
        for key in changes:
            require_choice("recipe key", key, [own.name for own in fields(self)])
        return replace(self, **changes)


def _require_kind(key: str, value: Any, annotation: Any) -> None:
    kinds = typing.get_args(annotation) if isinstance(annotation, types.UnionType) else [annotation]
    kinds = [typing.get_origin(kind) or kind for kind in kinds]
    fits = type(value) in kinds or (type(value) is int and float in kinds)
    if not fits or (isinstance(value, list) and not all(isinstance(item, str) and item for item in value)):
        raise QuantkitError(f"{key} must be {KIND_NAMES[kinds[0]]}, not {reprlib.repr(value)}.")


def bundled() -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundle.RECIPES.glob("*.yaml"), key=lambda path: path.stem)}


def chosen_recipe(location: Location, overrides: dict[str, Any]) -> Recipe:
    """A recipe with those of `overrides` that are not None."""
    files = list(map(str, sources_of(overrides.get("calibration") or ())))
    changes = overrides | {"calibration": files or None}
    return load_recipe(location).overridden({key: value for key, value in changes.items() if value is not None})


def load_recipe(location: Location) -> Recipe:
    """A bundled recipe by name, or a file. Its calibration paths are relative to the file."""
    path = bundled().get(os.fspath(location), user_path(location))
    if not path.suffix and not path.is_file():
        require_choice("recipe", os.fspath(location), bundled())
    with reading(path) as file:
        text = file.read()
    try:
        content, tree = yaml.safe_load(text), yaml.compose(text, yaml.SafeLoader)
        if tree is None or not isinstance(content, dict):
            raise QuantkitError("it must hold `key: value` lines.")
        keys = [key.value for key, _ in tree.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise QuantkitError(f"{repeated[0]} is given twice. Keep one.")
        content |= {key: [content[key]] for key in ("skip", "calibration") if isinstance(content.get(key), str)}
        if content.get("group_size") == "auto":
            del content["group_size"]
        recipe = Recipe().overridden(content)
    except (*YAML_FAILURES, QuantkitError) as error:
        raise QuantkitError(f"Recipe {path}: {' '.join(str(error).split())}") from error
    return replace(recipe, calibration=[str(Source.parse(own, path.parent)) for own in recipe.calibration])
