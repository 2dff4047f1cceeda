"""What quantizing will take in memory, disk and time, from a model's shapes. The terms follow pipeline/rounding.py."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from quantkit.backends.footprint import Footprint
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.writer import OUTSIDE, Writer, stored_bytes
from quantkit.pipeline import budgets
from quantkit.workflows.recipe import Recipe

if TYPE_CHECKING:
    from quantkit.pipeline.rates import Rates

PROGRAM_BYTES = 600e6  # Python with torch, transformers and Numba
START_SECONDS = 6.0
READ_BYTES_PER_S = 500e6  # reading the source to check it, and again to round it

Shape = tuple[int, int]


class Sizes(NamedTuple):
    """Of one part of a branch."""

    attends: bool
    inputs: list[Shape]
    output: Shape
    share: float  # of the tokens


@dataclass(frozen=True)
class Forecast:
    writer: Writer
    recipe: Recipe
    tokens: int
    row_length: int
    processes: int = 1

    @property
    def source(self) -> Checkpoint:
        return self.writer.source

    @property
    def checkpoint_bytes(self) -> int:
        weights = sum(own.rows * own.columns for own in self.writer.contents.packed.values())
        if self.recipe.target_bits is None:
            return self.writer.size
        return self.writer.size - self.writer.packed_size + int(self.recipe.target_bits * weights / 8)

    @property
    def footprint(self) -> Footprint:
        """Of the result, on the cpu backend."""
        source, packed = self.source, self.writer.contents.packed
        growth = (self.recipe.target_bits or 4) / 4 * (2 if self.recipe.number == "fp8" else 1)
        sizes = {name: own.nbytes for name, own in source.plain.items() if name.removesuffix(".weight") not in packed}
        for name, own in packed.items():
            sizes[name] = int(
                growth * own.rows * (own.columns * own.scheme.bits / 8 + 2 * own.scheme.groups(own.columns))
            )
        return Footprint.of(source.anatomy, sizes, source.tensors, self.recipe.bits == 4)

    @cached_property
    def _parts(self) -> list[Sizes]:
        shape = self.source.linear_shape
        return [
            Sizes(
                part.kind == "attention",
                list(map(shape, part.input_linears)),
                shape(part.output_linear),
                branch.routed.top_k / branch.routed.count if branch.routed and part != branch.dense else 1,
            )
            for branch in self.source.anatomy.branches
            for part in branch.parts
        ]

    @property
    def _head(self) -> Shape:
        return self.source.linear_shape(self.source.anatomy.head)

    @property
    def _carried(self) -> int:
        """The most tokens that one process carries through the blocks."""
        extra = self.recipe.extra_samples * self.recipe.seq_len
        return (self.tokens + extra + self.recipe.held_out_tokens) // self.processes

    @property
    def _stream_bytes(self) -> int:
        return 8 * self._carried * self._head[1]

    @property
    def _shelved_bytes(self) -> int:
        branches, hidden = self.source.anatomy.branches, self._head[1]
        probed = (
            budgets.FISHER_TOKENS if self.recipe.fisher else budgets.WEIGHING_TOKENS * bool(self.recipe.target_bits)
        )
        backward = len(branches) * (2 * min(probed, self._carried) * hidden + 4 * hidden**2 * self.recipe.fisher)
        inner = 4 * self._carried * max(own.output[1] * own.share for own in self._parts)
        sorted_copies = max((1 + own.routed.top_k for own in branches if own.routed), default=0)
        return int(self._stream_bytes * (1 + sorted_copies) + max(backward, inner))

    @property
    def disk_bytes(self) -> int:
        copies = 1 + 2 * (self.recipe.format == "gguf") + bool(self.recipe.extra_samples)
        spilled = max(0, self._shelved_bytes - budgets.SHELF_BYTES)
        return copies * self.checkpoint_bytes + spilled + 2 * self._stream_bytes

    @property
    def working_bytes(self) -> int:
        """The tensors of the largest step."""
        chunk, steps = min(self._carried, max(self.row_length, budgets.CHUNK_TOKENS)), []
        for _, inputs, (rows, columns), _ in self._parts:
            height, width = sum(own[0] for own in inputs), inputs[0][1]
            squares = 0 if self.recipe.method == "rtn" else 4
            steps.append(11 * height * width + 2 * squares * width**2)
            steps.append(11 * rows * columns + squares * (columns**2 + 2 * rows**2))
            steps.append(4 * (height * width + rows * columns) + 12 * chunk * height)
        if self.recipe.method == "autoround":  # a whole block with its gradients, and every row's streams
            block = sum(math.prod(own) for _, inputs, output, _ in self._parts for own in [*inputs, output])
            widest = max(sum(own[0] for own in inputs) for _, inputs, *_ in self._parts)
            steps.append(40 * block // self.source.blocks + 2 * self._stream_bytes + 8 * 24 * self.row_length * widest)
        return max(*steps, 24 * min(chunk, budgets.LOGIT_ROWS) * self.source.vocabulary)

    @property
    def needed_ram_bytes(self) -> int:
        """What cannot be dropped and read again from a file."""
        writing_rows = self.footprint.dense * bool(self.recipe.extra_samples)
        shard = max(
            sum(
                stored_bytes(self.writer.kind, self.writer.contents.packed[name]) for name in self.writer.packed_in(own)
            )
            for own in self.writer.shards
        )
        held = min(self._shelved_bytes, budgets.SHELF_BYTES) + self.working_bytes + shard
        return int(PROGRAM_BYTES + max(held, writing_rows))

    @property
    def ram_bytes(self) -> int:
        """The peak, with the pages of the source's files that are mapped at the time."""
        outside = self.writer.copied_size(OUTSIDE)
        return int(max(self.needed_ram_bytes + 2 * math.prod(self._head), PROGRAM_BYTES + outside))

    def seconds(self, rates: "Rates") -> float:
        recipe, size = self.recipe, sum(own.nbytes for own in self.source.plain.values())
        weights = sum(own.share * math.prod(shape) for own in self._parts for shape in [*own.inputs, own.output])
        total = START_SECONDS + size / READ_BYTES_PER_S + self._pass_seconds(rates)
        if extra := recipe.extra_samples * recipe.seq_len:
            total += replace(self, tokens=self.tokens + extra)._pass_seconds(rates)
            total += 3 * extra * weights * rates.int4_product
        probed = budgets.FISHER_TOKENS * recipe.fisher + budgets.WEIGHING_TOKENS * bool(recipe.target_bits)
        total += 5 * min(probed, self._carried) * weights * rates.product
        if recipe.method == "autoround":
            total += recipe.iterations * weights * (4 * 8 * self.row_length * rates.product + 40 * rates.number)
        return total

    def _pass_seconds(self, rates: "Rates") -> float:
        solves, held_out = self.recipe.method == "gptq", self.recipe.held_out_tokens
        if not self.tokens:
            rates = replace(rates, product=rates.float32_product)
        all_taught, all_passing = self.tokens * solves / self.processes, (self.tokens + held_out) / self.processes
        vocabulary, hidden = self._head
        logits = 2 * (held_out + min(all_taught / 2, budgets.FINAL_TOKENS))
        total = logits * vocabulary * (hidden * rates.product + 6 * rates.number)
        for attends, inputs, (rows, columns), share in self._parts:
            taught, passing = share * all_taught, share * all_passing
            height, width = sum(own[0] for own in inputs), inputs[0][1]
            for size in map(math.prod, [*inputs, (rows, columns)]):
                kernel = self.tokens and self.recipe.bits == 4 and size >= budgets.KERNEL_WEIGHTS
                total += passing * size * (rates.product + (rates.int4_product if kernel else rates.product))
                total += size * (rates.solved_weight / self.processes if solves else rates.rounded_weight)
                total += 12 * size * rates.number
            total += passing * (5 * height + 24 * width) * rates.number
            if attends:
                probed = min(taught / 2, budgets.ATTENTION_TOKENS)
                total += (2 * passing + 4 * probed) * self.row_length * columns * rates.attention
                total += probed * (height * width + rows * columns) * rates.product
            total += taught * (1.5 * width**2 + columns**2 / 2 + rows * columns) * rates.moment
            for outputs, size in ((height, width), (rows, columns)) if solves else ():
                total += size**2 * ((size / 6 + 2 * outputs / self.processes) * 1.2 * rates.float32_product)
                total += size**2 * 20 * rates.number
        return total
