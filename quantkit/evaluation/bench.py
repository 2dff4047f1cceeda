"""Time a checkpoint on random prompts."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from quantkit.backends import ON_GPU, open_backend, require_available
from quantkit.backends.base import COMPILE_MODES, STEP_ROWS, Backend
from quantkit.errors import QuantkitError, require_at_least, require_choice
from quantkit.evaluation.matrix import Case, Matrix, steps, wanted
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.files import Location
from quantkit.inference.batching import Batcher
from quantkit.inference.runner import Runner
from quantkit.kernels import gpu
from quantkit.machine import peak_memory, physical_cores
from quantkit.progress import Progress, silent
from quantkit.team import ALONE, Team


@dataclass(frozen=True)
class Benchmark:
    prefill_tokens_per_s: float
    decode_tokens_per_s: float  # summed over the batch, without speculation
    load_s: float
    peak_memory_bytes: int
    backend: str
    kernel: str
    memory_bytes_per_s: float | None = None
    matrix: list[Case] = field(default_factory=list)


def bench(
    checkpoint: Location,
    backend: str = "auto",
    *,
    batch_size: int = 2,
    seq_len: int = 512,
    max_new_tokens: int = 256,
    kv_bits: int = 16,
    threads: int | None = None,
    matrix: bool = False,
    skip: Collection[str] = (),
    compile_mode: str = "fused",
    check_correctness: bool = False,
    revision: str | None = None,
    team: Team = ALONE,
    progress: Progress = silent,
) -> Benchmark:
    """Prefill `batch_size` prompts of `seq_len` tokens, then decode them together."""
    require_available(backend)
    for flag, value in (("--batch-size", batch_size), ("--seq-len", seq_len), ("--max-new-tokens", max_new_tokens)):
        require_at_least(flag, value, 1)
    require_choice("--compile-mode", compile_mode, COMPILE_MODES)
    if not matrix and (skip or check_correctness or compile_mode != "fused"):
        raise QuantkitError("--skip, --compile-mode and --check-correctness need --matrix.")
    axes, start = wanted(skip), time.perf_counter()
    source = Checkpoint(checkpoint, revision)
    if seq_len + max_new_tokens > source.context or batch_size > STEP_ROWS:
        raise QuantkitError(
            f"--seq-len and --max-new-tokens may add up to {source.context:,} for this model, and --batch-size may be "
            f"up to {STEP_ROWS}."
        )
    runner = Runner(open_backend(source, backend, threads, kv_bits, team=team))
    load_s = time.perf_counter() - start
    Batcher(runner).require_room(batch_size * (seq_len + max_new_tokens))
    prompts = np.random.default_rng(0).integers(source.vocabulary, size=(batch_size, seq_len)).tolist()
    result = Benchmark(
        *rates(runner, prompts, max_new_tokens), load_s, peak_memory(), runner.backend.name, runner.backend.kernel
    )
    if not matrix:
        return result
    del runner
    from quantkit.kernels.bandwidth import memory_bandwidth

    def open_mode(mode: str) -> Backend:
        return open_backend(
            source, result.backend, threads, kv_bits, compile_mode if mode == "compiled" else mode, team
        )

    bandwidth = gpu.memory_bandwidth() if result.backend in ON_GPU else memory_bandwidth(threads or physical_cores())
    cases = Matrix(prompts, max_new_tokens, bandwidth, check_correctness, progress).run(axes, open_mode)
    return replace(result, memory_bytes_per_s=bandwidth, matrix=cases)


def rates(runner: Runner, prompts: list[list[int]], new_tokens: int) -> tuple[float, float]:
    next(steps(runner, [prompts[0][:STEP_ROWS]], cached=True))  # wakes the threads, and loads what long steps need
    list(islice(steps(runner, [prompt[:1] for prompt in prompts], cached=True), 2))  # and what short ones need
    texts, start = [list(prompt) for prompt in prompts], time.perf_counter()
    source = steps(runner, texts, cached=True)
    logits, prefilled = next(source), time.perf_counter()
    for _ in range(new_tokens):
        for text, token in zip(texts, logits.argmax(1).tolist(), strict=True):
            text.append(token)
        logits = next(source)
    seconds = time.perf_counter() - prefilled
    return sum(map(len, prompts)) / (prefilled - start), len(prompts) * new_tokens / seconds
