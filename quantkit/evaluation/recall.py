"""Ask about what lies in long documents. Each is read once, and every question goes on from its cache."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from quantkit.errors import QuantkitError
from quantkit.evaluation.haystack import SHORTEST, Haystack, haystack
from quantkit.formats.tokenizer import Tokenizer
from quantkit.inference.history import common_length
from quantkit.inference.job import Score
from quantkit.inference.runner import Context, Runner, Work
from quantkit.progress import Progress

Key = tuple[str, int, float]
Answers = dict[Key, list[tuple[bool, float]]]
"""By task, length and depth: whether greedy decoding gives each answer, and its log-probability."""


@dataclass(frozen=True)
class Recall:
    task: str
    length: int
    depth: float
    questions: int
    accuracy: float
    log_probability: float  # of a right answer: it moves before the accuracy does
    original_accuracy: float | None = None
    original_log_probability: float | None = None


def documents(tokenizer: Tokenizer, longest: int, count: int) -> list[tuple[int, Haystack]]:
    """`count` of each length. Lengths double, up to `longest`."""
    lengths = [*(SHORTEST << power for power in range(32) if SHORTEST << power < longest), longest]
    made = [(length, haystack(tokenizer, length, seed)) for length in lengths for seed in range(count)]
    if not (fitting := [(length, own) for length, own in made if own.least_length <= length]):
        raise QuantkitError(f"--long-context needs {made[-1][1].least_length:,} tokens, and has {longest:,}.")
    return fitting


def answers(
    runner: Runner, tokenizer: Tokenizer, given: Sequence[tuple[int, Haystack]], label: str, progress: Progress
) -> Answers:
    found, context, done = defaultdict(list), Context(), 0
    for length, document in given:
        progress(label, done, total := sum(own[0] for own in given))
        for task, depth, opening, answer in document.questions:
            runner.rewind(context, min(context.length, len(document.tokens)))
            if not context.length:
                runner.extend(context, document.tokens)
            whole = tokenizer.encode_piece(opening + answer)
            wanted = whole[common_length(tokenizer.encode_piece(opening), whole) :]
            (logits,) = runner.advance([Work(context, whole[:-1], len(wanted))])
            chance = sum(Score.of(row, token, 0).value for row, token in zip(logits, wanted, strict=True))
            found[task, length, depth].append((logits.argmax(1).tolist() == wanted, chance))
        runner.rewind(context)
        progress(label, done := done + length, total)
    return found


def recalls(ours: Answers, theirs: Answers) -> list[Recall]:
    return [
        Recall(
            *key,
            len(own),
            *(statistics.fmean(column) for found in (own, theirs.get(key, [])) for column in zip(*found, strict=True)),
        )
        for key, own in ours.items()
    ]


def accuracies(cells: Sequence[Recall], task: str, length: int) -> tuple[float, float | None]:
    """The checkpoint's and the original's, over all depths."""
    own = [cell for cell in cells if (cell.task, cell.length) == (task, length)]
    originals = [cell.original_accuracy for cell in own if cell.original_accuracy is not None]
    return statistics.fmean(cell.accuracy for cell in own), statistics.fmean(originals) if originals else None
