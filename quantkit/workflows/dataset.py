"""The rows that a recipe calibrates on and is checked on."""

import logging
from dataclasses import dataclass

from quantkit import bundle
from quantkit.calibration.rows import Row, RowReader
from quantkit.errors import QuantkitError
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.files import file_digest, local_paths
from quantkit.formats.tokenizer import has_tokenizer
from quantkit.workflows.recipe import Recipe

log = logging.getLogger(__name__)

HELD_OUT_ROW = 256
SPREAD_ROW = 512


@dataclass(frozen=True)
class Calibration:
    digests: list[str]  # of the files
    rows: list[Row]
    spare: list[Row]  # the bundled corpus, where a second pass can add it to the user's rows
    held_out: list[Row]


def gather(source: Checkpoint, recipe: Recipe) -> Calibration:
    paths = local_paths(recipe.calibration) or [bundle.CORPUS]
    if recipe.method == "rtn":
        if recipe.calibration:
            log.warning("The rtn method uses no calibration, so those files are not read.")
        paths = []
    reader = RowReader(source, recipe.seq_len)
    rows = reader.read(paths, recipe.samples * recipe.seq_len)
    if paths:
        if not rows:
            raise QuantkitError(f"{paths[0]} holds no text. Give a file with some.")
        log.info(f"Calibrating on {sum(map(len, rows)):,} tokens in {len(rows):,} rows.")
    digests = [file_digest(path) for path in paths]
    reads_text = recipe.held_out_tokens and has_tokenizer(source.files)
    if not (reads_text and reader.tokenizer.backend.get_vocab_size() <= source.vocabulary):
        if recipe.extra_samples:
            raise QuantkitError("extra_samples needs held_out_tokens and the model's tokenizer, to compare its passes.")
        return Calibration(digests, rows, [], [])
    extra = recipe.extra_samples * recipe.seq_len if recipe.calibration else 0
    spare = reader.read([bundle.CORPUS], extra) if extra else []
    held_out = RowReader(source, HELD_OUT_ROW).read([bundle.HELD_OUT], recipe.held_out_tokens)
    return Calibration(digests, rows, spare, held_out)


def spread(rows: list[Row], tokens: int) -> list[Row]:
    """About this many tokens, from all over the rows."""
    rows = [row[:SPREAD_ROW] for row in rows]
    return rows[:: max(1, sum(map(len, rows)) // tokens)]
