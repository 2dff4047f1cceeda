"""Commands that time and test this machine."""

import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

import quantkit
from quantkit.cli.common import Backend, Checkpoint, Json, KvBits, Revision, Threads, show, size, tensor_parallel
from quantkit.cli.progress import progress_display

if TYPE_CHECKING:
    from quantkit.evaluation.matrix import Case

CASES = "first-token, sequence, compiled, eager, kv-cache or no-kv-cache"


def bench(
    checkpoint: Checkpoint,
    backend: Backend = "auto",
    batch_size: Annotated[int, Option(help="Sequences that are decoded together.")] = 2,
    seq_len: Annotated[int, Option(help="Tokens in each prompt.")] = 512,
    max_new_tokens: Annotated[int, Option(help="Tokens to decode for each.")] = 256,
    kv_bits: KvBits = 16,
    threads: Threads = None,
    matrix: Annotated[bool, Option("--matrix", help="Also time eager against compiled, and no KV cache.")] = False,
    skip: Annotated[list[str] | None, Option(metavar="CASE", help=f"{CASES}. Repeatable.")] = None,
    compile_mode: Annotated[str, Option(help="fused, or a mode of torch.compile.")] = "fused",
    check_correctness: Annotated[bool, Option("--check-correctness", help="Compare the cases' tokens.")] = False,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Time prefill and decoding."""
    with tensor_parallel() as team, progress_display() as progress:
        result = quantkit.bench(
            checkpoint,
            backend,
            batch_size=batch_size,
            seq_len=seq_len,
            max_new_tokens=max_new_tokens,
            kv_bits=kv_bits,
            threads=threads,
            matrix=matrix,
            skip=skip or (),
            compile_mode=compile_mode,
            check_correctness=check_correctness,
            team=team,
            revision=revision,
            progress=progress,
        )
    show(
        result,
        as_json,
        f"Prefill      {result.prefill_tokens_per_s:.1f} tokens/s ({batch_size} x {seq_len} tokens)",
        f"Decode       {result.decode_tokens_per_s:.1f} tokens/s ({batch_size} x {max_new_tokens} tokens)",
        f"Load         {result.load_s:.2f} s",
        f"Peak memory  {size(result.peak_memory_bytes)}",
        f"Backend      {result.backend}, {result.kernel}",
        *([f"Memory reads {size(int(result.memory_bytes_per_s))}/s\n"] if result.memory_bytes_per_s else []),
        *map(_case_line, result.matrix),
    )
    if any(case.correct is False for case in result.matrix):
        print("Some cases chose other tokens than the first, and not only at near ties.", file=sys.stderr)
        raise Exit(1)


def _case_line(case: "Case") -> str:
    line = f"{case.work:<13}{case.mode:<10}{case.cache:<12}{case.seconds:9.2f} s{case.tokens_per_s:9.1f} tokens/s"
    if case.agreement is not None:
        line += f"  {case.agreement:6.1%} same tokens: {'ok' if case.correct else 'FAILED'}"
    return line if case.bandwidth_share is None else f"{line}  {case.bandwidth_share:.0%} of memory bandwidth"


def backends(
    self_test: Annotated[bool, Option("--self-test", help="Compare each kernel with the reference.")] = False,
    as_json: Json = False,
) -> None:
    """List what can run here, with which kernel, and why not."""
    from quantkit.backends import statuses
    from quantkit.backends.self_test import run_self_test

    found = statuses()
    trials = run_self_test([own.name for own in found if own.available]) if self_test else []
    lines = [f"{own.name:<11}{own.kernel if own.available else f'unavailable: {own.reason}'}" for own in found]
    lines += [
        f"{'ok' if own.passed else 'FAILED':<11}{own.backend} {own.case}: relative error {own.error:.1e}"
        for own in trials
    ]
    show({"backends": list(map(asdict, found)), "self_test": list(map(asdict, trials))}, as_json, *lines)
    if not all(own.passed for own in trials):
        raise Exit(1)
