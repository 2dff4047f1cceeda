"""A JSON Lines file that a run adds to as it goes, and that a later run takes up."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from quantkit.errors import QuantkitError
from quantkit.formats.output import exclusive


@contextmanager
def appending(path: Path) -> Iterator[BinaryIO]:
    """A file of lines that one run at a time reads and adds to."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with exclusive(path.with_name(f".{path.name}.lock"), path), path.open("a+b") as file:
        yield file


def earlier_lines(file: BinaryIO, openings: Iterable[bytes], refusal: str) -> Iterator[Any]:
    """The JSON lines that an earlier run wrote, each known by how it begins. A half-written last one is removed."""
    size = file.seek(0)
    for number, (line, opening) in enumerate(zip(file, openings, strict=False), 1):
        refused = QuantkitError(f"Line {number} of {file.name} {refusal}. Choose another -o, or remove that file.")
        if not (line.startswith(opening) or opening.startswith(line)):
            raise refused
        if line.endswith(b"\n"):
            size += len(line)
            try:
                yield json.loads(line)
            except ValueError as error:
                raise refused from error
    file.truncate(size)
