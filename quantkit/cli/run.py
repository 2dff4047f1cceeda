"""Commands that have a model write."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import quantkit
from quantkit.cli import common
from quantkit.cli.common import Backend, Checkpoint, Json, KvBits, Revision, Threads, show, tensor_parallel
from quantkit.cli.progress import progress_display
from quantkit.errors import QuantkitError

if TYPE_CHECKING:
    from quantkit.inference.options import Options


def generate(
    checkpoint: Checkpoint,
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", help="Default: read standard input.")] = None,
    backend: Backend = "auto",
    raw: Annotated[bool, Option("--raw", help="Continue the text, without the chat template.")] = False,
    system: common.System = None,
    max_new_tokens: Annotated[int | None, Option(help="Default: 512.")] = None,
    temperature: common.Temperature = None,
    top_p: common.TopP = None,
    top_k: common.TopK = None,
    repetition_penalty: common.RepetitionPenalty = None,
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="End the reply before this. Repeatable.")] = None,
    seed: common.Seed = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the model's end of reply.")] = False,
    draft: common.Draft = None,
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
        common.print_pieces(() if as_json else stream)
        show(stream.result, as_json, "")
    return print(stream.result.summary, file=sys.stderr)


def calibrate(
    model: common.Model,
    output: Annotated[Path, Option("--output", "-o", metavar="ROWS.jsonl", help="The file to write.")],
    backend: Backend = "auto",
    samples: Annotated[int, Option(help="Write this many times --seq-len tokens.")] = 128,
    seq_len: Annotated[int, Option(help="The most tokens in a reply. A long document has six times as many.")] = 512,
    seed: Annotated[int, Option(help="Another gives other text.")] = 0,
    held_out: Annotated[bool, Option("--held-out", help="Answer the topics that are kept for scoring.")] = False,
    kv_bits: KvBits = 16,
    threads: Threads = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Have a model write its own calibration text. Run it again to resume."""
    with progress_display() as progress:
        done = quantkit.calibrate(
            model,
            output,
            backend,
            samples=samples,
            seq_len=seq_len,
            seed=seed,
            held_out=held_out,
            progress=progress,
            kv_bits=kv_bits,
            threads=threads,
            revision=revision,
        )
    following = shlex.join(["quantkit", "quantize", "MODEL", "-o", "OUT", "--calibration", done.output])
    written = f"Wrote {done.output}: {done.tokens:,} tokens in {done.rows} rows, in {done.seconds:.0f} s."
    show(done, as_json, written, f"Next: {following}")


def _read_prompt() -> str:
    if sys.stdin.isatty():
        print("Type the prompt, then Ctrl-D.", file=sys.stderr)
    return "".join(common.utf8_input()).removesuffix("\n")
