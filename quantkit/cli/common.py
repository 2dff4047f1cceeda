"""Options that several commands take, and how text is read and shown."""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Exit, Option

from quantkit.errors import QuantkitError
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
    print(
        json.dumps(result if isinstance(result, dict) else asdict(result)) if as_json else printable("\n".join(lines))
    )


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
