"""Routed experts in the fused step. A step reads only the chosen ones, and those that do not fit stay on disk."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

import numpy as np

from quantkit.architectures.blocks import Part, Routed
from quantkit.architectures.routing import assignments
from quantkit.kernels.program import Call, Program

Build = Callable[[Part], tuple[Program, int]]
"""An expert's program from `inputs` to `outputs`, and the bytes that it holds."""


class ExpertPool:
    def __init__(self, build: Build, inputs: np.ndarray, outputs: np.ndarray, budget: float) -> None:
        self.build, self.inputs, self.outputs, self.room = build, inputs, outputs, budget
        self._held: OrderedDict[str, tuple[Program, int]] = OrderedDict()

    def program(self, expert: Part) -> Program:
        """Repacked from its mapped file if it is not held. The one used longest ago makes room."""
        if expert.module not in self._held:
            _, size = self._held[expert.module] = self.build(expert)
            self.room -= size
            while self.room < 0 and len(self._held) > 1:
                self.room += self._held.popitem(last=False)[1][1]
        self._held.move_to_end(expert.module)
        return self._held[expert.module][0]

    def call(self, routed: Routed, x: np.ndarray, logits: np.ndarray, residual: np.ndarray, scale: float) -> Call:
        return partial(self._add, routed, routed.experts, x, logits[:, : routed.count], residual, scale)

    def _add(
        self,
        routed: Routed,
        experts: list[Part],
        x: np.ndarray,
        logits: np.ndarray,
        residual: np.ndarray,
        scale: float,
        count: int,
    ) -> None:
        for expert, rows, before, after in assignments(routed, logits[:count]):
            np.multiply(x[rows], before, out=self.inputs[: len(rows)])
            self.program(experts[expert]).run(len(rows))
            residual[rows] += self.outputs[: len(rows)] * (after * scale)
