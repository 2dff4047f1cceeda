"""Have a model write more calibration rows like some that are given."""

import random
from collections.abc import Iterator, Sequence

from quantkit.calibration.rows import Row
from quantkit.inference.batching import Batcher
from quantkit.inference.job import Job
from quantkit.inference.runner import Runner
from quantkit.inference.sampling import Sampler, Sampling
from quantkit.progress import Progress

BATCH_SIZE = 32
OPENING_TOKENS = 64  # enough for a chat template's system turn and a question
SAMPLING = Sampling(temperature=1.0, top_k=100)


def continue_rows(runner: Runner, rows: Sequence[Row], tokens: int, length: int, progress: Progress) -> list[Row]:
    """About `tokens` tokens in rows of `length`, each going on from the opening of one of `rows`."""
    rows, count = random.Random(0).sample(rows, len(rows)), -(-tokens // length)
    openings = (rows[number % len(rows)][: min(OPENING_TOKENS, length // 2)] for number in range(count))
    jobs = [Job(opening, length, Sampler(SAMPLING, seed)) for seed, opening in enumerate(openings)]
    finished: Iterator[Job] = (job for job in Batcher(runner).run(jobs, BATCH_SIZE) if job.finish_reason)
    progress("Writing calibration rows", 0, count)
    for done, _ in enumerate(finished, 1):
        progress("Writing calibration rows", done, count)
    return [job.tokens for job in jobs]
