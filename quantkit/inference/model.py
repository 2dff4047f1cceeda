"""A loaded model: prompts in, text out."""

import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Unpack, cast, overload

from quantkit.errors import QuantkitError, TooLongError
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.messages import Messages
from quantkit.formats.tokenizer import Tokenizer
from quantkit.inference.batching import Batcher
from quantkit.inference.constraint import Constraint, Grammars, json_rule
from quantkit.inference.job import Job
from quantkit.inference.options import Options, Settings
from quantkit.inference.reply import THINK, THOUGHT, Reply
from quantkit.inference.runner import Runner
from quantkit.inference.sampling import Sampler
from quantkit.inference.session import Session
from quantkit.inference.speculation import Drafter, DraftModel, PromptLookup
from quantkit.inference.stream import Generation, Stream
from quantkit.progress import Progress, silent

BATCH_SIZE = 16
Prompt = str | Messages | Sequence[int]


class Model:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, runner: Runner, draft: "Model | None") -> None:
        self.checkpoint, self.tokenizer, self.runner, self.draft = checkpoint, tokenizer, runner, draft
        self.defaults = checkpoint.files.json("generation_config.json")
        self.end_tokens = checkpoint.end_tokens(tokenizer)
        self.batcher = Batcher(runner)
        self.turn = threading.Lock()
        """Callers on several threads take turns, a step at a time: the backend has one set of buffers."""

    def __await__(self) -> Generator[Any, None, "Model"]:
        yield from ()
        return self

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
        job = self.job(prompt, options)
        return Stream(job, self.run([job], progress=progress), self.runner.backend)

    def session(self, system: str | None = None, max_bytes: int | None = None) -> Session:
        """A text or conversation whose KV cache is kept between calls, and never takes more than `max_bytes`."""
        return Session(self, system, max_bytes)

    def run(self, jobs: Iterable[Job], batch_size: int = BATCH_SIZE, progress: Progress = silent) -> Iterator[Job]:
        steps = self.batcher.run(jobs, batch_size, progress)
        while True:
            with self.turn:
                job = next(steps, None)
            if job is None:
                return
            yield job

    def job(self, prompt: Prompt, options: Options, index: int = 0, most: int | None = None) -> Job:
        """Check a request and make its job, which ends by `most` tokens in all.

        `index` moves the seed on, so that equal prompts get their own replies.
        """
        settings, (tokens, continues) = self.settings(options), self._encode(prompt, options)
        limit = min(self.checkpoint.context, most or self.checkpoint.context)
        if len(tokens) >= limit:
            raise TooLongError(f"The prompt has {len(tokens):,} tokens, and the model takes {limit:,} with its reply.")
        self.checkpoint.require_known_tokens(tokens, "The prompt")
        most = min(len(tokens) + settings.new_tokens, limit)
        self.batcher.require_room(most)
        seed = options.get("seed")
        sampler = Sampler(settings.sampling, None if seed is None else seed + index)
        sampler.constraint = self.schema_constraint(options, tokens)
        reply = Reply(self.tokenizer.backend, tokens if continues else (), settings.stops)
        # A reply's text leaves special tokens out, so as stops they are matched by id.
        added = self.tokenizer.backend.get_added_tokens_decoder() if settings.stops else {}
        end_tokens = [token for token, own in added.items() if own.content in settings.stops]
        end_tokens += [] if options.get("ignore_eos") else self.end_tokens
        guesses = options.get("speculation", True) and self.runner.backend.rewinds
        return Job(tokens, most, sampler, end_tokens, reply, self._drafter() if guesses else None)

    def settings(self, options: Options) -> Settings:
        settings = Settings.checked(options, self.defaults)
        if options.get("system") is not None and (options.get("raw") or self.tokenizer.chat_template is None):
            raise QuantkitError("--system needs a chat template. Without one, put that text in the prompt.")
        if settings.sampling.logit_bias:
            self.checkpoint.require_known_tokens(list(settings.sampling.logit_bias), "logit_bias")
        return settings

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.checkpoint.vocabulary, self.end_tokens)

    def opens_thought(self, prompt: Sequence[int]) -> bool:
        thinks = self.tokenizer.backend.token_to_id(THOUGHT) is not None
        return thinks and self.tokenizer.decode(prompt[-16:]).rstrip().endswith(THINK)

    def constraint(self, grammar: str, prompt: Sequence[int]) -> Constraint:
        """If the prompt has the model think first, it holds from the end of that."""
        after = self.tokenizer.backend.token_to_id(THOUGHT) if self.opens_thought(prompt) else None
        return self.grammars.constraint(grammar, after)

    def schema_constraint(self, options: Options, prompt: Sequence[int]) -> Constraint | None:
        schema = options.get("json_schema")
        return None if schema is None else self.constraint(f"start: {json_rule(schema)}", prompt)

    def _encode(self, prompt: Prompt, options: Options) -> tuple[list[int], bool]:
        """The prompt's tokens, and whether the reply continues its text."""
        if not prompt:
            raise QuantkitError("The prompt is empty.")
        if isinstance(prompt, str) and (options.get("raw") or self.tokenizer.chat_template is None):
            return self.tokenizer.encode(prompt), True
        if isinstance(prompt, list) and all(type(own) is int for own in prompt):
            return list(prompt), bool(options.get("raw"))
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else cast(Messages, prompt)
        system, tools = options.get("system"), options.get("tools")
        return self.tokenizer.encode_chat(messages, reply=True, system=system, tools=tools), False

    def _drafter(self) -> Drafter:
        if self.draft is None:
            return PromptLookup()
        shared = min(self.checkpoint.vocabulary, self.draft.checkpoint.vocabulary)  # they may be padded differently
        return DraftModel(self.draft.runner, self.draft.checkpoint.context, shared)

    def result(self, job: Job) -> Generation:
        return Generation.of(job, self.runner.backend)
