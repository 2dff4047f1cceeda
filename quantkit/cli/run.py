"""The generate command."""

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import quantkit
from quantkit.cli.common import (
    Backend,
    Checkpoint,
    Json,
    KvBits,
    Revision,
    Threads,
    progress_display,
    show,
    tensor_parallel,
)
from quantkit.errors import QuantkitError

if TYPE_CHECKING:
    from quantkit.inference.model import Options

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def generate(
    checkpoint: Checkpoint,
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", help="Default: read standard input.")] = None,
    backend: Backend = "auto",
    raw: Annotated[bool, Option("--raw", help="Continue the text, without the chat template.")] = False,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    max_new_tokens: Annotated[int | None, Option(help="Default: 512.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy. Default: the model's own setting.")] = None,
    top_p: Annotated[float | None, Option(help="Sample from the likeliest tokens with this much probability.")] = None,
    top_k: Annotated[int | None, Option(help="Sample from this many likeliest tokens.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="Above 1, tokens already seen become less likely.")] = None,
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="End the reply before this. Repeatable.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the model's end of reply.")] = False,
    draft: Annotated[str | None, Option(metavar="CHECKPOINT", help="A small model that guesses tokens.")] = None,
    no_speculation: Annotated[bool, Option("--no-speculation", help="Decode one token a step.")] = False,
    kv_bits: KvBits = 16,
    threads: Threads = None,
    prompts: Annotated[Path | None, Option(metavar="IN.jsonl", help="Answer a file of prompts. Needs -o.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="OUT.jsonl", help="Where the answers go.")] = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Generate text from a checkpoint."""
    if (prompts is None) != (output is None) or (prompts and prompt is not None):
        raise QuantkitError("Give either a PROMPT, or both --prompts IN.jsonl and -o OUT.jsonl.")
    options: Options = {
        "raw": raw,
        "system": system,
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "repetition_penalty": repetition_penalty,
        "stop": stop,
        "seed": seed,
        "ignore_eos": ignore_eos,
        "speculation": not no_speculation,
    }
    with tensor_parallel() as team, progress_display() as progress:
        text = "" if prompts else _read_prompt() if prompt is None else prompt
        model = quantkit.load(
            checkpoint, backend, revision=revision, threads=threads, kv_bits=kv_bits, draft=draft, team=team
        )
        if prompts and output:
            from quantkit.workflows.prompts import answer_file

            done = answer_file(model, prompts, output, options, progress)
            counts = f"{done.prompts} prompts, {done.failed} failed, {done.resumed} from an earlier run"
            if done.failed == done.prompts:
                raise QuantkitError(f"Every line of {prompts} failed. Each one's `error` in {output} says why.")
            return show(done, as_json, f"Wrote {done.output}: {counts}, in {done.seconds:.1f} s.")
        stream = model.stream(text, progress=progress, **options)
        for piece in () if as_json else stream:
            # A model must not be able to send commands to the terminal.
            print(CONTROL.sub("", piece) if sys.stdout.isatty() else piece, end="", flush=True)
        show(stream.result, as_json, "")
    return print(stream.result.summary, file=sys.stderr)


def _read_prompt() -> str:
    if sys.stdin.isatty():
        print("Type the prompt, then Ctrl-D.", file=sys.stderr)
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)  # type: ignore[union-attr]
    try:
        return sys.stdin.read().removesuffix("\n")
    except UnicodeDecodeError as error:
        raise QuantkitError(f"The prompt is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
