"""An original model as people have it: in FP8, as a Trainer's checkpoint, or as a base and an adapter."""

import logging
import re
from functools import partial
from pathlib import Path

import numpy as np

from quantkit.formats.adapter import adapter_files, merged
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.files import Files, Location
from quantkit.formats.tensors import ComputedTensor, StoredTensor
from quantkit.formats.tokenizer import TOKENIZER_FILES, has_tokenizer
from quantkit.weights import BFLOAT16

log = logging.getLogger(__name__)

CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale")


class _WithTokenizer(Files):
    """A model's files, but another folder's tokenizer."""

    def __init__(self, model: Files, tokenizer: Files) -> None:
        super().__init__(model.folder)
        self.hub_id, self._model, self._tokenizer = model.hub_id, model, tokenizer

    def find(self, name: str) -> Path | None:
        return (self._tokenizer if name in TOKENIZER_FILES else self._model).find(name)


def open_source(location: Location, revision: str | None = None, adapter: Location | None = None) -> Checkpoint:
    """FP8 is widened and the adapter merged, a tensor at a time as they are read. Integer weights stay as they are."""
    tuning = None if adapter is None else adapter_files(adapter)
    source = Checkpoint(location, revision)
    if source.quantization and all(scheme.number == "float" for scheme in source.contents.schemes):
        log.info(f"{source} is in FP8, so that is the original that quality is measured against.")
        source = Checkpoint.of(source.files, source.config, _widened(source))
    if tuning and not source.quantization:
        source = Checkpoint.of(source.files, *merged(source, tuning))
    homes = [tuning, source.files, *(_run_folder(own) for own in (tuning, source.files) if own)]
    if (home := next((own for own in homes if own and has_tokenizer(own)), source.files)) is not source.files:
        source.files = _WithTokenizer(source.files, home)
    return source


def _run_folder(files: Files) -> Files | None:
    """A Trainer often saves the tokenizer only beside its checkpoints."""
    folder = files.folder.resolve()
    return Files(folder.parent) if re.fullmatch(r"checkpoint-\d+", folder.name) else None


def _widened(source: Checkpoint) -> dict[str, StoredTensor]:
    def matrix(name: str) -> np.ndarray:
        return source.quantized(name).dequantize()

    return {name: tensor for name, tensor in source.plain.items() if not name.endswith(CACHE_SCALES)} | {
        f"{name}.weight": ComputedTensor.like(parts["weight"], partial(matrix, name), BFLOAT16)
        for name, parts in source.parts.items()
    }
