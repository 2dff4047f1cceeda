"""A job as one of a response's `choices`: in pieces while it runs, or whole."""

import secrets
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from quantkit.formats.tool_calls import BARE, OPEN, Schemas, calls_in
from quantkit.inference.job import Job, Score
from quantkit.inference.reply import THINK, THOUGHT, undecided
from quantkit.server.errors import ApiError

Spelling = Callable[[int], bytes]
Json = dict[str, Any]


def _text(spelt: bytes) -> str:
    """Part of a character is written as OpenAI does, so that two such tokens differ."""
    try:
        return spelt.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)


def divided(text: str, thinking: bool, has_tools: bool, ended: bool) -> tuple[str, str, str]:
    """A reply's reasoning, its content, and the rest that may be calls. As the text grows, so do the first two."""
    reasoning, start = "", text.lstrip()
    if thinking or start.startswith(THINK):
        reasoning, closed, text = start.removeprefix(THINK).lstrip().partition(THOUGHT)
        held = 0 if closed or ended else undecided(reasoning, [THOUGHT, THINK])
        reasoning, text = reasoning[: len(reasoning) - held].rstrip(), text.lstrip()
    elif not ended and THINK.startswith(start):
        return "", "", ""
    if not has_tools:
        return reasoning, text, ""
    before = text[: len(text) - undecided(text, [OPEN])].partition(OPEN)[0].rstrip()
    before = "" if text.lstrip().startswith(BARE) or text.strip() in "``" else before
    return reasoning, before, text[len(before) :]


class Choice:
    def __init__(self, index: int, job: Job, spelling: Spelling) -> None:
        self.index, self.job, self.spelling, self.ended, self._scored = index, job, spelling, False, 0

    def news(self, whole: bool) -> Json | None:
        """What has happened since the last call."""
        job, reason = self.job, self.job.finish_reason  # first, since the engine's thread goes on
        if self.ended or (whole and not reason):
            return None
        if failure := reason and job.sampler.constraint and job.sampler.constraint.failure:
            raise ApiError(400, f"The schema could not be enforced: {failure}")
        scores = job.scores[self._scored :] if job.first_token_at else []
        self.ended, self._scored = bool(reason), self._scored + len(scores)
        shown = self._shown(job.reply.take() if job.reply else "", scores, whole)
        return shown and {"index": self.index, "logprobs": None, "finish_reason": reason} | shown

    def _shown(self, text: str, scores: list[Score], whole: bool) -> Json | None:
        raise NotImplementedError

    @property
    def new_tokens(self) -> int:
        return len(self.job.tokens) - self.job.prompt_tokens


class TextChoice(Choice):
    def __init__(self, index: int, job: Job, spelling: Spelling, echo: str, only_prompt: bool) -> None:
        """With `only_prompt`, the one token that the job draws is left out."""
        super().__init__(index, job, spelling)
        self.echo, self.only_prompt, self._offset, self._opened = echo, only_prompt, 0, False

    @property
    def new_tokens(self) -> int:
        return 0 if self.only_prompt else super().new_tokens

    def _shown(self, text: str, scores: list[Score], whole: bool) -> Json | None:
        if not (self.ended or (not self.only_prompt and (text or scores))):
            return None
        opens, self._opened = not self._opened, True
        shown: Json = {"text": self.echo * opens + text * (not self.only_prompt)}
        if self.only_prompt:
            shown["finish_reason"], scores = "length", scores[:-1]
        if self.job.alternatives is not None:
            first = self.job.tokens[:1] * (opens and self.job.scores_prompt)
            tokens = [_text(self.spelling(token)) for token in [*first, *(own.token for own in scores)]]
            *offsets, self._offset = accumulate(map(len, tokens), initial=self._offset)
            shown["logprobs"] = {
                "tokens": tokens,
                "text_offset": offsets,
                "token_logprobs": [None] * len(first) + [own.value for own in scores],
                "top_logprobs": [None] * len(first) + list(map(self._likeliest, scores)),
            }
        return shown

    def _likeliest(self, score: Score) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, value in (score.likeliest | {score.token: score.value}).items():
            text = _text(self.spelling(token))
            named[f"token_id:{token}" if text in named else text] = value
        return named


class ChatChoice(Choice):
    def __init__(self, index: int, job: Job, spelling: Spelling, thinking: bool, functions: Schemas, most: int) -> None:
        """`most` calls are kept."""
        super().__init__(index, job, spelling)
        self.thinking, self.functions, self.most = thinking, functions, most
        self._text, self._sent = "", (0, 0)

    def _shown(self, text: str, scores: list[Score], whole: bool) -> Json | None:
        self._text += text
        reasoning, content, rest = divided(self._text, self.thinking, bool(self.functions), self.ended)
        calls = calls_in(rest, self.functions)[: self.most] if self.ended and rest else []
        content += rest * (self.ended and not calls)
        delta: Json = {"role": "assistant", "content": content or (None if calls else "")} if whole else {}
        if reasoning[self._sent[0] :]:
            delta["reasoning"] = delta["reasoning_content"] = reasoning[self._sent[0] :]
        if content[self._sent[1] :]:
            delta["content"] = content[self._sent[1] :]
        self._sent, shown = (len(reasoning), len(content)), dict[str, Any]({"message" if whole else "delta": delta})
        for index, (name, arguments) in enumerate(calls):
            # Mistral's template takes back only ids of nine letters and digits.
            call = {
                "id": secrets.token_hex(5)[:9],
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
            delta.setdefault("tool_calls", []).append(call if whole else {"index": index} | call)
            shown |= {"finish_reason": "tool_calls"} if self.job.finish_reason == "stop" else {}
        if self.job.alternatives is not None:
            spoken = [own for own in scores if own.token not in self.job.end_tokens]
            shown["logprobs"] = {"content": list(map(self._scored_token, spoken))}
        return shown if delta or scores or self.ended else None

    def _scored_token(self, score: Score) -> Json:
        own, *others = (
            {"token": _text(spelt := self.spelling(token)), "logprob": value, "bytes": list(spelt)}
            for token, value in [(score.token, score.value), *score.likeliest.items()]
        )
        return own | {"top_logprobs": others}
