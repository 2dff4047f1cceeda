"""Find a checkpoint's quantization config, in any of its spellings, and the tensor layout that it stands for."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.formats import auto_round, awq, compressed_tensors, fp8, gptq
from quantkit.formats.files import Files
from quantkit.formats.layout import Layout, Settings

log = logging.getLogger(__name__)

CONFIG_KEYS = ("quantization_config", "compression_config")
SIDECARS = ("quantize_config.json", "quant_config.json", "quantization_config.json")
OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}
DECISIVE_KEYS = ("quant_method", "bits", "group_size", "sym", "desc_act", "checkpoint_format")
# These change the arithmetic, so ignoring them would give garbage.
UNIMPLEMENTED_KEYS = ("transform_config", "spinquant_config", "rotation_config", "kv_cache_scheme", "adapter")


@dataclass(frozen=True)
class Quantization:
    format: str  # gptq, awq, compressed-tensors, auto-round or fp8
    layout: Layout
    settings: dict[str, Any]
    place: str  # the file that the config was found in


def find_quantization(files: Files, config: Mapping[str, Any]) -> Quantization | None:
    found = [
        ("config.json", section[key])
        for section in (config, config.get("text_config") or {})
        for key in CONFIG_KEYS
        if section.get(key)
    ]
    found += [(name, files.json(name)) for name in files.find_all(SIDECARS)]
    if not found:
        return None
    settings: dict[str, Any] = {}
    for place, section in found:
        if not isinstance(section, dict):
            raise QuantkitError(f"The quantization config in {place} of {files} is not a JSON object.")
        # Early compressed-tensors nests its config in another.
        for old_key, value in ((section.get("quantization_config") or {}) | section).items():
            key = OLD_KEYS.get(old_key) or old_key
            if settings.setdefault(key, value) != value and key in DECISIVE_KEYS:
                log.warning(
                    f"{place} says {key} is {value!r}, and {found[0][0]} says {settings[key]!r}. Where the tensors "
                    f"do not decide, {found[0][0]} does."
                )
    _refuse_unimplemented(settings)
    return Quantization(*identify(settings), settings, found[0][0])


def _refuse_unimplemented(settings: Settings) -> None:
    changed = [key for key in UNIMPLEMENTED_KEYS if settings.get(key)]
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        changed.append("sparsity_config")
    if settings.get("is_marlin_format"):
        changed.append("Marlin packing")
    for section in (settings, *(settings.get("extra_config") or {}).values()):
        if (section.get("bits") or 4) < 16 and (kind := section.get("data_type", "int")) not in ("int", "int_sym"):
            changed.append(f"data_type {kind}")
        if (section.get("act_bits") or 16) < 16:
            changed.append(f"act_bits {section['act_bits']}")
    if changed:
        raise _refusal(changed[0])


def identify(settings: dict[str, Any]) -> tuple[str, Layout]:
    # Old sidecars name no method, and only AWQ's have `zero_point`.
    method = str(settings.get("quant_method", "awq" if "zero_point" in settings else "gptq")).lower()
    if settings.get("config_groups") is not None:
        kinds = [settings.get("format"), *(group.get("format") for group in settings["config_groups"].values())]
        if unknown := [kind for kind in kinds if kind and kind not in compressed_tensors.STORAGE]:
            raise _refusal(f"compressed-tensors format {unknown[0]}")
        return "compressed-tensors", compressed_tensors.LAYOUT
    if method in ("auto-round", "intel/auto-round", "auto_round"):
        settings["checkpoint_format"] = auto_round.packing(settings)
        return "auto-round", awq.LAYOUT if settings["checkpoint_format"] == "awq" else gptq.LAYOUT
    if method == "fp8":
        return method, fp8.LAYOUT
    if method not in ("gptq", "awq"):
        raise _refusal(f"quant_method {method}")
    keys, known = ("checkpoint_format", "format"), ("gptq", "gptq_v2")
    if method == "awq":
        keys, known = ("version", "format"), ("gemm", "gemm")
    packing = str(settings.get(keys[0]) or settings.get(keys[1]) or known[0]).lower()
    if packing not in known:
        raise _refusal(f"{method.upper()}'s {packing} packing")
    settings["checkpoint_format"] = packing
    return method, awq.LAYOUT if method == "awq" else gptq.LAYOUT


def _refusal(feature: str) -> QuantkitError:
    return QuantkitError(
        f"This checkpoint uses {feature}, which quantkit does not implement. Run it with the tool that wrote it, or "
        "give its original model to `quantkit quantize`."
    )
