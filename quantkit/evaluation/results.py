"""What `evaluate` returns."""

from dataclasses import dataclass

from quantkit.evaluation.divergence import Interval, PositionSpan
from quantkit.evaluation.recall import Recall
from quantkit.evaluation.replies import Replies


@dataclass(frozen=True)
class SourceKl:
    source: str
    tokens: int
    kl: float
    interval: Interval


@dataclass(frozen=True)
class Example:
    kl: float
    context: str
    original: list[tuple[str, float]]  # the likeliest next tokens, with their chances
    checkpoint: list[tuple[str, float]]


@dataclass(frozen=True)
class Evaluation:
    kl: float  # mean nats per token, original ‖ checkpoint
    kl_interval: Interval
    kl_by_position: list[PositionSpan]
    kl_by_source: list[SourceKl]
    top1_agreement: float
    top1_interval: Interval
    perplexity: float
    original_perplexity: float
    tokens: int
    worst: list[Example]
    replies: Replies | None
    long_context: list[Recall]
    backend: str
    kernel: str
