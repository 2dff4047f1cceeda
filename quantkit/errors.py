"""The error that users are meant to read."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.util import find_spec


class QuantkitError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""


class TooLongError(QuantkitError):
    """A text does not fit the model's context, or the memory for its KV cache."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Say where in a user's file an error arose."""
    try:
        yield
    except QuantkitError as error:
        raise QuantkitError(f"{place}: {error}") from error


def require_extra(extra: str, what: str, *modules: str) -> None:
    if missing := [name for name in modules if not find_spec(name)]:
        raise QuantkitError(
            f'{what} needs {" and ".join(missing)}. Run `pip install ".[{extra}]"` in quantkit\'s folder.'
        )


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
