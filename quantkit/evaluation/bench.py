"""Time a checkpoint on random prompts."""

import time
from dataclasses import dataclass

import numpy as np

from quantkit.backends import open_backend, require_available
from quantkit.backends.base import STEP_ROWS
from quantkit.errors import QuantkitError, require_at_least
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.files import Location
from quantkit.inference.batching import Batcher
from quantkit.inference.runner import Context, Runner, Work
from quantkit.machine import peak_memory


@dataclass(frozen=True)
class Benchmark:
    prefill_tokens_per_s: float
    decode_tokens_per_s: float  # summed over the batch, without speculation
    load_s: float
    peak_memory_bytes: int
    backend: str
    kernel: str


def bench(
    checkpoint: Location,
    backend: str = "auto",
    *,
    batch_size: int = 2,
    seq_len: int = 512,
    max_new_tokens: int = 256,
    kv_bits: int = 16,
    threads: int | None = None,
    revision: str | None = None,
) -> Benchmark:
    """Prefill `batch_size` prompts of `seq_len` tokens, then decode them together."""
    require_available(backend)
    for flag, value in (("--batch-size", batch_size), ("--seq-len", seq_len), ("--max-new-tokens", max_new_tokens)):
        require_at_least(flag, value, 1)
    start = time.perf_counter()
    source = Checkpoint(checkpoint, revision)
    if seq_len + max_new_tokens > source.context or batch_size > STEP_ROWS:
        raise QuantkitError(
            f"--seq-len and --max-new-tokens may add up to {source.context:,} for this model, and --batch-size may be "
            f"up to {STEP_ROWS}."
        )
    runner = Runner(open_backend(source, backend, threads, kv_bits))
    load_s = time.perf_counter() - start
    Batcher(runner).require_room(batch_size * (seq_len + max_new_tokens))
    prompts = np.random.default_rng(0).integers(source.vocabulary, size=(batch_size, seq_len)).tolist()
    contexts = [Context() for _ in prompts]
    runner.extend(contexts[0], prompts[0][:16])  # wakes the threads and the caches
    runner.release(contexts[0])

    start = time.perf_counter()
    logits = [runner.extend(context, prompt) for context, prompt in zip(contexts, prompts, strict=True)]
    prefill = batch_size * seq_len / (time.perf_counter() - start)
    start = time.perf_counter()
    for _ in range(max_new_tokens):
        logits = runner.advance([Work(c, [int(own.argmax())], 1) for c, own in zip(contexts, logits, strict=True)])
    decode = batch_size * max_new_tokens / (time.perf_counter() - start)
    return Benchmark(prefill, decode, load_s, peak_memory(), runner.backend.name, runner.backend.kernel)
