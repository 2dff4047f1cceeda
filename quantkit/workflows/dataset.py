"""The rows that a recipe calibrates on and is checked on."""

import logging
from dataclasses import dataclass

from quantkit import bundle
from quantkit.calibration.rows import SPARE_ROW, Drawn, Row, RowReader
from quantkit.calibration.sources import Source, sources_of
from quantkit.errors import QuantkitError
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.tokenizer import Tokenizer
from quantkit.workflows.recipe import Recipe

log = logging.getLogger(__name__)

SHOWN = 400  # characters
SPREAD_ROW = 512


@dataclass(frozen=True)
class Calibration:
    sources: list[Source]
    rows: list[Row]
    spare: list[Row]  # the bundled corpus, where a second pass can add it to the user's rows
    held_out: list[Row]
    own_held_out: bool  # they are from the user's sources
    description: str


def gather(source: Checkpoint, recipe: Recipe) -> Calibration:
    """Rows are held out of the user's sources only if those have more than calibration takes."""
    sources, wanted = sources_of(recipe.calibration) or [Source(bundle.CORPUS)], recipe.held_out_tokens
    if recipe.method == "rtn":
        if recipe.calibration:
            log.warning("The rtn method uses no calibration, so those files are not read.")
        sources = []
    reader = RowReader(source, recipe.seq_len, recipe.pack)
    drawn = reader.draw(sources, recipe.samples * recipe.seq_len, wanted * bool(recipe.calibration))
    if recipe.extra_samples and not (wanted and reader.reads_text):
        raise QuantkitError("extra_samples needs held_out_tokens and the model's tokenizer, to compare its passes.")
    extra = recipe.extra_samples * recipe.seq_len if recipe.calibration else 0
    spare = reader.read([bundle.CORPUS], extra) if extra else []
    held_out, own = drawn.spare, sum(map(len, drawn.spare)) == wanted > 0
    if not own:
        held_out = RowReader(source, SPARE_ROW).read([bundle.HELD_OUT], wanted) if wanted and reader.reads_text else []
    description = _described(sources, drawn, reader.tokenizer if reader.reads_text else None) if sources else ""
    return Calibration(sources, drawn.rows, spare, held_out, own, description)


def _described(sources: list[Source], drawn: Drawn, tokenizer: Tokenizer | None) -> str:
    counts = [0] * len(sources)
    for origin, row in zip(drawn.origins, drawn.rows, strict=True):
        counts[origin] += len(row)
    shares = ", ".join(f"{count:,} from {own.name}" for own, count in zip(sources, counts, strict=True))
    lines = [f"Calibrating on {sum(counts):,} tokens in {len(drawn.rows):,} rows{f': {shares}' * (len(sources) > 1)}."]
    if tokenizer and sources[0].place != bundle.CORPUS:
        text = tokenizer.decode(drawn.rows[0])
        shown = text if len(text) <= SHOWN else f"{text[: SHOWN - 100]} [...] {text[-100:]}"
        lines.append(f"The first, as the model reads it: {shown!r}")
    return "\n".join(lines)


def spread(rows: list[Row], tokens: int) -> list[Row]:
    """About this many tokens, from all over the rows."""
    rows = [row[:SPREAD_ROW] for row in rows]
    return rows[:: max(1, sum(map(len, rows)) // tokens)]
