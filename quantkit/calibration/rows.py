"""Turn sources into rows of tokens. Each sample is a row of its own, and a long one is cut into several."""

import io
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

from quantkit.calibration.files import pieces
from quantkit.calibration.kinds import sample_of
from quantkit.calibration.sampling import Record, has_tokens
from quantkit.calibration.sources import Source
from quantkit.errors import QuantkitError, located
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.tokenizer import Tokenizer, has_tokenizer

Row = list[int]
CHARACTERS_PER_PIECE_TOKEN = 16  # long texts are sampled in pieces of about four rows, so that few are tokenized
LEAST_HELD_CHARACTERS, HELD_CHARACTERS_PER_TOKEN = 2**24, 64
SPARE_SAMPLES, SPARE_ROW = 1000, 256


@dataclass
class Drawn:
    rows: list[Row] = field(default_factory=list)
    origins: list[int] = field(default_factory=list)  # each row's source
    spare: list[Row] = field(default_factory=list)  # from samples that gave no row
    conversations: list[dict[str, Any]] = field(default_factory=list)


class RowReader:
    def __init__(self, model: Checkpoint, seq_len: int, pack: bool = False) -> None:
        """With `pack`, samples are joined to fill each row, and later ones attend to earlier ones."""
        self.model, self.seq_len, self.pack = model, min(seq_len, model.context), pack

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.model.files)

    @property
    def reads_text(self) -> bool:
        """The model has a tokenizer, and knows all its tokens."""
        return has_tokenizer(self.model.files) and self.tokenizer.backend.get_vocab_size() <= self.model.vocabulary

    def read(self, paths: Iterable[Path], budget: int) -> list[Row]:
        return self.draw(list(map(Source, paths)), budget).rows

    def draw(self, sources: Sequence[Source], budget: int, spare: int = 0) -> Drawn:
        """Files' `input_ids` rows as they are, and up to `budget` tokens of the rest, shared out by weight."""
        drawn, samples = Drawn(), []
        for index, source in enumerate(sources):
            given, rest = self._opened(source, max(LEAST_HELD_CHARACTERS, HELD_CHARACTERS_PER_TOKEN * budget))
            drawn.rows += given
            drawn.origins += [index] * len(given)
            samples.append(self._tokenized(rest, drawn))
        for index, row in _mixed(list(map(self._rows, samples)), sources, budget):
            drawn.rows.append(row)
            drawn.origins.append(index)
        seen = {tuple(row[:64]) for row in drawn.rows}  # data sets repeat themselves
        unseen = [
            (ids[: min(self.seq_len, SPARE_ROW)] for ids in islice(own, SPARE_SAMPLES) if tuple(ids[:64]) not in seen)
            for own in samples
        ]
        drawn.spare = [row for _, row in _mixed(list(unseen), sources, spare)]
        return drawn

    def _opened(self, source: Source, characters: int) -> tuple[list[Row], Iterator[Record]]:
        size = self.seq_len * CHARACTERS_PER_PIECE_TOKEN
        records, given = source.records(characters, size), list[Row]()
        if isinstance(source.place, Path):
            everything = list(records)
            given = [self._ids(own.place, _sample(own)) for own in everything if has_tokens(own.content)]
            parts = [part for own in everything if not has_tokens(own.content) for part in _parts(own, size)]
            random.Random(0).shuffle(parts)
            records = iter(parts)
        else:
            records = (part for own in records for part in _parts(own, size)[:1])
        if (first := next(records, None)) is None and not given:
            raise QuantkitError(f"{source.place} holds no text. Give a file with some.")
        return given, chain([first] if first else [], records)

    def _tokenized(self, samples: Iterator[Record], drawn: Drawn) -> Iterator[Row]:
        for place, sample in samples:
            ids = self._ids(place, sample)
            drawn.conversations += [sample] * ("messages" in sample)
            yield ids

    def _ids(self, place: str, sample: dict[str, Any]) -> Row:
        ids, tokenizer = sample.get("input_ids"), None if "input_ids" in sample else self.tokenizer
        with located(place):
            if tokenizer and "text" in sample:
                ids = tokenizer.encode(sample["text"])
            elif tokenizer and tokenizer.chat_template is None:  # a base model reads the turns as plain text
                ids = tokenizer.encode_turns(sample["messages"])
            elif tokenizer:
                ids = tokenizer.encode_chat(sample["messages"], reply=False, tools=sample["tools"])
            elif not isinstance(ids, list) or not all(type(token) is int for token in ids):
                raise QuantkitError("`input_ids` must be a list of whole numbers.")
            elif len(ids) > (most := self.model.context):
                raise QuantkitError(f"It has {len(ids):,} tokens, and the model takes {most:,}. Split it.")
        assert ids is not None
        self.model.require_known_tokens(ids, place)
        return ids

    def _rows(self, samples: Iterator[Row]) -> Iterator[Row]:
        row: Row = []
        for ids in samples:
            prefix, row = self.tokenizer.prefix, row + ids
            if len(row) > self.seq_len:
                step = self.seq_len - len(prefix)
                *full, row = (
                    row[: self.seq_len],
                    *(prefix + row[at : at + step] for at in range(self.seq_len, len(row), step)),
                )
                yield from full
            if not self.pack or len(row) == self.seq_len:
                yield row
                row = []
        yield from [row] * bool(row)


def _mixed(streams: list[Iterator[Row]], sources: Sequence[Source], budget: int) -> Iterator[tuple[int, Row]]:
    taken = dict.fromkeys(range(len(streams)), 0.0)
    while taken and budget > 0:
        index = min(taken, key=taken.__getitem__)
        if row := next(streams[index], [])[:budget]:
            yield index, row
            taken[index] += len(row) / sources[index].weight
            budget -= len(row)
        else:
            del taken[index]


def _sample(record: Record) -> dict[str, Any]:
    with located(record.place):
        return sample_of(record.content)


def _parts(record: Record, size: int) -> list[Record]:
    if "text" not in (sample := _sample(record)):
        return [Record(record.place, sample)]
    text = sample["text"]
    parts = [text] if len(text) <= 2 * size else pieces(io.StringIO(text), size)
    return [Record(record.place, {"text": own}) for own in parts if own.strip()]
