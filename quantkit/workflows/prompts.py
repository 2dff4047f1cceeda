"""Answer a JSON Lines file of prompts: in order, past bad lines, and from where an earlier run stopped."""

import hashlib
import json
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from quantkit.calibration.records import numbered_lines, parse_json
from quantkit.errors import QuantkitError
from quantkit.formats.files import user_path
from quantkit.formats.lines import appending, earlier_lines
from quantkit.inference.job import Job
from quantkit.inference.model import Model
from quantkit.inference.options import Options
from quantkit.progress import Progress, silent

MARK = "quantkit_request"


@dataclass(frozen=True)
class Answered:
    output: str
    prompts: int
    failed: int
    resumed: int
    seconds: float


def answer_file(model: Model, source: Path, output: Path, options: Options, progress: Progress = silent) -> Answered:
    start, source, output = time.perf_counter(), user_path(source), user_path(output)
    model.settings(options)  # a bad option is no fault of any line
    lines = numbered_lines(source)
    if not lines:
        raise QuantkitError(f"{source} holds no prompts.")
    # Each answer begins by naming its request, so a rerun keeps only answers to the same line, options and weights.
    run = repr([model.checkpoint.stamp, sorted({**options, "speculation": 0}.items())])
    marks = [hashlib.sha256(f"{run}{line.strip()}".encode()).hexdigest()[:16] for _, line in lines]
    with appending(output) as file:
        openings = (json.dumps({MARK: mark}).encode()[:-1] for mark in [*marks, None])
        earlier = earlier_lines(file, openings, "is not an answer to these prompts with this model and these options")
        failures = [own["finish_reason"] == "error" for own in earlier]
        resumed, failed = len(failures), sum(failures)
        for index, record in enumerate(_answers(model, lines, resumed, options), resumed):
            record.pop(MARK, None)
            file.write(json.dumps({MARK: marks[index]} | record).encode() + b"\n")
            file.flush()
            failed += record["finish_reason"] == "error"
            progress("Answering", index + 1, len(lines))
    return Answered(str(output), len(lines), failed, resumed, time.perf_counter() - start)


def _answers(model: Model, lines: list[tuple[int, str]], first: int, options: Options) -> Iterator[dict[str, Any]]:
    ready: dict[int, dict[str, Any]] = {}
    asked: dict[Job, tuple[int, dict[str, Any]]] = {}

    def jobs() -> Iterator[Job]:
        for index, (number, line) in enumerate(lines[first:], first):
            record: dict[str, Any] = {}
            try:
                parsed = parse_json(line)
                record = parsed if isinstance(parsed, dict) else {}
                prompt = record.get("messages") or record.get("prompt")
                if not isinstance(prompt, list if record.get("messages") else str):
                    raise QuantkitError('It needs to be an object with a "prompt" string or a "messages" list.')
                own: Any = {key: record[key] for key in ("system", "tools") if record.get(key)}
                job = model.job(prompt, options | own, index)
            except QuantkitError as error:
                ready[index] = record | {"finish_reason": "error", "error": f"Line {number}: {error}"}
            else:
                asked[job] = index, record
                yield job

    following = first
    for job in model.run(jobs()):
        if job.finish_reason:
            index, record = asked.pop(job)
            ready[index] = record | asdict(model.result(job))
        while following in ready:
            yield ready.pop(following)
            following += 1
    yield from (ready[index] for index in sorted(ready))
