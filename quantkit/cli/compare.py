"""The eval command."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

import quantkit
from quantkit.cli.common import SOURCES, Adapter, Backend, Checkpoint, Json, KvBits, Revision, Threads, show
from quantkit.cli.progress import progress_display
from quantkit.errors import require_at_least

if TYPE_CHECKING:
    from quantkit.evaluation.results import Evaluation


def evaluate(
    checkpoint: Checkpoint,
    against: Annotated[str, Option(metavar="MODEL", help="The original: a folder or a Hub id.")],
    text: Annotated[list[str] | None, Option(metavar="SOURCE", help=f"{SOURCES} Default: bundled text.")] = None,
    adapter: Adapter = None,
    backend: Backend = "auto",
    seq_len: Annotated[int | None, Option(help="The most tokens in a row. Default: 512, or 8,192 if long.")] = None,
    samples: Annotated[int | None, Option(help="Score up to this many times --seq-len tokens. Default: 32.")] = None,
    replies: Annotated[int, Option(help="Chats to answer, for the stop rate and reply length.")] = 20,
    long_context: Annotated[bool, Option("--long-context", help="Long rows, and questions on long documents.")] = False,
    documents: Annotated[int, Option(help="Of each length, for --long-context.")] = 2,
    kv_bits: KvBits = 16,
    max_kl: Annotated[float | None, Option(help="Exit with status 1 if the KL is higher.")] = None,
    report: Annotated[str | None, Option(metavar="OUT.html", help="Also write a page with plots.")] = None,
    threads: Threads = None,
    revision: Revision = None,
    against_revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Measure how far a checkpoint is from its original."""
    require_at_least("--max-kl", max_kl, 0)
    with progress_display() as progress:
        result = quantkit.evaluate(
            checkpoint,
            against,
            text=text or (),
            adapter=adapter,
            backend=backend,
            seq_len=seq_len,
            samples=samples,
            replies=replies,
            long_context=long_context,
            documents=documents,
            report=report,
            kv_bits=kv_bits,
            threads=threads,
            revision=revision,
            against_revision=against_revision,
            progress=progress,
        )
    show(result, as_json, *_scores(result), *_recall(result), *_examples(result))
    if max_kl is None:
        return
    if not result.kl_interval:
        print("These are too few rows for an interval, so --max-kl is only a rough test.", file=sys.stderr)
    elif result.kl_interval[0] <= max_kl <= result.kl_interval[1]:
        print(f"So little text cannot settle which side of {max_kl:g} the KL is on. Give more.", file=sys.stderr)
    if result.kl > max_kl:
        print(f"The KL divergence, {result.kl:.4g}, is above --max-kl {max_kl:g}.", file=sys.stderr)
        raise Exit(1)


def _within(interval: tuple[float, float] | None, form: str) -> str:
    return f" (95%: {interval[0]:{form}} to {interval[1]:{form}})" if interval else ""


def _beside(ours: float, theirs: float | None, form: str) -> str:
    return f"{ours:{form}}" + ("" if theirs is None else f" (original {theirs:{form}})")


def _scores(result: "Evaluation") -> Iterator[str]:
    within = _within(result.kl_interval, ".4f")
    yield f"KL divergence    {result.kl:.4f} nats per token{within}, over {result.tokens:,} tokens"
    yield from (f"  {f'{span.start}-{span.stop - 1}':<15}{span.kl:.4f}" for span in result.kl_by_position)
    for own in result.kl_by_source if len(result.kl_by_source) > 1 else ():
        yield f"  {own.source:<14} {own.kl:.4f}{_within(own.interval, '.4f')}"
    yield f"Top-1 agreement  {result.top1_agreement:.1%}{_within(result.top1_interval, '.1%')}"
    yield f"Perplexity       {_beside(result.perplexity, result.original_perplexity, '.3f')}"
    if replies := result.replies:
        yield f"Replies ended    {_beside(replies.stop_rate, replies.original_stop_rate, '.0%')}, of {replies.count}"
        yield f"Reply tokens     {_beside(replies.mean_tokens, replies.original_mean_tokens, '.0f')}"
    yield f"Scored on        {result.backend}, {result.kernel}"


def _recall(result: "Evaluation") -> Iterator[str]:
    from quantkit.evaluation.haystack import TASKS
    from quantkit.evaluation.recall import accuracies

    if lengths := sorted({own.length for own in result.long_context}):
        yield "\nRight answers    " + "".join(f"{task:<22}" for task in TASKS).rstrip()
    for length in lengths:
        cells = (_beside(*accuracies(result.long_context, task, length), ".0%") for task in TASKS)
        yield f"  {f'{length:,} tokens':<15}" + "".join(f"{cell:<22}" for cell in cells).rstrip()


def _examples(result: "Evaluation") -> Iterator[str]:
    for own in result.worst[:3]:
        yield f"\nKL {own.kl:.2f} after {own.context[-80:]!r}"
        for who, tokens in (("original", own.original), ("checkpoint", own.checkpoint)):
            yield f"  {who:<15}" + ", ".join(f"{text!r} {chance:.0%}" for text, chance in tokens)
