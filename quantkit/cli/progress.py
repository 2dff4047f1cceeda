"""Show a job's progress on stderr."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from quantkit.progress import Progress

SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress_display() -> Iterator[Progress]:
    """A bar on a terminal, and a line now and then in a log. Both give the time left."""
    display = _Bar() if sys.stderr.isatty() else _Lines()
    try:
        yield display
    finally:
        display.close()


class _Lines:
    def __init__(self) -> None:
        self.label, self.first, self.started, self.shown = "", 0, 0.0, 0.0

    def __call__(self, label: str, done: int, total: int) -> None:
        now = time.monotonic()
        if label != self.label:
            self.label, self.first, self.started, self.shown = label, done, now, now
        left = (now - self.started) * (total - done) / (done - self.first) if done > self.first else None
        self.show(done, total, "" if left is None else f", {timedelta(seconds=round(left))} left")

    def show(self, done: int, total: int, left: str) -> None:
        if time.monotonic() - self.shown >= SECONDS_BETWEEN_LINES and done < total:
            self.shown = time.monotonic()
            print(f"{self.label}: {done:,} of {total:,}{left}", file=sys.stderr, flush=True)

    def close(self) -> None:
        """Lines need no clearing."""


class _Bar(_Lines):
    bar: Any = None

    def show(self, done: int, total: int, left: str) -> None:
        if done >= total:
            return self.close()
        if self.bar is None:
            from rich.console import Console
            from rich.progress import BarColumn, Progress

            columns = "{task.description}", BarColumn(), "{task.completed:,} of {task.total:,}{task.fields[left]}"
            self.bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            self.bar.add_task(self.label, total=total, left=left)
            self.bar.start()
        return self.bar.update(self.bar.task_ids[0], description=self.label, completed=done, total=total, left=left)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.stop()
            self.bar = None
