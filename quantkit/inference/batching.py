"""Continuous batching: each step decodes every running job, and fills its spare rows with prompts."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from quantkit.backends.base import PAGE_TOKENS, STEP_ROWS
from quantkit.errors import TooLongError
from quantkit.inference.job import Job
from quantkit.inference.prefixes import PrefixCache
from quantkit.inference.runner import Runner, Work, pages_for
from quantkit.inference.speculation import StepCosts
from quantkit.progress import Progress, silent

HEADROOM = 256  # tokens that every job can still grow by when another is let in


class Batcher:
    def __init__(self, runner: Runner, prefixes: PrefixCache | None = None, busy_rows: int = STEP_ROWS) -> None:
        """A step has up to `busy_rows` while some job decodes: a longer one would hold up its next token."""
        self.runner, self.prefixes, self.busy_rows, self.costs = runner, prefixes, busy_rows, StepCosts()
        self.page_budget = runner.backend.most_pages - (prefixes.memory_pages if prefixes else 0)

    @property
    def most_tokens(self) -> int:
        return self.page_budget * PAGE_TOKENS

    def require_room(self, tokens: int) -> None:
        if tokens > self.most_tokens:
            needed, free = (
                pages * self.runner.backend.page_bytes / 1e9 for pages in (pages_for(tokens), self.page_budget)
            )
            raise TooLongError(
                f"The KV cache for {tokens:,} tokens takes {needed:.1f} GB, and {free:.1f} GB are free. Shorten the "
                "prompt, lower --max-new-tokens or pass --kv-bits 8."
            )

    def run(self, jobs: Iterable[Job], batch_size: int, progress: Progress = silent) -> Iterator[Job]:
        """Yield a job each time it has gained tokens. Jobs are taken from `jobs` only as there is room for them."""
        source, waiting, running = iter(jobs), deque[Job](), list[Job]()
        try:
            while True:
                waiting += islice(source, batch_size - len(running) - len(waiting))
                if not (waiting or running):
                    return
                yield from self.step(waiting, running, batch_size, progress)
        finally:
            for job in running:
                self.release(job)

    def step(self, waiting: deque[Job], running: list[Job], batch_size: int, progress: Progress = silent) -> list[Job]:
        """Move jobs from `waiting` to `running`, and out of that as they end. Returns those that have news."""
        while len(running) > 1 and not self._fit(running, 1):  # the newest starts again when there is room
            waiting.appendleft(newest := running.pop())
            self.release(newest)
        while waiting and len(running) < min(batch_size, self.busy_rows):
            if running and not self._fit([*running, waiting[0]], HEADROOM):
                break
            running.append(job := waiting.popleft())
            job.started = job.started or time.perf_counter()
            job.cached_tokens = job.context.length
        active = [job for job in running if not job.finish_reason]  # another thread may have cancelled one
        advanced = self._advance(active, progress) if active else []
        ended = [job for job in running if job.finish_reason]
        for job in ended:
            running.remove(job)
            self.release(job)
        return list(dict.fromkeys(advanced + ended))

    def _fit(self, jobs: list[Job], growth: int) -> bool:
        return sum(pages_for(min(job.most_tokens, len(job.tokens) + growth)) for job in jobs) <= self.page_budget

    def _advance(self, running: list[Job], progress: Progress) -> list[Job]:
        first, guesses = running[0], []
        alone = len(running) == 1 and first.decoding
        if alone and first.drafter:  # in a batch, the other jobs put the spare arithmetic to better use
            guesses = first.drafter.propose(first.tokens, first.most_tokens - len(first.tokens) - 1, self.costs)
        batch = {job: Work(job.context, job.tokens[-1:] + guesses, 1 + len(guesses)) for job in running if job.decoding}
        room = (self.busy_rows if batch else STEP_ROWS) - len(batch)
        for job in running:
            if room and not job.decoding:
                # Only now, when the jobs before it have shared their pages.
                if self.prefixes and not (job.context.length or job.unscored):
                    self.prefixes.restore(job.context, job.tokens[:-1])
                    job.cached_tokens = min(job.context.length, job.prompt_tokens)
                chunk = job.tokens[job.context.length : job.context.length + room]
                is_last = job.context.length + len(chunk) == len(job.tokens)
                batch[job] = Work(job.context, chunk, len(chunk) if job.unscored else int(is_last))
                room -= len(chunk)
        start = time.perf_counter()
        results = dict(zip(batch, self.runner.advance(list(batch.values())), strict=True))
        for job, work in batch.items():
            if self.prefixes and len(work.tokens) > 1 + len(guesses):
                self.prefixes.share(job.context, job.tokens)
        if alone:
            self.costs.record(1 + len(guesses), time.perf_counter() - start)
        elif len(running) == 1 and first.prompt_tokens - first.cached_tokens > STEP_ROWS:
            progress("Reading the prompt", first.context.length, first.prompt_tokens)
        return [job for job, logits in results.items() if job.accept(logits, guesses)]

    def release(self, job: Job) -> None:
        if self.prefixes:
            self.prefixes.release(job.context, job.tokens)
        elif not job.keeps_context:
            self.runner.rewind(job.context)
        if job.drafter:
            job.drafter.close()
