"""Check JSON from a model's files against a sketch of it, so that no wrong type gets further than the reader."""

import math
from typing import Any

from quantkit.errors import QuantkitError

ANY_KEY = "*"


def require_kind(value: Any, sketch: Any, place: str) -> None:
    """A sketch is a type, a tuple of sketches to choose from, a list of one for its items, or a dict of them by key.

    `float` is any finite number. Keys that it does not name are free, and those it does may be missing or null unless
    they end in `!`.
    """
    if (path := _misfit(value, sketch)) is not None:
        at = f" at {'.'.join(path)}" if path else ""
        raise QuantkitError(f"{place} has a missing or unusable value{at}. Repair it, or download it again.")


def _misfit(value: Any, sketch: Any) -> list[str] | None:
    if isinstance(sketch, tuple):
        paths = [_misfit(value, own) for own in sketch]
        return None if None in paths else max(filter(None, paths), key=len, default=[])
    if sketch is float:
        return None if type(value) in (int, float) and abs(value) < math.inf else []
    if type(value) not in (sketch, type(sketch)):
        return []
    if isinstance(sketch, list):
        parts = [(str(index), own, sketch[0]) for index, own in enumerate(value)]
    elif isinstance(sketch, dict) and ANY_KEY in sketch:
        parts = [(key, own, sketch[ANY_KEY]) for key, own in value.items()]
    else:
        named = sketch.items() if isinstance(sketch, dict) else ()
        parts = [
            (key.rstrip("!"), value.get(key.rstrip("!")), own)
            for key, own in named
            if "!" in key or value.get(key) is not None
        ]
    return next(([key, *path] for key, own, inner in parts if (path := _misfit(own, inner)) is not None), None)
