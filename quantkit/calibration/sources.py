"""What `--calibration` and `--text` name: a file, a folder or a data set on the Hub, with a weight."""

import hashlib
import logging
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from quantkit.calibration.files import UNREAD
from quantkit.calibration.sampling import Record, sampled
from quantkit.errors import QuantkitError, require_extra
from quantkit.formats.files import Location, file_digest, user_path

log = logging.getLogger(__name__)

PRESETS = {
    "pile-10k": "NeelNanda/pile-10k",
    "c4": "allenai/c4:en",
    "ultrachat": "HuggingFaceH4/ultrachat_200k::train_sft",
    "wikitext": "Salesforce/wikitext:wikitext-2-raw-v1",
}
DATA_SET = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]*){0,2}")
FILE_NAME = re.compile(r".*\.(txt|md|jsonl?|ndjson|[ct]sv|parquet|gz)", re.IGNORECASE)
SHUFFLED_RECORDS = 2000


@dataclass(frozen=True)
class Source:
    place: Path | str  # a text is a data set: `owner/name[:config[:split]]`
    weight: float = 1.0

    @classmethod
    def parse(cls, given: Location, folder: Path = Path()) -> "Source":
        """`SOURCE` or `SOURCE=WEIGHT`. What exists on disk under that name comes first."""
        text, weight = os.fspath(given), 1.0
        if not (folder / user_path(text)).exists() and (found := re.fullmatch(r"(.+)=(-?[0-9]*\.?[0-9]+)", text)):
            text, weight = found[1], float(found[2])
        if weight <= 0:
            raise QuantkitError(f"The weight of {text} must be above 0.")
        path, name = folder / user_path(text), PRESETS.get(text.lower(), text)
        on_hub = isinstance(given, str) and DATA_SET.fullmatch(name) and not FILE_NAME.fullmatch(text)
        is_local = not on_hub or path.exists() or (name == text and path.parent.is_dir())
        return cls(path if is_local else name, weight)

    def __str__(self) -> str:
        place = self.place.absolute() if isinstance(self.place, Path) else self.place
        return str(place) if self.weight == 1 else f"{place}={self.weight:f}"

    @property
    def name(self) -> str:
        """With nothing of where it lies."""
        return self.place.absolute().name if isinstance(self.place, Path) else self.place

    def records(self, characters: int, piece: int) -> Iterator[Record]:
        """A fixed random draw from all over. Plain text comes in pieces of about `piece` characters."""
        if isinstance(self.place, str):
            return _streamed(self.place)
        files, others = self._files()
        if others:
            log.warning(
                f"{len(others)} files in {self.place} are not UTF-8 text and are left out, such as {others[0]}."
            )
        return sampled(files, characters, piece)

    @property
    def digest(self) -> str:
        """For `eval` to recognise it by."""
        if isinstance(self.place, Path) and self.place.is_file():
            return file_digest(self.place)
        parts = [self.place] if isinstance(self.place, str) else map(file_digest, self._files()[0])
        return hashlib.sha256("".join(parts).encode()).hexdigest()

    def _files(self) -> tuple[list[Path], list[Path]]:
        """Those to read, and a folder's pictures and such."""
        if not (place := Path(self.place)).is_dir():
            if not place.is_file():
                raise QuantkitError(
                    f"There is no file or folder {place}. Give one, a data set's id, or one of {', '.join(PRESETS)}."
                )
            return [place], []
        files, others = list[Path](), list[Path]()
        for folder, inner, names in os.walk(place):
            inner[:] = sorted(name for name in inner if not name.startswith("."))
            for path in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
                if path.is_file():
                    with path.open("rb") as file:
                        is_text = FILE_NAME.fullmatch(path.name) or not (
                            path.suffix.lower() in UNREAD or 0 in file.read(4096)
                        )
                    (files if is_text else others).append(path)
        return files, others


def sources_of(given: Location | Iterable[Location]) -> list[Source]:
    return list(map(Source.parse, [given] if isinstance(given, str | os.PathLike) else given))


def _streamed(name: str) -> Iterator[Record]:
    require_extra("data", f"The data set {name}", "datasets")
    import datasets

    hub_id, config, split, *_ = *name.split(":"), "", ""
    try:
        data = datasets.load_dataset(hub_id, config or None, split=split or "train", streaming=True)
        for number, record in enumerate(data.shuffle(seed=0, buffer_size=SHUFFLED_RECORDS), 1):
            yield Record(f"{name}, record {number}", record)
    except Exception as error:  # its errors share no base class
        raise QuantkitError(
            f"{hub_id} is no file or folder here, and as a data set on the Hub it gave: {error} Another config or "
            "split is named as ID:CONFIG:SPLIT."
        ) from error
