"""How far a checkpoint's predictions are from its original's."""

import logging
import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from quantkit import bundle
from quantkit.architectures.modules import torch_threads
from quantkit.backends import open_backend, require_available
from quantkit.backends.base import STEP_ROWS
from quantkit.calibration.rows import RowReader
from quantkit.errors import QuantkitError, require_at_least
from quantkit.formats.card import Provenance
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.files import Location, file_digest, local_paths
from quantkit.formats.source import open_source
from quantkit.inference.runner import Runner
from quantkit.pipeline.original import Original
from quantkit.progress import Progress, silent

log = logging.getLogger(__name__)

FIRST_SPAN = 32
ROWS_AT_ONCE = 64  # of logits: more would fall out of the cache


@dataclass(frozen=True)
class PositionSpan:
    start: int
    stop: int
    tokens: int
    kl: float


@dataclass(frozen=True)
class Evaluation:
    kl: float  # mean nats per token, original ‖ checkpoint
    kl_by_position: list[PositionSpan]
    top1_agreement: float
    perplexity: float
    original_perplexity: float
    tokens: int
    backend: str
    kernel: str


def compare(original: Tensor, quantized: Tensor, following: Tensor) -> Tensor:
    """Per row of logits: the KL, whether the likeliest tokens agree, and each model's loss on the following token."""
    results = []
    for a, b, target in zip(*(tensor.split(ROWS_AT_ONCE) for tensor in (original, quantized, following)), strict=True):
        p, q = a.log_softmax(-1), b.log_softmax(-1)
        losses = [-own.gather(1, target[:, None])[:, 0] for own in (p, q)]
        results.append(torch.stack([(p.exp() * (p - q)).sum(-1), a.argmax(-1) == b.argmax(-1), *losses], 1))
    return torch.cat(results).double()


def evaluate(
    checkpoint: Location,
    against: Location,
    *,
    text: Location | Sequence[Location] = (),
    adapter: Location | None = None,
    backend: str = "auto",
    seq_len: int = 512,
    samples: int = 32,
    kv_bits: int = 16,
    threads: int | None = None,
    revision: str | None = None,
    against_revision: str | None = None,
    progress: Progress = silent,
) -> Evaluation:
    """Score the files on disk, through `backend`, against the original in float32."""
    require_available(backend)
    require_at_least("--seq-len", seq_len, 2)
    require_at_least("--samples", samples, 1)
    subject, original = Checkpoint(checkpoint, revision), open_source(against, against_revision, adapter)
    if subject.vocabulary != original.vocabulary:
        raise QuantkitError(
            f"{subject} and {original} have different vocabularies. Pass its own original as --against."
        )
    paths = local_paths(text) or [bundle.HELD_OUT]
    rows = RowReader(min(original, subject, key=lambda own: own.context), seq_len).read(paths, samples * seq_len)
    if all(len(row) < 2 for row in rows):
        raise QuantkitError("The text is too short to score: it needs a sample of at least two tokens.")
    seen = Provenance.of(subject.files).calibration_digests
    for path in paths:
        if seen and file_digest(path) in seen:
            log.warning(f"{subject} was calibrated on {path}, so these figures flatter it. Score it on other text.")
    if backend == "auto" and any(scheme.activations == "dynamic" for scheme in subject.contents.schemes):
        log.info("Backend: reference, which rounds the activations as this checkpoint's engines do.")
        backend = "reference"
    ours = Runner(open_backend(subject, backend, threads, kv_bits))
    scores: list[Tensor] = []
    with tempfile.TemporaryDirectory(prefix="quantkit-") as scratch, torch_threads(threads):
        theirs = Original(original, rows, Path(scratch), progress)
        for row, hidden in zip(rows, theirs.hidden(), strict=True):
            progress("Scoring", len(scores), len(rows))
            steps = zip(
                hidden.split(STEP_ROWS), ours.score(row), torch.tensor([*row[1:], 0]).split(STEP_ROWS), strict=True
            )
            scores.append(torch.cat([compare(theirs.logits(a), torch.from_numpy(b), own) for a, b, own in steps]))
    progress("Scoring", len(rows), len(rows))
    kl, agreement = torch.cat(scores)[:, :2].mean(0).tolist()
    if not math.isfinite(kl):
        raise QuantkitError(f"The logits of {subject} or {original} are not finite. Run `quantkit check` on each.")
    original_perplexity, perplexity = torch.cat([own[:-1, 2:] for own in scores]).mean(0).exp().tolist()
    tokens, used = sum(map(len, rows)), ours.backend
    return Evaluation(
        kl, _by_position(scores), agreement, perplexity, original_perplexity, tokens, used.name, used.kernel
    )


def _by_position(scores: list[Tensor]) -> list[PositionSpan]:
    """Spans that double in length."""
    spans, start, longest = [], 0, max(map(len, scores))
    while start < longest:
        stop = min(max(2 * start, FIRST_SPAN), longest)
        values = torch.cat([own[start:stop, 0] for own in scores])
        spans.append(PositionSpan(start, stop, len(values), values.mean().item()))
        start = stop
    return spans
