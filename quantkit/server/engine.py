"""The thread that runs the model, and how requests wait for it."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from typing import Self

from quantkit.errors import QuantkitError
from quantkit.inference.batching import Batcher
from quantkit.inference.job import Job
from quantkit.inference.model import Model
from quantkit.inference.prefixes import PrefixCache
from quantkit.server.errors import ApiError

log = logging.getLogger(__name__)

BUSY_ROWS = 128
IDLE_SECONDS = 1.0  # after which unused pages are given back
PAUSE_SECONDS = 0.05  # between a stream's pieces: sending and reading them takes the kernels' cores
KEEP_ALIVE_SECONDS = 5.0


class Ticket:
    """A request's jobs. It is made on the event loop, and woken from the engine's thread."""

    def __init__(self, jobs: list[Job], streams: bool) -> None:
        self.jobs, self.streams, self.failure = jobs, streams, ""
        self._loop, self._news = asyncio.get_running_loop(), asyncio.Event()

    def wake(self, job: Job) -> None:
        if job.finish_reason or (self.streams and not self._news.is_set()):
            with suppress(RuntimeError):  # the server has stopped
                self._loop.call_soon_threadsafe(self._news.set)

    def cancel(self) -> None:
        for job in self.jobs:
            job.cancel()
        self._news.set()

    async def changes(self) -> AsyncIterator[None]:
        """Each time that there may be news, or that the client should hear something. The caller stops it."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    await self._news.wait()
            self._news.clear()
            if self.failure:
                raise ApiError(500, self.failure)
            yield
            await asyncio.sleep(PAUSE_SECONDS * self.streams)


class Engine:
    def __init__(self, model: Model, prefixes: PrefixCache | None, batch_size: int, queue: int) -> None:
        self.model, self.batch_size, self.places = model, batch_size, batch_size + queue
        self.batcher = model.batcher = Batcher(model.runner, prefixes, max(BUSY_ROWS, 2 * batch_size))
        self.waiting, self.running, self.requests = deque[Job](), list[Job](), 0
        self._tickets: dict[Job, Ticket] = {}
        self._arrivals, self._bell, self._stopping = deque[Job](), threading.Event(), False
        self._thread = threading.Thread(target=self._work, name="engine")

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping = True
        self._bell.set()
        self._thread.join()

    @contextmanager
    def place(self) -> Iterator[None]:
        """Held from before a request's body is read until its last byte is sent."""
        if self.requests >= self.places:
            raise ApiError(429, "The server's queue is full. Try again shortly.", "rate_limit_exceeded")
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    def submit(self, jobs: list[Job], streams: bool) -> Ticket:
        ticket = Ticket(jobs, streams)
        self._tickets.update(dict.fromkeys(jobs, ticket))
        self._arrivals.extend(jobs)
        self._bell.set()
        return ticket

    def _work(self) -> None:
        while not self._stopping:
            self._bell.clear()
            while self._arrivals:
                self.waiting.append(self._arrivals.popleft())
            for job in [own for own in self.waiting if own.finish_reason]:
                self.waiting.remove(job)
                del self._tickets[job]
            if self.waiting or self.running:
                self._step()
            elif not (self._stopping or self._bell.wait(IDLE_SECONDS)):
                self.model.runner.trim()
                self._bell.wait()

    def _step(self) -> None:
        try:
            advanced = self.batcher.step(self.waiting, self.running, self.batch_size)
        except Exception as error:  # whatever it was, the waiting requests can still be answered
            message = str(error) if isinstance(error, QuantkitError) else f"Generating failed: {type(error).__name__}."
            log.error(message, exc_info=not isinstance(error, QuantkitError))
            advanced, self.running = self.running, []
            for job in advanced:
                self._tickets[job].failure = message
                job.cancel()
                self.batcher.release(job)
        for job in advanced:
            self._tickets[job].wake(job)
            if job not in self.running:
                del self._tickets[job]
