"""Compare a checkpoint with its original: on text, in replies, and far into a document."""

import logging
import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from quantkit import bundle
from quantkit.backends import open_backend, require_available
from quantkit.calibration.rows import Drawn, RowReader
from quantkit.calibration.sources import Source, sources_of
from quantkit.errors import QuantkitError, require_at_least
from quantkit.evaluation import recall
from quantkit.evaluation.divergence import AGREES, KL, LOSSES, Scored, by_position, interval, mean, scored_rows
from quantkit.evaluation.haystack import Haystack
from quantkit.evaluation.replies import Conversation, Replies, answered, questions
from quantkit.evaluation.report import require_report_path, write_report
from quantkit.evaluation.results import Evaluation, Example, SourceKl
from quantkit.formats.card import Provenance
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.files import Location
from quantkit.formats.source import open_source
from quantkit.formats.tokenizer import Tokenizer, has_tokenizer
from quantkit.inference.batching import Batcher
from quantkit.inference.model import Model
from quantkit.inference.runner import Runner
from quantkit.inference.stream import Generation
from quantkit.machine import torch_threads
from quantkit.pipeline.original import Original
from quantkit.progress import Progress, silent

log = logging.getLogger(__name__)

ROW, LONG_ROW, TOKENS = 512, 8192, 16384
EXAMPLES, EXAMPLE_TOKENS = 5, 40


@dataclass(frozen=True)
class Tasks:
    """What each of the two models has to answer."""

    tokenizer: Tokenizer | None
    questions: list[Conversation]
    documents: list[tuple[int, Haystack]]
    progress: Progress

    def run(self, checkpoint: Checkpoint, runner: Runner, who: str) -> tuple[list[Generation], recall.Answers]:
        if self.tokenizer is None:
            return [], {}
        model = Model(checkpoint, self.tokenizer, runner, None)
        replies = answered(model, self.questions, f"Replies of the {who}", self.progress)
        return replies, recall.answers(runner, self.tokenizer, self.documents, f"Recall of the {who}", self.progress)


def evaluate(
    checkpoint: Location,
    against: Location,
    *,
    text: Location | Sequence[Location] = (),
    adapter: Location | None = None,
    backend: str = "auto",
    seq_len: int | None = None,
    samples: int | None = None,
    replies: int = 20,
    long_context: bool = False,
    documents: int = 2,
    report: Location | None = None,
    kv_bits: int = 16,
    threads: int | None = None,
    revision: str | None = None,
    against_revision: str | None = None,
    progress: Progress = silent,
) -> Evaluation:
    """Score the files on disk, through `backend`, against the original in float32."""
    require_available(backend)
    limits = (
        ("--seq-len", seq_len, 2),
        ("--samples", samples, 1),
        ("--replies", replies, 0),
        ("--documents", documents, 1),
    )
    for limit in limits:
        require_at_least(*limit)
    report = report and require_report_path(report)
    subject, original = Checkpoint(checkpoint, revision), open_source(against, against_revision, adapter)
    if subject.vocabulary != original.vocabulary:
        raise QuantkitError(
            f"{subject} and {original} have different vocabularies. Pass its own original as --against."
        )
    seq_len, sources = seq_len or (LONG_ROW if long_context else ROW), sources_of(text)
    reader = RowReader(min(original, subject, key=lambda own: own.context), seq_len, pack=long_context)
    budget = (samples or (-(-TOKENS // seq_len) if long_context else TOKENS // ROW)) * seq_len
    drawn = _drawn(subject, reader, sources or [Source(bundle.HELD_OUT)], budget)
    tokenizer = reader.tokenizer if long_context or has_tokenizer(reader.model.files) else None
    chats = reader.reads_text and reader.tokenizer.chat_template
    tasks = Tasks(
        tokenizer,
        questions(drawn.conversations if sources else [], replies, reader) if chats else [],
        recall.documents(reader.tokenizer, reader.seq_len, documents) if long_context else [],
        progress,
    )
    # A fast backend's own rounding adds a few percent, which is no property of the checkpoint.
    runner = Runner(open_backend(subject, "reference" if backend == "auto" else backend, threads, kv_bits))
    Batcher(runner).require_room(reader.seq_len if long_context else max(map(len, drawn.rows)))
    with torch_threads(threads):
        rows = _scored(original, runner, drawn.rows, progress)
    if not math.isfinite(kl := mean(rows, KL)):
        raise QuantkitError(f"The logits of {subject} or {original} are not finite. Run `quantkit check` on each.")
    used = runner.backend.name, runner.backend.kernel
    rounds_activations = any(scheme.activations == "dynamic" for scheme in subject.contents.schemes)
    if backend == "auto" and (tasks.questions or tasks.documents) and not rounds_activations:
        del runner
        runner = Runner(open_backend(subject, backend, threads, kv_bits))
    (our_replies, our_recall), writer = tasks.run(subject, runner, "checkpoint"), runner.backend.name
    del runner
    their_replies, their_recall = _original_tasks(original, tasks, writer, threads)
    original_perplexity, perplexity = torch.cat([own.values[:-1, LOSSES] for own in rows]).mean(0).exp().tolist()
    names = [own.name for own in sources] or ["bundled"]
    parts = [[row for row, origin in zip(rows, drawn.origins, strict=True) if origin == at] for at in range(len(names))]
    result = Evaluation(
        kl=kl,
        kl_interval=interval(rows, KL),
        kl_by_position=by_position(rows),
        kl_by_source=[
            SourceKl(name, sum(len(row.values) for row in own), mean(own, KL), interval(own, KL))
            for name, own in zip(names, parts, strict=True)
            if own
        ],
        top1_agreement=mean(rows, AGREES),
        top1_interval=interval(rows, AGREES),
        perplexity=perplexity,
        original_perplexity=original_perplexity,
        tokens=sum(map(len, drawn.rows)),
        worst=_worst(tokenizer, drawn.rows, rows) if tokenizer else [],
        replies=Replies.of(tasks.questions, our_replies, their_replies) if our_replies else None,
        long_context=recall.recalls(our_recall, their_recall),
        backend=used[0],
        kernel=used[1],
    )
    if report:
        write_report(Path(report), result, subject.files.name, original.files.name, kv_bits)
    return result


def _drawn(subject: Checkpoint, reader: RowReader, sources: list[Source], budget: int) -> Drawn:
    drawn, seen = reader.draw(sources, budget), Provenance.of(subject.files).calibration_digests
    if all(len(row) < 2 for row in drawn.rows):
        raise QuantkitError("The text is too short to score: it needs a sample of at least two tokens.")
    for own in sources:
        if seen and own.digest in seen:
            log.warning(
                f"{subject} was calibrated on {own.place}, so these figures flatter it. Score it on other text."
            )
    return drawn


def _scored(original: Checkpoint, runner: Runner, rows: list[list[int]], progress: Progress) -> list[Scored]:
    scored: list[Scored] = []
    with tempfile.TemporaryDirectory(prefix="quantkit-") as scratch:
        for own in scored_rows(Original(original, rows, Path(scratch), progress), runner, rows):
            scored.append(own)
            progress("Scoring", len(scored), len(rows))
    return scored


def _original_tasks(
    original: Checkpoint, tasks: Tasks, backend: str, threads: int | None
) -> tuple[list[Generation], recall.Answers]:
    """To generate it has to be whole in memory."""
    if not (tasks.questions or tasks.documents):
        return [], {}
    try:
        runner = Runner(open_backend(original, "cuda" if backend == "cuda" else "cpu", threads))
        Batcher(runner).require_room(max((length for length, _ in tasks.documents), default=1))
    except QuantkitError as error:
        log.warning(f"The original's replies and recall are left out. {error}")
        return [], {}
    return tasks.run(original, runner, "original")


def _worst(tokenizer: Tokenizer, texts: list[list[int]], rows: list[Scored]) -> list[Example]:
    examples = [
        Example(
            float(row.values[row.worst, KL]),
            tokenizer.decode(text[max(0, row.worst + 1 - EXAMPLE_TOKENS) : row.worst + 1]),
            *(
                [(tokenizer.decode([token]), math.exp(value)) for token, value in own.likeliest.items()]
                for own in row.likeliest
            ),
        )
        for text, row in zip(texts, rows, strict=True)
    ]
    return sorted(examples, key=lambda own: -own.kl)[:EXAMPLES]
