"""Does the checkpoint still end its replies, and at about the original's length?"""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from quantkit import bundle
from quantkit.calibration.rows import RowReader
from quantkit.errors import TooLongError
from quantkit.inference.history import common_length
from quantkit.inference.model import Model
from quantkit.inference.options import Options
from quantkit.inference.stream import Generation
from quantkit.progress import Progress

log = logging.getLogger(__name__)

MOST_TOKENS, SHOWN = 256, 3
Conversation = dict[str, Any]


@dataclass(frozen=True)
class Pair:
    prompt: str
    original: str
    checkpoint: str


@dataclass(frozen=True)
class Replies:
    count: int
    stop_rate: float
    mean_tokens: float
    original_stop_rate: float | None  # None where the original does not fit in memory
    original_mean_tokens: float | None
    most_different: list[Pair]

    @classmethod
    def of(cls, asked: Sequence[Conversation], ours: list[Generation], theirs: list[Generation]) -> "Replies":
        def figures(replies: list[Generation]) -> tuple[float, float]:
            stops = [own.finish_reason == "stop" for own in replies]
            return statistics.fmean(stops), statistics.fmean(own.new_tokens for own in replies)

        triples = sorted(
            (own for own in zip(asked, theirs, ours, strict=False) if own[1].text != own[2].text),
            key=lambda own: (
                own[1].finish_reason == own[2].finish_reason,
                common_length(own[1].text, own[2].text),
            ),
        )
        pairs = [Pair(str(chat["messages"][-1]["content"]), a.text, b.text) for chat, a, b in triples[:SHOWN]]
        original_stops, original_tokens = figures(theirs) if theirs else (None, None)
        return cls(len(ours), *figures(ours), original_stops, original_tokens, pairs)


def questions(conversations: Sequence[Conversation], count: int, reader: RowReader) -> list[Conversation]:
    """The given ones up to their first reply, or else the bundled ones. Those that fill the context are left out."""
    opened = []
    for own in conversations:
        roles = [message["role"] for message in own["messages"]]
        if "user" in roles:
            opened.append(own | {"messages": own["messages"][: roles.index("user") + 1]})
    lines = bundle.QUESTIONS.read_text(encoding="utf-8").splitlines()
    bundled = [{"messages": [{"role": "user", "content": line}], "tools": None} for line in lines]

    def fits(chat: Conversation) -> bool:
        tokens = reader.tokenizer.encode_chat(chat["messages"], reply=True, tools=chat["tools"])
        return len(tokens) < reader.model.context

    return list(islice(filter(fits, opened), count)) or list(islice(filter(fits, bundled), count))


def answered(model: Model, asked: Sequence[Conversation], label: str, progress: Progress) -> list[Generation]:
    """Greedily. There are none if memory has no room for a question."""
    options: Options = {"temperature": 0, "max_new_tokens": MOST_TOKENS}
    try:
        jobs = [model.job(own["messages"], options | {"tools": own["tools"]}) for own in asked]
    except TooLongError as error:
        log.warning(f"{label} are left out. {error}")
        return []
    for done, _ in enumerate((job for job in model.run(jobs, len(jobs)) if job.finish_reason), 1):
        progress(label, done, len(jobs))
    return list(map(model.result, jobs))
