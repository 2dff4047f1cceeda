"""Read users' text and JSON Lines files."""

import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from quantkit.errors import QuantkitError


@contextmanager
def reading(path: Path) -> Iterator[TextIO]:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise QuantkitError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise QuantkitError(f"{path} is not a whole gzip file: {error}") from error
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise QuantkitError(f"Cannot read {path}: {error.strerror}. Give the path of a file.") from error


def numbered_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank."""
    with reading(path) as file:
        return [(number, line) for number, line in enumerate(file, 1) if line.strip()]


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise QuantkitError(f"It is not valid JSON: {error.msg} at character {error.pos + 1}.") from error
    except (RecursionError, ValueError) as error:
        raise QuantkitError("Its JSON is nested too deeply, or has too long a number.") from error
