"""Commands that keep a model loaded: chat and serve."""

import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import quantkit
from quantkit.cli import common
from quantkit.cli.common import Backend, Checkpoint, Draft, KvBits, Revision, Threads
from quantkit.cli.progress import progress_display
from quantkit.errors import QuantkitError, TooLongError

if TYPE_CHECKING:
    from quantkit.inference.options import Options
    from quantkit.inference.session import Session

HELP = "Enter sends, and Alt-Enter adds a line. Ctrl-C ends a reply, /clear starts again, and Ctrl-D or /exit leaves."


def chat(
    checkpoint: Checkpoint,
    backend: Backend = "auto",
    system: common.System = None,
    max_new_tokens: Annotated[int, Option(help="In each reply.")] = 2048,
    temperature: common.Temperature = None,
    top_p: common.TopP = None,
    top_k: common.TopK = None,
    repetition_penalty: common.RepetitionPenalty = None,
    seed: common.Seed = None,
    cache_gb: Annotated[float | None, Option(min=0, max=1e6, help="Older turns leave a KV cache of this size.")] = None,
    session: Annotated[Path | None, Option(metavar="FILE", help="Go on from this file, and save to it.")] = None,
    draft: Draft = None,
    kv_bits: KvBits = 16,
    threads: Threads = None,
    revision: Revision = None,
) -> None:
    """Talk to a model."""
    from quantkit.formats.files import user_path

    options: Options = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p, "top_k": top_k}
    options |= {"repetition_penalty": repetition_penalty, "seed": seed}
    model = quantkit.load(checkpoint, backend, revision=revision, threads=threads, kv_bits=kv_bits, draft=draft)
    if model.tokenizer.chat_template is None:
        raise QuantkitError(f"{checkpoint} has no chat template. It can continue a text, with `quantkit generate`.")
    model.settings(options)
    talk = model.session(system, None if cache_gb is None else int(1e9 * cache_gb))
    if session and user_path(session).exists():
        print(f"Going on after {len(talk.load(session).messages)} messages.", file=sys.stderr)
        if system not in (None, talk.system):
            raise QuantkitError(f"{session} has another system prompt. Leave --system out, or choose a new file.")
    elif session:
        talk.save(session)  # so that a path that cannot be written costs no conversation
    try:
        for message in _typed() if sys.stdin.isatty() else common.utf8_input():
            if (command := message.strip()) == "/exit":
                break
            if command == "/clear":
                talk.clear()
            elif command:
                _answer(talk, message.rstrip(), options)
            if session:  # a terminal that is closed gives no time to save
                talk.save(session, cache=False)
    finally:
        if session:
            talk.save(session)


def _typed() -> Iterator[str]:
    """A paste arrives as one message. What was typed is remembered only in memory."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    editor = PromptSession[str]("> ", key_bindings=keys, output=create_output(sys.stderr))
    print(HELP, file=sys.stderr)
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):
                yield editor.prompt()


def _answer(talk: "Session", message: str, options: "Options") -> None:
    evicted = len(talk.evicted)
    with progress_display() as progress:
        try:
            stream = talk.stream(message, progress=progress, **options)
        except TooLongError as error:
            return print(error, file=sys.stderr)
        if (dropped := len(talk.evicted) - evicted) > 0:
            print(
                f"[The oldest {dropped:,} tokens of the conversation no longer fit, and are dropped.]", file=sys.stderr
            )
        # An exception could strike in the middle of a step.
        before = signal.signal(signal.SIGINT, lambda *_: stream.cancel())
        try:
            common.print_pieces(stream)
        finally:
            signal.signal(signal.SIGINT, before)
    print(flush=True)
    return print(f"[{stream.result.summary.rpartition('; ')[0]}]\n", file=sys.stderr)


def serve(
    checkpoint: Checkpoint,
    backend: Backend = "auto",
    host: Annotated[str, Option(help="0.0.0.0 lets other machines and containers in.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="QUANTKIT_API_KEY", help="What clients must send.")] = None,
    name: Annotated[str | None, Option(help="The model's name in /v1/models. Default: its folder's.")] = None,
    cors_origin: Annotated[list[str] | None, Option(metavar="URL", help="A site that may call. Repeatable.")] = None,
    batch_size: Annotated[int, Option(help="Replies that are generated together.")] = 16,
    queue: Annotated[int, Option(help="Requests that may wait. More are told to retry.")] = 64,
    cache_gb: Annotated[float | None, Option(help="Memory for earlier prompts. Default: up to 2.")] = None,
    disk_cache_gb: Annotated[float | None, Option(help="Disk for colder ones. Default: up to 8.")] = None,
    draft: Draft = None,
    kv_bits: KvBits = 16,
    threads: Threads = None,
    revision: Revision = None,
) -> None:
    """Serve an OpenAI-compatible API, and a chat page."""
    limits = {"batch_size": batch_size, "queue": queue, "cache_gb": cache_gb, "disk_cache_gb": disk_cache_gb}
    access = {"host": host, "port": port, "api_key": api_key, "name": name, "origins": cors_origin or ()}
    loading = {"revision": revision, "threads": threads, "kv_bits": kv_bits, "draft": draft}
    with suppress(KeyboardInterrupt):
        quantkit.serve(checkpoint, backend, **limits, **access, **loading)  # type: ignore[arg-type]
