"""A model's config and the shapes of its tensors, without its weights."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.architectures.blocks import VISION
from quantkit.architectures.families import anatomy_of
from quantkit.architectures.presets import find_preset
from quantkit.errors import QuantkitError
from quantkit.formats.checkpoint import FLOATS, Checkpoint
from quantkit.formats.files import Files, Location, NoFiles, locate
from quantkit.formats.settings import CONFIG_KEYS
from quantkit.formats.tensors import StoredTensor, read_tensors
from quantkit.weights import BFLOAT16, FLOAT8

DTYPES = {"bfloat16": BFLOAT16, "float16": np.dtype(np.float16)}


@dataclass(frozen=True)
class Outline:
    files: Files
    config: dict[str, Any]
    tensors: dict[str, StoredTensor]

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def download(self) -> int:
        return sum(own.nbytes for own in self.tensors.values() if self.files.hub_id and not own.path.is_file())

    def as_source(self) -> Checkpoint | None:
        """What `quantize` would read, or None if it has integer weights already. Its tensors cannot be read."""
        kept = {name: own for name, own in self.tensors.items() if "scale" not in name.rpartition(".")[2]}
        tensors = {name: replace(own, dtype=BFLOAT16) if own.dtype == FLOAT8 else own for name, own in kept.items()}
        packed = any(name.endswith((".qweight", ".weight_packed")) for name in self.tensors)
        if packed or any(own.dtype not in FLOATS for name, own in tensors.items() if name.endswith(".weight")):
            return None
        model = anatomy_of(self.config)
        if model["tie_word_embeddings"] and f"{model.embedding}.weight" in tensors:
            tensors.pop(f"{model.head}.weight", None)
        return Checkpoint.of(self.files, self.config, tensors)


def outline(model: Location, revision: str | None = None, presets: bool = True) -> Outline:
    preset = find_preset(model) if presets and not revision and not Path(model).exists() else None
    if preset and preset.config:
        return Outline(NoFiles(preset.hub_id), preset.config, implied_tensors(preset.config))
    files = locate(model, revision)
    config = files.json("config.json")
    if files.hub_id or any(path.suffix in (".safetensors", ".bin") for path in files.folder.iterdir()):
        return Outline(files, config, read_tensors(files, download=False))
    if any(config.get(key) for key in CONFIG_KEYS):
        raise QuantkitError(f"{files} has no weights, and a quantized model's config does not give its size.")
    return Outline(files, config, implied_tensors(config))


def implied_tensors(config: dict[str, Any]) -> dict[str, StoredTensor]:
    """The tensors that transformers would save."""
    import torch
    from transformers import AutoModelForImageTextToText

    from quantkit.backends.network import empty_model, parsed_config

    model, dtype = anatomy_of(config), DTYPES.get(config.get("dtype") or config.get("torch_dtype") or "")
    tensors = empty_model(model, "config.json")[0].state_dict()
    if model["tie_word_embeddings"]:
        del tensors[f"{model.head}.weight"]
    if model.wrapped:
        with torch.device("meta"):
            whole = AutoModelForImageTextToText.from_config(parsed_config(config))
        tensors |= {model.canonical(name): own for name, own in whole.state_dict().items() if VISION.match(name)}
    shapes = {name: tuple(own.shape) for name, own in tensors.items()}
    return {name: StoredTensor(Path(), 0, dtype or np.dtype(np.float32), shape) for name, shape in shapes.items()}
