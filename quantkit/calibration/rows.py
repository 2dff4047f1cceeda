"""Turn files into rows of tokens. Each sample is a row of its own, and a long one is cut into several."""

import random
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from quantkit.calibration.records import numbered_lines, parse_json, reading
from quantkit.errors import QuantkitError
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.tokenizer import Tokenizer

Row = list[int]
KINDS = ("input_ids", "messages", "text")
TABLES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".gz", ".zip", ".zst")
CHARACTERS_PER_PIECE_TOKEN = 16  # long texts are sampled in pieces of about four rows, so that few are tokenized


class RowReader:
    def __init__(self, model: Checkpoint, seq_len: int) -> None:
        self.model, self.seq_len = model, min(seq_len, model.context)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.model.files)

    def read(self, paths: Sequence[Path], budget: int) -> list[Row]:
        """All `input_ids` rows as they are, and up to `budget` tokens of the rest, drawn evenly from the files."""
        rows: list[Row] = []
        streams: list[Iterator[Row]] = []
        for path in paths:
            samples = _samples(path)
            if not samples:
                raise QuantkitError(f"{path} holds no text. Give a file with some.")
            rows += [self._given(place, record["input_ids"]) for place, record in samples if "input_ids" in record]
            streams.append(self._drawn([sample for sample in samples if "input_ids" not in sample[1]]))
        taken = dict.fromkeys(streams, 0)
        while taken and budget > 0:
            stream = min(taken, key=taken.__getitem__)
            if row := next(stream, [])[:budget]:
                rows.append(row)
                taken[stream] += len(row)
                budget -= len(row)
            else:
                del taken[stream]
        return rows

    def _given(self, place: str, ids: Any) -> Row:
        if not isinstance(ids, list) or not all(type(token) is int for token in ids):
            raise QuantkitError(f"{place}: `input_ids` must be a list of whole numbers.")
        if len(ids) > self.model.context:
            raise QuantkitError(
                f"{place} has {len(ids):,} tokens, and the model takes {self.model.context:,}. Split it."
            )
        self.model.require_known_tokens(ids, place)
        return ids

    def _drawn(self, samples: list[tuple[str, dict[str, Any]]]) -> Iterator[Row]:
        size = self.seq_len * CHARACTERS_PER_PIECE_TOKEN
        pieces = [
            (place, piece)
            for place, record in samples
            for piece in ([record] if "messages" in record else _pieces(record["text"], size))
        ]
        random.Random(0).shuffle(pieces)
        for place, piece in pieces:
            tokenizer = self.tokenizer
            try:
                ids = tokenizer.encode(piece) if isinstance(piece, str) else self._conversation(piece)
            except QuantkitError as error:
                raise QuantkitError(f"{place}: {error}") from error
            self.model.require_known_tokens(ids, place)
            step = self.seq_len - len(tokenizer.prefix)
            yield ids[: self.seq_len]
            yield from (tokenizer.prefix + ids[at : at + step] for at in range(self.seq_len, len(ids), step))

    def _conversation(self, record: dict[str, Any]) -> Row:
        if self.tokenizer.chat_template is None:  # a base model reads the turns as plain text
            return self.tokenizer.encode_turns(record["messages"])
        tools = record.get("tools") or None
        tools = parse_json(tools) if isinstance(tools, str) else tools  # data sets often store them as text
        return self.tokenizer.encode_chat(record["messages"], reply=False, tools=tools)


def _pieces(text: str, size: int) -> Iterator[str]:
    """Cut at line ends where there are some."""
    start = 0
    while start < len(text):
        stop = text.find("\n", start + size, start + 2 * size) + 1 or start + 2 * size
        if text[start:stop].strip():
            yield text[start:stop]
        start = stop


def _samples(path: Path) -> list[tuple[str, dict[str, Any]]]:
    """Each record of a file with its place, for messages."""
    suffix = path.suffix.lower()
    if suffix in TABLES:
        raise QuantkitError(f"{path}: {suffix} files are not read. Convert it to plain text or JSON Lines.")
    with reading(path) as file:
        is_json = suffix in (".jsonl", ".ndjson", ".json")
        text = file.read(4096 if is_json else -1).strip()
        if text.startswith("[") and is_json:
            file.seek(0)
            try:
                records = parse_json(file.read())
            except QuantkitError as error:
                raise QuantkitError(f"{path}: {error}") from error
            return [_checked(f"{path}, item {number}", record) for number, record in enumerate(records, 1)]
    if not is_json and not re.fullmatch(r'\{\s*".*\}\s*', text.partition("\n")[0]):
        return [(str(path), {"text": text})] if text else []
    samples = []
    for number, line in numbered_lines(path):
        try:
            record = parse_json(line)
        except QuantkitError as error:
            raise QuantkitError(f"{path}, line {number}: {error} Put one object on each line.") from error
        samples.append(_checked(f"{path}, line {number}", record))
    return samples


def _checked(place: str, record: Any) -> tuple[str, dict[str, Any]]:
    present = {key: value for key, value in record.items() if value is not None} if isinstance(record, dict) else {}
    kind = next((kind for kind in KINDS if kind in present), None)
    if kind is None:
        raise QuantkitError(
            f"{place} needs one of the keys {', '.join(KINDS)}. It has: {', '.join(present) or 'none'}."
        )
    if kind == "text" and not isinstance(present["text"], str):
        raise QuantkitError(f"{place}: `text` must be a string.")
    return place, present
