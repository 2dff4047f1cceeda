"""How long jobs report progress. Remarks that users should see go to the `quantkit` logger."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with what is being done, how many steps of it are finished, and how many there are."""


def silent(label: str, done: int, total: int) -> None:
    """Report nothing."""
