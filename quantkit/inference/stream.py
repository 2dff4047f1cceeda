"""A reply as its caller sees it: in pieces, and whole."""

from collections.abc import Iterator
from dataclasses import dataclass

from quantkit.backends.base import Backend
from quantkit.inference.job import Job

ENDINGS = {"stop": "", "length": ", cut off at the token limit", "cancelled": ", cancelled"}


@dataclass(frozen=True)
class Generation:
    text: str
    finish_reason: str  # one of ENDINGS
    prompt_tokens: int
    new_tokens: int  # the token that ended the reply among them
    backend: str
    kernel: str
    first_token_s: float
    decode_tokens_per_s: float

    @classmethod
    def of(cls, job: Job, backend: Backend) -> "Generation":
        new, seconds = len(job.tokens) - job.prompt_tokens, job.last_token_at - job.first_token_at
        return cls(
            text=job.reply.text if job.reply else "",
            finish_reason=job.finish_reason or "length",
            prompt_tokens=job.prompt_tokens,
            new_tokens=new,
            backend=backend.name,
            kernel=backend.kernel,
            first_token_s=max(job.first_token_at - job.started, 0.0),
            decode_tokens_per_s=(new - 1) / seconds if seconds else 0.0,
        )

    @property
    def summary(self) -> str:
        return (
            f"{self.prompt_tokens} prompt tokens, first token in {self.first_token_s:.2f} s; {self.new_tokens} new "
            f"tokens at {self.decode_tokens_per_s:.1f} tokens/s{ENDINGS[self.finish_reason]}; {self.backend} backend, "
            f"{self.kernel}"
        )


class Stream(Iterator[str]):
    """A reply's pieces of text. Once they are all read, `result` holds the whole."""

    def __init__(self, job: Job, steps: Iterator[Job], backend: Backend) -> None:
        self._job, self._backend, self.cancel = job, backend, job.cancel
        self._pieces = (piece for own in steps if own.reply and (piece := own.reply.take()))

    def __next__(self) -> str:
        return next(self._pieces)

    @property
    def result(self) -> Generation:
        for _ in self:
            pass
        return Generation.of(self._job, self._backend)
