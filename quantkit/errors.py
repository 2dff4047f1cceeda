"""The error that users are meant to read."""

from collections.abc import Collection
from difflib import get_close_matches


class QuantkitError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""


def require_choice(what: str, value: object, choices: Collection[object]) -> None:
    if any(value == choice for choice in choices):
        return
    names = [str(choice) for choice in choices]
    close = get_close_matches(value.lower(), names, n=1) if isinstance(value, str) else []
    hint = f"Did you mean {close[0]}? " if close else ""
    raise QuantkitError(f"Unknown {what} {value!r}. {hint}Choose from: {', '.join(names)}.")


def require_at_least(what: str, value: float | None, least: int) -> None:
    if value is not None and not value >= least:
        raise QuantkitError(f"{what} must be at least {least}, not {value}.")


def gigabytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB"
