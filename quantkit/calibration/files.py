"""Cut each kind of file into numbered entries, doing as little as possible for those that will not be drawn."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

from quantkit.calibration.kinds import KEYS, plain_key
from quantkit.calibration.records import parse_json, reading
from quantkit.errors import QuantkitError, located, require_extra

UNREAD = (".arrow", ".xlsx", ".xls", ".zip", ".zst", ".pdf", ".docx")
LONGEST_LINE = 2**26


@dataclass(frozen=True)
class Kind:
    path: Path
    unit: str
    parse: Callable[[Any], Any] = lambda own: own
    detached: Callable[[Any], Any] = lambda own: own  # from whatever else it would keep in memory

    def place(self, number: int) -> str:
        return f"{self.path}, {self.unit} {number}"

    def content(self, number: int, raw: Any) -> Any:
        with located(self.place(number)):
            return self.parse(raw)


Numbered = Iterable[tuple[int, Any]]


def entries(path: Path, piece: int) -> Iterator[tuple[Kind, tuple[int, Any]]]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in UNREAD:
        raise QuantkitError(f"{path}: {suffix} files are not read. Convert it to text, JSON Lines, CSV or Parquet.")
    if suffix == ".parquet":
        yield from zip(
            repeat(Kind(path, "row", detached=lambda own: own[0].slice(own[1], 1).to_pylist()[0])), _rows(path)
        )
        return
    with reading(path) as file:
        first = next(filter(str.strip, iter(partial(file.readline, 2**20), "")), "").strip()
        file.seek(0)
        is_json = suffix in (".jsonl", ".ndjson", ".json")
        if suffix in (".csv", ".tsv"):
            kind, numbered = _table(path, file)
        elif is_json and (first.startswith("[") or first == "{"):
            kind, numbered = Kind(path, "item"), _items(path, file, "item" if first[0] == "[" else "")
        elif is_json or re.match(r'\{\s*".*\}$', first):
            kind, numbered = Kind(path, "line", _line), _lines(file)
        else:
            kind, numbered = Kind(path, "part", lambda text: {"text": text}), enumerate(pieces(file, piece), 1)
        yield from zip(repeat(kind), numbered)


def _lines(file: TextIO) -> Numbered:
    lines = enumerate(iter(partial(file.readline, LONGEST_LINE), ""), 1)
    return ((number, text) for number, line in lines if (text := line.strip("\ufeff \t\n")))


def _line(text: str) -> Any:
    try:
        return parse_json(text)
    except QuantkitError as error:
        raise QuantkitError(f"{error} Put one object on each line, of up to 64 MB.") from error


def pieces(file: TextIO, size: int) -> Iterator[str]:
    """Cut at line ends where there are some, without the space before and after the whole."""
    text = ""
    while not text and (block := file.read(size)):
        text = block.lstrip()
    text += file.read(size - len(text)) + file.readline(size)
    for following in filter(str.strip, iter(lambda: file.read(size) + file.readline(size), "")):
        yield text
        text = following
    yield from [text.rstrip()] * bool(text)


def _items(path: Path, file: TextIO, prefix: str) -> Numbered:
    import ijson

    number, data = 0, SimpleNamespace(read=lambda size: file.read(size // 4).encode())
    try:
        for number, item in enumerate(ijson.items(data, prefix, use_float=True, multiple_values=True), 1):
            yield number, item
    except ijson.JSONError as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise QuantkitError(f"{path}, item {number + 1}: It is not valid JSON ({reason}).") from error


def _table(path: Path, file: TextIO) -> tuple[Kind, Numbered]:
    """The header is the first line that names a known column, and shows the delimiter."""
    csv.field_size_limit(LONGEST_LINE)
    for skipped, line in zip(range(1, 21), file, strict=False):
        for delimiter in ",;\t|":
            if KEYS & set(
                header := list(map(plain_key, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))
            ):
                if repeated := [key for key in KEYS if header.count(key) > 1]:
                    raise QuantkitError(f"{path}, line {skipped} has two columns named {repeated[0]}. Keep one.")
                # With one column, spreadsheets quote only for the delimiter of their own country.
                rows = _cells(path, file, delimiter if len(header) > 1 else "\x1f", skipped)
                return Kind(path, "line", partial(_named, header)), rows
    raise QuantkitError(f"{path} needs a header line that names its columns, among {', '.join(sorted(KEYS))}.")


def _cells(path: Path, file: TextIO, delimiter: str, skipped: int) -> Numbered:
    reader, start = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True), skipped + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield start, cells
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        raise QuantkitError(f"{path}, line {start}: {error}. Check its quotation marks.") from error


def _named(header: list[str], cells: list[str]) -> dict[str, str]:
    if any(cells[len(header) :]):
        raise QuantkitError(
            f"It has {len(cells)} cells, and the header {len(header)}. Quote text that holds the delimiter."
        )
    repeats_header = list(map(plain_key, cells)) == header
    return {} if repeats_header else {key: cell.strip() for key, cell in zip(header, cells, strict=False)}


def _rows(path: Path) -> Numbered:
    require_extra("data", "A Parquet file", "pyarrow")
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as table:
            known = [name for name in table.schema_arrow.names if plain_key(name) in KEYS] or None
            batches = table.iter_batches(256, columns=known, use_threads=False)
            yield from enumerate(chain.from_iterable(zip(repeat(own), range(len(own))) for own in batches), 1)
    except pyarrow.ArrowException as error:
        raise QuantkitError(f"{path} is not a whole Parquet file: {error}") from error
