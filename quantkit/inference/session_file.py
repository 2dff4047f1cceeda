"""A saved session: a safetensors file with its history as JSON, and the full pages of its KV cache."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from itertools import count, takewhile
from pathlib import Path

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.formats.tensors import StoredTensor, read_shard, write_shard
from quantkit.inference.history import History

KEY, VERSION = "quantkit_session", 1


def _tensors(path: Path) -> dict[str, StoredTensor]:
    if not path.is_file():
        raise QuantkitError(f"There is no saved session at {path}.")
    try:
        tensors = read_shard(path)
    except QuantkitError:
        tensors = {}
    if KEY not in tensors:
        raise QuantkitError(f"{path} is not a saved session, or it is damaged. Choose another file.")
    return tensors


def write(path: Path, history: History, vocabulary: str, cache: str, pages: list[np.ndarray]) -> None:
    if path.exists():
        _tensors(path)
    record = {"version": VERSION, "vocabulary": vocabulary, "cache": cache, "history": asdict(history)}
    tensors = {str(number): page for number, page in enumerate(pages)}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        write_shard(new := Path(folder, KEY), tensors | {KEY: np.frombuffer(json.dumps(record).encode(), np.uint8)})
        new.chmod(0o600)
        new.replace(path)


def read(path: Path, vocabulary: str, cache: str, page_bytes: int) -> tuple[History, Iterator[np.ndarray]]:
    """There are no pages unless `cache` is the kind that was saved."""
    tensors = _tensors(path)
    try:
        record = json.loads(tensors[KEY].read().tobytes())
        if record["version"] > VERSION:
            raise QuantkitError(f"A later release of quantkit saved {path}. Upgrade to open it.")
        if record["vocabulary"] != vocabulary:
            raise QuantkitError(f"{path} was saved with another tokenizer. Load the model that it was saved with.")
        history, usable = History(**record["history"]), record["cache"] == cache
    except (ValueError, TypeError, KeyError) as error:
        raise QuantkitError(f"{path} is damaged: {error}.") from error
    pages = takewhile(lambda own: usable and own and own.nbytes == page_bytes, (tensors.get(str(n)) for n in count()))
    return history, (own.read().ravel().view(np.uint8) for own in pages if own)
