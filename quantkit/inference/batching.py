"""Continuous batching: each step decodes every running job, and fills its spare rows with prompts."""

import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from quantkit.backends.base import STEP_ROWS
from quantkit.errors import QuantkitError
from quantkit.inference.reply import Reply
from quantkit.inference.runner import Context, Runner, Work, pages_for
from quantkit.inference.sampling import Sampler
from quantkit.inference.speculation import Drafter, StepCosts
from quantkit.machine import available_memory
from quantkit.progress import Progress, silent


@dataclass(eq=False)
class Job:
    tokens: list[int]  # the prompt, then what has been generated
    most_tokens: int  # of both together
    sampler: Sampler
    end_tokens: Collection[int] = ()
    reply: Reply | None = None
    drafter: Drafter | None = None
    context: Context = field(default_factory=Context)
    finish_reason: str | None = None
    started: float = 0.0
    first_token_at: float = 0.0
    last_token_at: float = 0.0

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.tokens)

    @property
    def decoding(self) -> bool:
        return len(self.tokens) > self.prompt_tokens

    def accept(self, logits: np.ndarray, guesses: list[int]) -> None:
        """Sample from each row of logits for as long as the guess that led to it was right."""
        self.last_token_at = time.perf_counter()
        self.first_token_at = self.first_token_at or self.last_token_at
        for row, guess in zip(logits, [*guesses, None], strict=True):
            self._append(self.sampler(row, self.tokens))
            if self.finish_reason or self.tokens[-1] != guess:
                break
        self.context.length = len(self.tokens) - 1

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        ends = token in self.end_tokens
        if self.reply and not ends:
            self.reply.add(token)
            ends = self.reply.stopped
        if ends or len(self.tokens) >= self.most_tokens:
            if self.reply:
                self.reply.close()
            self.finish_reason = "stop" if ends else "length"


class Batcher:
    def __init__(self, runner: Runner) -> None:
        self.runner, self.costs = runner, StepCosts()
        self.page_budget = int(0.9 * available_memory()) // runner.backend.page_bytes

    def require_room(self, tokens: int) -> None:
        if pages_for(tokens) > self.page_budget:
            needed, free = (
                pages * self.runner.backend.page_bytes / 1e9 for pages in (pages_for(tokens), self.page_budget)
            )
            raise QuantkitError(
                f"The KV cache for {tokens:,} tokens takes {needed:.1f} GB, and {free:.1f} GB are free. Shorten the "
                "prompt, lower --max-new-tokens or pass --kv-bits 8."
            )

    def run(self, jobs: Iterable[Job], batch_size: int, progress: Progress = silent) -> Iterator[Job]:
        """Yield a job each time it has gained tokens. Jobs are taken from `jobs` only as there is room for them."""
        waiting, running = iter(jobs), list[Job]()
        upcoming = next(waiting, None)
        try:
            while upcoming or running:
                while upcoming and len(running) < min(batch_size, STEP_ROWS):
                    if running and sum(pages_for(job.most_tokens) for job in [*running, upcoming]) > self.page_budget:
                        break
                    upcoming.started = time.perf_counter()
                    running.append(upcoming)
                    upcoming = next(waiting, None)
                advanced = self._step(running, progress)
                for job in advanced:
                    if job.finish_reason:
                        running.remove(job)
                        self._release(job)
                yield from advanced
        finally:
            for job in running:
                self._release(job)

    def _step(self, running: list[Job], progress: Progress) -> list[Job]:
        first, guesses = running[0], []
        alone = len(running) == 1 and first.decoding
        if alone and first.drafter:  # in a batch, the other jobs put the spare arithmetic to better use
            guesses = first.drafter.propose(first.tokens, first.most_tokens - len(first.tokens) - 1, self.costs)
        batch = {job: Work(job.context, job.tokens[-1:] + guesses, 1 + len(guesses)) for job in running if job.decoding}
        room = STEP_ROWS - len(batch)
        for job in running:
            if room and not job.decoding:
                chunk = job.tokens[job.context.length : job.context.length + room]
                batch[job] = Work(job.context, chunk, int(job.context.length + len(chunk) == len(job.tokens)))
                room -= len(chunk)
        start = time.perf_counter()
        results = dict(zip(batch, self.runner.advance(list(batch.values())), strict=True))
        if alone:
            self.costs.record(1 + len(guesses), time.perf_counter() - start)
        elif len(running) == 1 and first.prompt_tokens > STEP_ROWS:
            progress("Reading the prompt", first.context.length, first.prompt_tokens)
        advanced = [job for job, logits in results.items() if len(logits)]
        for job in advanced:
            job.accept(results[job], guesses)
        return advanced

    def _release(self, job: Job) -> None:
        self.runner.release(job.context)
        if job.drafter:
            job.drafter.close()
