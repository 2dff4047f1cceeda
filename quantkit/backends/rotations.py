"""What the fused step's attention needs to know of its rows' positions."""

import numpy as np

from quantkit.architectures.attention import query_temperatures
from quantkit.architectures.llama_shape import LlamaShape, Rope
from quantkit.backends.base import STEP_ROWS
from quantkit.kernels.program import aligned_zeros


class Rotations:
    def __init__(self, shape: LlamaShape) -> None:
        self.model = shape.model
        self.temperatures = np.ones(STEP_ROWS, np.float32) if self.model.declared("attn_temperature_tuning") else None
        self._tables: dict[str, tuple[np.ndarray, float, np.ndarray]] = {}

    def of(self, rope: Rope) -> np.ndarray:
        """The table that `update` keeps filled: for each row the cosines, then the sines."""
        if repr(rope) not in self._tables:
            frequencies = (rope.plain_frequencies() / rope.frequency_divisors()).astype(np.float32)
            table = aligned_zeros((STEP_ROWS, 2, len(frequencies)), np.float32)
            self._tables[repr(rope)] = frequencies, rope.magnitude, table
        return self._tables[repr(rope)][2]

    def update(self, positions: np.ndarray) -> None:
        rows = len(positions)
        for frequencies, magnitude, table in self._tables.values():
            angles = positions.astype(np.float32)[:, None] * frequencies
            table[:rows, 0], table[:rows, 1] = magnitude * np.cos(angles), magnitude * np.sin(angles)
        if self.temperatures is not None:
            self.temperatures[:rows] = query_temperatures(self.model, positions)
