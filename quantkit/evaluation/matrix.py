"""`bench --matrix`: the first token and the whole sequence, eager and compiled, with and without a KV cache."""

import logging
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np

from quantkit.backends.base import PAGE_TOKENS, Backend
from quantkit.errors import QuantkitError, require_choice
from quantkit.inference.runner import Context, Runner, Work
from quantkit.progress import Progress

log = logging.getLogger(__name__)

AXES = ("first-token", "sequence"), ("compiled", "eager"), ("kv-cache", "no-kv-cache")
NEAR_TIE = 0.25  # in standard deviations of the logits


@dataclass(frozen=True)
class Case:
    work: str
    mode: str
    cache: str
    kernel: str
    seconds: float
    tokens_per_s: float  # new tokens, summed over the batch
    bandwidth_share: float | None  # of the steps that decode from the cache
    agreement: float | None  # the share of its tokens that are the first case's
    correct: bool | None  # every other one was a near tie


def wanted(skip: Collection[str]) -> list[list[str]]:
    for name in skip:
        require_choice("--skip case", name, [own for axis in AXES for own in axis])
    axes = [[name for name in axis if name not in skip] for axis in AXES]
    if not all(axes):
        raise QuantkitError(f"--skip leaves nothing to run. Keep one of {' and '.join(AXES[axes.index([])])}.")
    return axes


def steps(runner: Runner, texts: list[list[int]], cached: bool) -> Iterator[np.ndarray]:
    """Each text's next logits, again and again. The caller appends a token to each text in between."""
    contexts = [Context() for _ in texts]
    try:
        while True:
            if cached and contexts[0].length:
                yield np.concatenate(runner.advance([Work(c, t[-1:], 1) for c, t in zip(contexts, texts, strict=True)]))
                continue
            for context in contexts:
                context.length = 0
            yield np.stack([runner.extend(context, text) for context, text in zip(contexts, texts, strict=True)])
    finally:
        for context in contexts:
            runner.rewind(context)


@dataclass
class Matrix:
    prompts: list[list[int]]
    new_tokens: int
    bandwidth: float
    check: bool
    progress: Progress
    expected: np.ndarray | None = None  # [steps, batch]

    def run(self, axes: list[list[str]], open_mode: Callable[[str], Backend]) -> list[Case]:
        works, modes, caches = axes
        cases = []
        for mode in modes:
            runner = Runner(open_mode(mode))
            if mode == "compiled" and not runner.backend.compiled:
                log.warning("No fused step runs this, so the compiled cases are left out. Try --compile-mode default.")
                continue
            self._generate(runner, 2, True, "Warming up")
            for cache in caches:
                cases += [case for case in self._cases(runner, mode, cache, "sequence" in works) if case.work in works]
            del runner
        return cases

    def _cases(self, runner: Runner, mode: str, cache: str, whole: bool) -> Iterator[Case]:
        """One run gives both: the first token is the start of the sequence."""
        count, backend = self.new_tokens if whole else 1, runner.backend
        ends, tokens, gaps = self._generate(runner, count, cache == "kv-cache", f"{mode}, {cache}")
        if self.check and self.expected is None:
            self.expected = tokens
        context = len(self.prompts) * (len(self.prompts[0]) + count / 2)
        read = (count - 1) * (backend.weight_bytes + context * backend.page_bytes / PAGE_TOKENS)
        for work, done in (("first-token", 1), ("sequence", count)):
            share = read / (ends[-1] - ends[0]) / self.bandwidth if done > 1 and cache == "kv-cache" else None
            verdict = (float((gaps[:done] == 0).mean()), bool((gaps[:done] < NEAR_TIE).all())) if self.check else None
            seconds = ends[done - 1]
            rate = done * len(self.prompts) / seconds
            yield Case(work, mode, cache, backend.kernel, seconds, rate, share, *verdict or (None, None))

    def _generate(
        self, runner: Runner, count: int, cached: bool, label: str
    ) -> tuple[list[float], np.ndarray, np.ndarray]:
        """When each step ended, its tokens, and how far below the best they lay.

        A checked case is fed the first case's tokens, so that one near tie does not make all the rest differ.
        """
        texts, ends, tokens, gaps, seconds = [list(own) for own in self.prompts], [], [], [], 0.0
        source = steps(runner, texts, cached)
        for step in range(count):
            self.progress(label, step, count)
            start = time.perf_counter()
            logits = next(source)
            ends.append(seconds := seconds + time.perf_counter() - start)
            known = self.expected is not None and step < len(self.expected)
            tokens.append(self.expected[step] if self.expected is not None and known else logits.argmax(1))
            gaps.append((logits.max(1) - logits[np.arange(len(texts)), tokens[-1]]) / logits.std(1))
            for text, token in zip(texts, tokens[-1].tolist(), strict=True):
                text.append(token)
        self.progress(label, count, count)
        return ends, np.array(tokens), np.array(gaps)
