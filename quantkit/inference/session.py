"""A text or a conversation that keeps its KV cache between calls, within a budget and with no limit to its length."""

import copy
import hashlib
import operator
import weakref
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np

from quantkit import __version__
from quantkit.backends.base import PAGE_TOKENS
from quantkit.errors import QuantkitError, TooLongError, require_at_least
from quantkit.formats.files import Location, user_path
from quantkit.inference import session_file
from quantkit.inference.history import History, common_length
from quantkit.inference.job import Job
from quantkit.inference.options import Options
from quantkit.inference.runner import Context
from quantkit.inference.stream import Generation, Stream
from quantkit.progress import Progress, silent

if TYPE_CHECKING:
    from quantkit.inference.model import Model

Text = str | Sequence[int]


class Session:
    def __init__(self, model: "Model", system: str | None, max_bytes: int | None) -> None:
        self._model, self._runner, backend = model, model.runner, model.runner.backend
        if max_bytes is not None and not backend.rewinds:
            raise QuantkitError("A model with recurrent layers takes no limit on its cache: their state cannot be cut.")
        require_at_least("The cache's size in bytes", max_bytes, backend.page_bytes)
        pages = backend.most_pages if max_bytes is None else min(backend.most_pages, max_bytes // backend.page_bytes)
        self.capacity = min(int(pages) * PAGE_TOKENS, model.checkpoint.context)
        """The most tokens that the model sees at once."""
        self._history, self._context, self._cached = History(system), Context(), list[int]()
        self._reply: Stream | None = None
        weakref.finalize(self, self._runner.rewind, self._context)

    @property
    def kv_bytes(self) -> int:
        return len(self._context.pages) * self._runner.backend.page_bytes

    @property
    def system(self) -> str | None:
        return self._history.system

    @property
    def tokens(self) -> list[int]:
        return list(self._history.tokens)

    @property
    def evicted(self) -> list[int]:
        """The tokens that the model no longer sees."""
        return np.delete(self._history.tokens, np.array(self._history.window, int)).tolist()

    @property
    def messages(self) -> list[dict[str, Any]]:
        return copy.deepcopy(self._history.messages)

    @property
    def turns(self) -> list[int]:
        """Where in `tokens` each of the user's messages starts."""
        return list(self._history.turns)

    def clear(self) -> None:
        """Forget all but the system prompt."""
        self._end_reply()
        self._history = History(self._history.system)
        self._runner.rewind(self._context)

    def prefill(self, text: Text) -> np.ndarray:
        """Start again with a text, after the system prompt if there is one. Returns the next token's logits."""
        return self._append(History(self._history.system), text)

    def extend(self, text: Text) -> np.ndarray:
        if self._history.messages:
            raise QuantkitError("This session holds a conversation. Go on with chat, or start a text with prefill.")
        return self._append(self._history, text)

    def step(self, token: int) -> np.ndarray:
        return self.extend([token])

    def slide(self, tokens: int) -> np.ndarray:
        """Evict this many of the oldest tokens after the system prompt."""
        require_at_least("The tokens to slide by", tokens, 0)
        self._end_reply()
        self._history.drop(tokens)
        return self._read()

    def replay(self, start: int, stop: int) -> np.ndarray:
        """Let the model see `tokens[start:stop]` again, before the latest ones, until they next slide out."""
        self._end_reply()
        self._history.recall(start, stop, self.capacity)
        return self._read()

    def _append(self, history: History, text: Text) -> np.ndarray:
        tokenizer, kept = self._model.tokenizer, history.kept
        new = tokenizer.encode_piece(text) if isinstance(text, str) else list(map(operator.index, text))
        self._model.checkpoint.require_known_tokens(new, "The text")
        if not history.tokens:
            opening = tokenizer.encode(history.system) if history.system else tokenizer.prefix
            has_opening = new[: len(opening)] == opening
            new = opening + new if history.system or (isinstance(text, str) and not has_opening) else new
            kept = len(opening) if new[: len(opening)] == opening else 0
        self._require_fit(kept + 1, "The system prompt")
        self._end_reply()
        slides, history.kept = len(history.window) + len(new) > self.capacity, kept
        whole = history is self._history and self._context.length == len(self._cached) == len(history.window)
        history.rewrite(len(history.tokens), new)
        history.fit(self.capacity, len(new))
        self._history = history
        return self._advance(new) if whole and not slides else self._read()

    def _require_fit(self, tokens: int, what: str) -> None:
        if tokens > self.capacity:
            raise TooLongError(f"{what} needs {tokens:,} tokens, and this session holds {self.capacity:,}. Shorten it.")

    def _rewind(self) -> list[int]:
        """Go back to where the cache and the window part, before its last token at the latest. Returns the window."""
        seen = self._history.seen
        if not seen:
            raise QuantkitError("The session is empty.")
        self._runner.rewind(self._context, common_length(self._cached[: self._context.length], seen[:-1]))
        self._cached = seen[: self._context.length]
        return seen

    def _read(self) -> np.ndarray:
        return self._advance(self._rewind()[self._context.length :])

    def _advance(self, tokens: list[int]) -> np.ndarray:
        self._cached += tokens
        with self._model.turn:
            return self._runner.extend(self._context, tokens).copy()

    def chat(self, message: str, **options: Unpack[Options]) -> Generation:
        return self.stream(message, **options).result

    def stream(self, message: str, *, progress: Progress = silent, **options: Unpack[Options]) -> Stream:
        """Add the user's message and answer it. A reply that is left unread ends where it stood."""
        self._end_reply()
        model, history = self._model, self._history
        if history.tokens and not history.messages:
            raise QuantkitError("This session holds plain text. Go on with extend, or clear it to chat.")
        if not isinstance(message, str) or not message or options.get("raw") or options.get("system") is not None:
            raise QuantkitError("A session's chat takes some text. Its system prompt is given to `model.session`.")
        settings = model.settings(options)
        tokens, other = (
            model.tokenizer.encode_chat(
                [*history.messages, {"role": "user", "content": own}],
                reply=True,
                system=history.system,
                tools=options.get("tools"),
            )
            for own in (message, "b" if message.lstrip().startswith("a") else "a")
        )
        start = common_length(tokens, other)
        kept, fresh = history.kept if history.messages else start, len(tokens) - start
        self._require_fit(kept + fresh + 1, "With the system prompt, the message")
        model.checkpoint.require_known_tokens(tokens, "The message")
        model.schema_constraint(options, tokens)  # a bad one must not leave half a turn
        same = common_length(history.tokens, tokens)
        history.rewrite(same, tokens[same:])
        history.messages.append({"role": "user", "content": message})
        history.kept, history.turns = kept, [*(own for own in history.turns if own < start), start]
        history.fit(self.capacity - min(settings.new_tokens, max(1, (self.capacity - kept - fresh) // 2)), fresh)
        job = model.job(self._rewind(), options, len(history.turns) - 1, self.capacity)
        job.context, job.keeps_context, self._cached = self._context, True, job.tokens
        history.messages.append({"role": "assistant", "content": ""})
        self._reply = Stream(job, _recorded(model.run([job], progress=progress), history), self._runner.backend)
        return self._reply

    def _end_reply(self) -> None:
        if self._reply:
            self._reply.cancel()
            list(self._reply)
            self._reply = None

    def save(self, path: Location, cache: bool = True) -> None:
        """Without its `cache` the file is small and quick to write, and `load` reads the text again."""
        self._end_reply()
        # A page that is not full may still hold part of some other text.
        length = common_length(self._cached[: self._context.length], self._history.seen)
        count = length // PAGE_TOKENS if cache and self._runner.backend.rewinds else 0
        with self._model.turn:
            pages = list(map(self._runner.backend.read_page, self._context.pages[:count]))
            kind = self._cache_kind() if pages else ""
            session_file.write(user_path(path), self._history, self._vocabulary, kind, pages)

    def load(self, path: Location) -> Self:
        """Take up a saved session. If other weights or another backend saved it, its text is read again."""
        self._end_reply()
        with self._model.turn:
            history, pages = session_file.read(
                user_path(path), self._vocabulary, self._cache_kind(), self._runner.backend.page_bytes
            )
            if history.tokens:
                self._model.checkpoint.require_known_tokens(history.tokens, str(path))
            self._require_fit(history.kept + 1, "The system prompt")
            self._runner.rewind(self._context)
            self._history, self._cached = history, history.seen[: self.capacity]
            for _, page in zip(range(len(self._cached) // PAGE_TOKENS), pages, strict=False):
                self._context.pages.append(self._runner.page_of(page))
                self._context.length += PAGE_TOKENS
        history.fit(self.capacity, 0)
        return self

    @cached_property
    def _vocabulary(self) -> str:
        return hashlib.sha256(repr(sorted(self._model.tokenizer.backend.get_vocab().items())).encode()).hexdigest()

    def _cache_kind(self) -> str:
        """Other weights or other arithmetic give other logits."""
        backend, (logits,) = self._runner.backend, self._runner.score(range(8))
        kind = repr([__version__, backend.kernel, backend.page_bytes, self._model.checkpoint.config])
        return hashlib.sha256(kind.encode() + logits.tobytes()).hexdigest()


def _recorded(steps: Iterator[Job], history: History) -> Iterator[Job]:
    recorded = 0
    for job in steps:
        history.rewrite(len(history.tokens), job.tokens[job.prompt_tokens + recorded :])
        recorded = len(job.tokens) - job.prompt_tokens
        history.messages[-1]["content"] = job.reply.text if job.reply else ""
        yield job
