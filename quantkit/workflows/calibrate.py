"""Have a model write a calibration file, from the bundled prompts."""

import hashlib
import json
import random
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, repeat
from typing import Any

import yaml

from quantkit import bundle
from quantkit.errors import QuantkitError, require_at_least
from quantkit.formats.files import Location, user_path
from quantkit.formats.lines import appending, earlier_lines
from quantkit.formats.tool_calls import calls_in
from quantkit.inference.job import Job
from quantkit.inference.loading import load
from quantkit.inference.model import Model
from quantkit.inference.options import Options
from quantkit.progress import Progress, silent

BATCH_SIZE, LONG_ROWS = 32, 6
FEWEST_SAMPLES_FOR_LONG = 100  # with fewer, the long documents would be most of the text and of the time
SAMPLING: Options = {"temperature": 0.85, "top_p": 0.97, "top_k": 0, "repetition_penalty": 1.03}
LEAST_ENTROPY = 0.2  # a reply that compresses below this share of its size is stuck in a loop
MARK = "quantkit_row"


@dataclass(frozen=True)
class Calibrated:
    output: str
    rows: int
    tokens: int
    resumed: int
    seconds: float


@dataclass(frozen=True)
class Request:
    section: dict[str, Any]
    prompt: str

    @property
    def tools(self) -> list[dict[str, Any]]:
        return [{"type": "function", "function": own} for own in self.section.get("functions", ())]

    def job(self, model: Model, length: int, seed: int) -> Job:
        raw, long = (self.section.get(key, False) for key in ("raw", "long"))
        options: Options = {"raw": raw, "tools": self.tools or None, "max_new_tokens": length, "seed": seed}
        if long:
            options |= {"max_new_tokens": LONG_ROWS * length, "logit_bias": dict.fromkeys(model.end_tokens, -100)}
        return model.job(self.prompt, SAMPLING | options, most=model.batcher.most_tokens)

    def record(self, model: Model, reply: str) -> dict[str, Any] | None:
        if not reply.strip() or len(zlib.compress(reply.encode())) < LEAST_ENTROPY * len(reply):
            return None
        if self.section.get("raw") or model.tokenizer.chat_template is None:
            return {"text": self.prompt + reply}
        answer: dict[str, Any] = {"role": "assistant", "content": reply}
        if calls := calls_in(reply, {own["name"]: own["parameters"] for own in self.section.get("functions", ())}):
            made = [{"type": "function", "function": {"name": name, "arguments": given}} for name, given in calls]
            answer |= {"content": "", "tool_calls": made}
        return {"messages": [{"role": "user", "content": self.prompt}, answer]} | (
            {"tools": self.tools} if self.tools else {}
        )


def _requests(seed: int, held_out: bool) -> Iterator[Request]:
    """Every topic once, in a random order, and then again in its next form."""
    sections = yaml.safe_load(bundle.PROMPTS.read_text(encoding="utf-8")).values()
    for turn in count(seed):
        requests = [
            Request(own, own["forms"][(index + turn) % len(own["forms"])].replace("{}", topic))
            for own in sections
            for index, topic in enumerate(own["held_out" if held_out else "topics"])
        ]
        random.Random(turn).shuffle(requests)
        yield from sorted(requests, key=lambda own: not own.section.get("long"))  # or they would end the run alone


def calibrate(
    model: Location,
    output: Location,
    backend: str = "auto",
    *,
    samples: int = 128,
    seq_len: int = 512,
    seed: int = 0,
    held_out: bool = False,
    progress: Progress = silent,
    **loading: Any,
) -> Calibrated:
    """Write a little over `samples` x `seq_len` tokens, or add to a file that the same model and seed began."""
    for flag, value, least in (("--samples", samples, 1), ("--seq-len", seq_len, 16), ("--seed", seed, 0)):
        require_at_least(flag, value, least)
    start, path, wanted = time.perf_counter(), user_path(output), samples * seq_len
    writer = load(model, backend, **loading)
    run = hashlib.sha256(repr([writer.checkpoint.stamp, seq_len, seed, held_out]).encode()).hexdigest()[:8]
    with appending(path) as file:
        earlier = earlier_lines(
            file,
            repeat(json.dumps({MARK: [run]}).encode()[:-2]),
            "is not a row that this model wrote with these options",
        )
        sizes = {number: tokens for _, number, tokens in (own[MARK] for own in earlier)}
        resumed, asked, wasted = len(sizes), dict[Job, tuple[int, Request]](), set[int]()

        def jobs() -> Iterator[Job]:
            for number, request in enumerate(_requests(seed, held_out)):
                if sum(sizes.values()) + sum(job.most_tokens for job in asked) / 2 >= wanted:
                    return
                is_outsize = request.section.get("long") and samples < FEWEST_SAMPLES_FOR_LONG
                if not (is_outsize or number in sizes or number in wasted):
                    asked[job := request.job(writer, seq_len, seed * 2**32 + number)] = number, request
                    yield job

        while sum(sizes.values()) < wanted:
            for job in (own for own in writer.run(jobs(), BATCH_SIZE) if own.finish_reason):
                number, request = asked.pop(job)
                if record := request.record(writer, writer.result(job).text):
                    sizes[number] = len(job.tokens)
                    line = json.dumps({MARK: [run, number, sizes[number]]} | record, ensure_ascii=False)
                    file.write(line.encode() + b"\n")
                    file.flush()
                    progress("Writing", min(sum(sizes.values()), wanted), wanted)
                else:
                    wasted.add(number)
                if len(wasted) > BATCH_SIZE + 4 * len(sizes):
                    raise QuantkitError(f"Most replies of {model} are empty or loop. Calibrate on other text.")
    return Calibrated(str(output), len(sizes), sum(sizes.values()), resumed, time.perf_counter() - start)
