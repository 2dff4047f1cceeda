"""`--target-bits`: give smaller groups or 8 bits to the linears that gain most KL for each byte."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path

from quantkit.backends.network import Network
from quantkit.errors import QuantkitError
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.files import Files
from quantkit.formats.layout import Contents
from quantkit.formats.output import SCRATCH, write_json
from quantkit.formats.writer import require_fit, stored_bytes
from quantkit.pipeline.budgets import WEIGHING_TOKENS
from quantkit.pipeline.run import Plan, Run
from quantkit.pipeline.sensitivity import expected_costs
from quantkit.progress import Progress
from quantkit.weights import Scheme
from quantkit.workflows.dataset import spread
from quantkit.workflows.selection import GROUP_SIZES


def spend_bits(
    source: Checkpoint,
    contents: Contents,
    kind: str,
    target: float,
    rows: list[list[int]],
    folder: Path,
    progress: Progress,
) -> Contents:
    """Start from the contents' one scheme, and return the best mix that takes at most `target` bits a weight."""
    (base,) = contents.schemes
    finer = [
        replace(base, group_size=size) for size in GROUP_SIZES if size < base.group_size and not base.group_size % size
    ]
    schemes = [base, *finer, replace(base, bits=8)]

    def size(names: Sequence[str], scheme: Scheme) -> int:
        return sum(stored_bytes(kind, replace(contents.packed[name], scheme=scheme)) for name in names)

    def mixed(chosen: dict[str, Scheme]) -> Contents:
        return replace(
            contents, packed={name: replace(own, scheme=chosen[name]) for name, own in contents.packed.items()}
        )

    require_fit(kind, mixed(dict(zip(contents.packed, cycle(schemes)))), source)
    weights = sum(linear.rows * linear.columns for linear in contents.packed.values())
    least, most = (8 * size(list(contents.packed), scheme) / weights for scheme in (base, schemes[-1]))
    if not least <= target <= most:
        raise QuantkitError(f"--target-bits must be from {least + 0.005:.2f} to {most - 0.005:.2f} for this model.")
    # Kept beside the shards: on another CPU a near tie may fall the other way, and finished shards would not fit.
    if not (path := folder / "widths.json").exists():
        run = Run(Network(source), Plan(), spread(rows, WEIGHING_TOKENS), [], folder / SCRATCH)
        found = expected_costs(run, schemes, progress)
        costs = {names: own for names, own in found.items() if names[0] in contents.packed}
        sizes = [[size(names, scheme) for scheme in schemes] for names in costs]
        choices = allocate(list(costs.values()), sizes, target * weights / 8)
        write_json(path, {name: choice for names, choice in zip(costs, choices, strict=True) for name in names})
    return mixed({name: schemes[choice] for name, choice in Files(folder).json(path.name).items()})


def allocate(costs: list[list[float]], sizes: list[list[int]], budget: float) -> list[int]:
    """Choose one option of each item. Starting from the first, take the step that saves most per byte and fits."""
    choices = [0] * len(costs)
    left = budget - sum(own[0] for own in sizes)
    while steps := [
        ((cost[now] - cost[option]) / extra, extra, item, option)
        for item, (now, cost, size) in enumerate(zip(choices, costs, sizes, strict=True))
        for option in range(len(size))
        if 0 < (extra := size[option] - size[now]) <= left
    ]:
        _, extra, item, option = max(steps)
        choices[item], left = option, left - extra
    return choices
