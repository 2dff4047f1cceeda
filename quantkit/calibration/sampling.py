"""Draw records from files of any size, in one pass and bounded memory."""

import math
import random
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from quantkit.calibration.files import entries
from quantkit.calibration.kinds import plain_key
from quantkit.errors import QuantkitError

MOST_GIVEN_CHARACTERS = 2**28
RECORD_CHARACTERS = 200  # what holding one costs beyond its text


class Record(NamedTuple):
    place: str
    content: Any


def sampled(paths: Sequence[Path], characters: int, piece: int) -> Iterator[Record]:
    """Each is kept with a chance that halves whenever more than `characters` are held. Only those drawn are parsed.

    Tokens are used as they are given, so a source that begins with `input_ids` is kept whole.
    """
    source, noise = chain.from_iterable(entries(path, piece) for path in paths), random.Random(0)
    kept, held, chance, whole = list[tuple[Any, int, Any, int]](), 0, 1.0, None
    while entry := next(islice(source, _skipped(chance, noise), None), None):
        kind, (number, raw) = entry
        raw = kind.detached(raw)
        whole = has_tokens(kind.content(number, raw)) if whole is None else whole
        kept.append((kind, number, raw, size := RECORD_CHARACTERS + len(raw if isinstance(raw, str) else str(raw))))
        if (held := held + size) > MOST_GIVEN_CHARACTERS and whole:
            raise QuantkitError(f"{paths[0]} has over 256 MB of `input_ids`, and all would be used. Give fewer rows.")
        if held > characters and len(kept) > 64 and not whole:
            kept, chance = [own for own in kept if noise.random() < 0.5], chance / 2
            held = sum(own[3] for own in kept)
    return (Record(kind.place(number), kind.content(number, raw)) for kind, number, raw, _ in kept)


def has_tokens(content: Any) -> bool:
    return isinstance(content, dict) and any(own and plain_key(key) == "input_ids" for key, own in content.items())


def _skipped(chance: float, noise: random.Random) -> int:
    return 0 if chance == 1 else int(math.log(1 - noise.random()) / math.log(1 - chance))
