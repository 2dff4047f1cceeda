"""A loaded model: prompts in, text out."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack, overload

from quantkit.backends import open_backend, require_available
from quantkit.errors import QuantkitError, require_at_least, require_choice
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.files import Location
from quantkit.formats.tokenizer import Messages, Tokenizer
from quantkit.inference.batching import Batcher, Job
from quantkit.inference.reply import Reply
from quantkit.inference.runner import Runner
from quantkit.inference.sampling import Sampler, Sampling
from quantkit.inference.speculation import Drafter, DraftModel, PromptLookup
from quantkit.progress import Progress, silent
from quantkit.team import ALONE, Team

NEW_TOKENS = 512
BATCH_SIZE = 16
Prompt = str | Messages


class Options(TypedDict, total=False):
    """Sampling settings that are left out, or None, come from the model's generation config."""

    raw: bool
    system: str | None
    tools: list[Any] | None
    max_new_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    repetition_penalty: float | None
    stop: str | Sequence[str] | None
    seed: int | None
    ignore_eos: bool
    speculation: bool


@dataclass(frozen=True)
class Generation:
    text: str
    finish_reason: str  # "stop" or "length"
    prompt_tokens: int
    new_tokens: int  # the token that ended the reply among them
    backend: str
    kernel: str
    first_token_s: float
    decode_tokens_per_s: float

    @property
    def summary(self) -> str:
        ending = "" if self.finish_reason == "stop" else ", cut off at the token limit"
        return (
            f"{self.prompt_tokens} prompt tokens, first token in {self.first_token_s:.2f} s; {self.new_tokens} new "
            f"tokens at {self.decode_tokens_per_s:.1f} tokens/s{ending}; {self.backend} backend, {self.kernel}"
        )


class Stream(Iterator[str]):
    """A reply's pieces of text. Once they are all read, `result` holds the whole."""

    def __init__(self, model: "Model", job: Job, progress: Progress) -> None:
        self._model, self._job = model, job
        self._pieces = (
            piece for own in model.run([job], progress=progress) if own.reply and (piece := own.reply.take())
        )

    def __next__(self) -> str:
        return next(self._pieces)

    @property
    def result(self) -> Generation:
        for _ in self:
            pass
        return self._model.result(self._job)


class Model:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, runner: Runner, draft: "Model | None") -> None:
        self.checkpoint, self.tokenizer, self.runner, self.draft = checkpoint, tokenizer, runner, draft
        self.defaults = checkpoint.files.json("generation_config.json")
        self.end_tokens = checkpoint.end_tokens(tokenizer)
        self.batcher = Batcher(runner)
        self._turn = threading.Lock()

    @overload
    def generate(self, prompt: str, **options: Unpack[Options]) -> Generation: ...  # type: ignore[overload-overlap]

    @overload
    def generate(self, prompt: Sequence[str], **options: Unpack[Options]) -> list[Generation]: ...

    def generate(self, prompt: str | Sequence[str], **options: Unpack[Options]) -> Generation | list[Generation]:
        """Answer a prompt, or a list of prompts in batches."""
        if isinstance(prompt, str):
            return self.stream(prompt, **options).result
        jobs = [self.job(own, options, index) for index, own in enumerate(prompt)]
        for _ in self.run(jobs):
            pass
        return [self.result(job) for job in jobs]

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Generation:
        """Answer a conversation: a list of `{"role": ..., "content": ...}`."""
        return self.stream(messages, **options).result

    def stream(self, prompt: Prompt, *, progress: Progress = silent, **options: Unpack[Options]) -> Stream:
        return Stream(self, self.job(prompt, options), progress)

    def run(self, jobs: Iterable[Job], batch_size: int = BATCH_SIZE, progress: Progress = silent) -> Iterator[Job]:
        """Callers on several threads take turns, a step at a time: the backend has one set of buffers."""
        steps = self.batcher.run(jobs, batch_size, progress)
        while True:
            with self._turn:
                job = next(steps, None)
            if job is None:
                return
            yield job

    def job(self, prompt: Prompt, options: Options, index: int = 0) -> Job:
        """Check a request and make its job. `index` moves the seed on, so that equal prompts get their own replies."""
        sampler, stops, new_tokens = self.settings(options, index)
        tokens, continues = self._encode(prompt, options)
        limit = self.checkpoint.context
        if len(tokens) >= limit:
            raise QuantkitError(f"The prompt has {len(tokens):,} tokens, and the model takes {limit:,} with its reply.")
        self.checkpoint.require_known_tokens(tokens, "The prompt")
        most = min(len(tokens) + new_tokens, limit)
        self.batcher.require_room(most)
        reply = Reply(self.tokenizer.backend, tokens if continues else (), stops)
        # A reply's text leaves special tokens out, so as stops they are matched by id.
        added = self.tokenizer.backend.get_added_tokens_decoder() if stops else {}
        end_tokens = [token for token, own in added.items() if own.content in stops]
        end_tokens += [] if options.get("ignore_eos") else self.end_tokens
        guesses = options.get("speculation", True) and self.runner.backend.rewinds
        return Job(tokens, most, sampler, end_tokens, reply, self._drafter() if guesses else None)

    def settings(self, options: Options, index: int = 0) -> tuple[Sampler, list[str], int]:
        given: Mapping[str, Any] = options
        for key in given:
            require_choice("option", key, list(Options.__annotations__))
        names = "temperature", "top_p", "top_k", "repetition_penalty"
        sampling, seed = Sampling.over(self.defaults, **{name: given.get(name) for name in names}), given.get("seed")
        require_at_least("--max-new-tokens", given.get("max_new_tokens"), 1)
        stop = given.get("stop")
        stops = [stop] if isinstance(stop, str) else list(stop or ())
        if "" in stops:
            raise QuantkitError("--stop needs some text: an empty one would end every reply at once.")
        if given.get("system") is not None and (given.get("raw") or self.tokenizer.chat_template is None):
            raise QuantkitError("--system needs a chat template. Without one, put that text in the prompt.")
        return (
            Sampler(sampling, None if seed is None else seed + index),
            stops,
            given.get("max_new_tokens") or NEW_TOKENS,
        )

    def _encode(self, prompt: Prompt, options: Options) -> tuple[list[int], bool]:
        """The prompt's tokens, and whether the reply continues its text."""
        if not prompt:
            raise QuantkitError("The prompt is empty.")
        if isinstance(prompt, str) and (options.get("raw") or self.tokenizer.chat_template is None):
            return self.tokenizer.encode(prompt), True
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return self.tokenizer.encode_chat(
            messages, reply=True, system=options.get("system"), tools=options.get("tools")
        ), False

    def _drafter(self) -> Drafter:
        if self.draft is None:
            return PromptLookup()
        shared = min(self.checkpoint.vocabulary, self.draft.checkpoint.vocabulary)  # they may be padded differently
        return DraftModel(self.draft.runner, self.draft.checkpoint.context, shared)

    def result(self, job: Job) -> Generation:
        new, seconds = len(job.tokens) - job.prompt_tokens, job.last_token_at - job.first_token_at
        return Generation(
            text=job.reply.text if job.reply else "",
            finish_reason=job.finish_reason or "length",
            prompt_tokens=job.prompt_tokens,
            new_tokens=new,
            backend=self.runner.backend.name,
            kernel=self.runner.backend.kernel,
            first_token_s=job.first_token_at - job.started,
            decode_tokens_per_s=(new - 1) / seconds if seconds else 0.0,
        )


def load(
    checkpoint: Location,
    backend: str = "auto",
    *,
    revision: str | None = None,
    threads: int | None = None,
    kv_bits: int = 16,
    draft: Location | None = None,
    team: Team = ALONE,
) -> Model:
    """Load a folder or Hub id, quantized or not. `draft` is a smaller model that guesses tokens for it."""
    require_available(backend)
    source = Checkpoint(checkpoint, revision)
    tokenizer = Tokenizer(source.files)
    drafter = None if draft is None else load(draft, backend, threads=threads, kv_bits=kv_bits)
    if drafter and (source.anatomy.is_recurrent or drafter.checkpoint.anatomy.is_recurrent):
        raise QuantkitError("--draft needs two models without recurrent layers: those cannot take a wrong guess back.")
    if drafter and (
        drafter.tokenizer.backend.get_vocab() != tokenizer.backend.get_vocab()
        or drafter.checkpoint.vocabulary < tokenizer.backend.get_vocab_size()
    ):
        raise QuantkitError(f"{draft} cannot draft for {source}: their vocabularies differ.")
    return Model(source, tokenizer, Runner(open_backend(source, backend, threads, kv_bits, team=team)), drafter)
