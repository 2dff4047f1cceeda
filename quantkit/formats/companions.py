"""The files that travel with the weights: config, tokenizer, templates and licences."""

import fnmatch
import re
import shutil
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from quantkit.formats.files import HUB_ID, Files
from quantkit.formats.output import write_json
from quantkit.formats.settings import CONFIG_KEYS
from quantkit.formats.templates import NAMED
from quantkit.formats.tokenizer import TOKENIZER_FILES

MODEL_FILES = (
    *TOKENIZER_FILES,
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
LEGAL_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt", "Notice", "USE_POLICY.md")
LEGAL_NAME = re.compile(r"(licen[cs]e|notice|use_policy|copying)[^/]*", re.IGNORECASE)


def companion_files(source: Files, legal_only: bool = False) -> dict[str, Path]:
    """The usual names are asked for too, since some mirrors of the Hub list nothing."""
    listed = source.names()
    source.find_all([*LEGAL_FILES, *filter(LEGAL_NAME.fullmatch, listed)])
    # As the folder spells them: where case does not count, one file answers to several of those.
    names = list(filter(LEGAL_NAME.fullmatch, Files(source.folder).names()))
    if not legal_only:
        # Code that a config names is copied, never run.
        maps = [source.json(name).get("auto_map") for name in ("config.json", "tokenizer_config.json")]
        names += [f"{module}.py" for module in re.findall(r"'(\w+)\.\w+'", repr(maps))]
        names += [*MODEL_FILES, *fnmatch.filter(listed, f"{NAMED}/*.jinja")]
    return source.find_all(sorted(set(names)))


def copy_files(source: Files, folder: Path, legal_only: bool = False) -> list[str]:
    found = companion_files(source, legal_only)
    for name, path in found.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)
        if name == "tokenizer_config.json" and (public := _without_paths(own := source.json(name))) != own:
            write_json(folder / name, public)
    return list(found)


def _is_hub_id(name: str) -> bool:
    return bool(HUB_ID.fullmatch(name)) and not Path(name).exists()


def _without_paths(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers records where on disk a model came from. Keep only the last part."""
    public = {key: _without_paths(value) if isinstance(value, dict) else value for key, value in config.items()}
    for key, value in config.items():
        if key.endswith(("name_or_path", "_file")) and isinstance(value, str) and not _is_hub_id(value):
            public[key] = PureWindowsPath(value).name
    return public


def _old_rope_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Without these, transformers 4 would silently use the default RoPE. Gemma 3 has one for each kind of layer."""
    both = config.get("rope_parameters") or {}
    rope, local = both.get("full_attention") or both, both.get("sliding_attention") or {}
    keys = {key: rope.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    keys["rope_scaling"] = rope if rope.get("rope_type", "default") != "default" else None
    keys["rope_local_base_freq"] = local.get("rope_theta")
    return {key: own for key, own in keys.items() if own is not None}


def output_config(config: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Every key of the source's config, the new quantization config, and the keys that older readers look for."""
    result = _without_paths(config)
    for section in (result, result.get("text_config") or {}):
        for key in CONFIG_KEYS:
            section.pop(key, None)
        if "dtype" in section:
            section.setdefault("torch_dtype", section["dtype"])
        section |= {key: own for key, own in _old_rope_keys(section).items() if not section.get(key)}
    return result | {"quantization_config": dict(settings)}
