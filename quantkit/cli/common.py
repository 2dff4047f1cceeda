"""Options that several commands take, and how results and progress are shown."""

import json
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import timedelta
from typing import Annotated, Any

from typer import Argument, Exit, Option

from quantkit.errors import QuantkitError
from quantkit.progress import Progress
from quantkit.team import Team, joined

Checkpoint = Annotated[str, Argument(metavar="CHECKPOINT", help="A folder or a Hub id.")]
Model = Annotated[str, Argument(metavar="MODEL", help="A folder, a Hub id or a preset such as llama-3.3-70b.")]
Recipe = Annotated[str, Option(help="A name from `quantkit recipes`, or a YAML file. Flags override it.")]
Adapter = Annotated[str | None, Option(metavar="DIR", help="A LoRA adapter to merge into the model.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Backend = Annotated[str, Option(help="auto, cpu, cuda, exllamav2 or reference.")]
Threads = Annotated[int | None, Option(help="Default: one for each physical core.")]
KvBits = Annotated[int, Option(help="Bits in the KV cache: 16 or 8.")]
Tp = Annotated[int, Option("--tp", help="The tensor-parallel size that it will be served at.")]
System = Annotated[str | None, Option(help="A system message.")]
Temperature = Annotated[float | None, Option(help="0 is greedy. Default: the model's own setting.")]
TopP = Annotated[float | None, Option(help="Sample from the likeliest tokens with this much probability.")]
TopK = Annotated[int | None, Option(help="Sample from this many likeliest tokens.")]
RepetitionPenalty = Annotated[float | None, Option(help="Above 1, tokens already seen become less likely.")]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
Draft = Annotated[str | None, Option(metavar="CHECKPOINT", help="A small model that guesses tokens.")]

SOURCES = "A file, a folder or a Hub data set, with =WEIGHT if you like. Repeatable."
SECONDS_BETWEEN_LINES = 10
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A model or a file must not be able to send commands to the terminal."""
    return CONTROL.sub("", text)


def print_pieces(pieces: Iterable[str]) -> None:
    for piece in pieces:
        print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)


def utf8_input() -> Iterator[str]:
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)  # type: ignore[union-attr]
    try:
        yield from iter(sys.stdin.readline, "")
    except UnicodeDecodeError as error:
        raise QuantkitError(f"The prompt is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error


def show(result: Any, as_json: bool, *lines: str) -> None:
    print(json.dumps(result if isinstance(result, dict) else asdict(result)) if as_json else "\n".join(lines))


def size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


@contextmanager
def tensor_parallel() -> Iterator[Team]:
    """Under torchrun the first process runs the command. The others hold their shares for it, and then exit."""
    with joined() as team:
        if team.leads:
            yield team
            team.from_leader(None)
            return
        from quantkit.backends import assist

        assist(team)
    raise Exit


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
