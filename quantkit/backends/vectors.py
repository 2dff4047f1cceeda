"""What a fused step reads from a checkpoint besides its linears: embeddings, norms, biases and attention's reach."""

from typing import Any

import numpy as np

from quantkit.architectures.llama_shape import LlamaShape
from quantkit.formats.checkpoint import Checkpoint, require_finite

NO_LIMIT = 2**30


class Vectors:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.shape, model = checkpoint, LlamaShape(checkpoint.anatomy), checkpoint.anatomy
        self.family, hidden = model.family, self.shape.hidden
        self._embedding = checkpoint.tensor(f"{model.embedding}.weight", (self.shape.vocabulary, hidden))
        self._places = None
        if model.family.positions:
            self._places = checkpoint.tensor(f"{model.base}.{model.family.positions}.weight", (model.context, hidden))

    def embedded(self, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
        rows = self._embedding[tokens].astype(np.float32) * self.shape.embedding_scale
        return rows if self._places is None else rows + self._places[positions].astype(np.float32)

    def _read(self, name: str, size: int) -> np.ndarray:
        require_finite(f"{name} in {self.checkpoint}", vector := self.checkpoint.tensor(name, (size,)))
        return vector.astype(np.float32)

    def bias(self, linear: str) -> np.ndarray | None:
        stored = f"{linear}.bias" in self.checkpoint.plain
        return self._read(f"{linear}.bias", self.checkpoint.linear_shape(linear)[0]) if stored else None

    def _weights(self, norm: str, size: int) -> np.ndarray:
        return self._read(f"{norm}.weight", size) + (self.family.norm == "rms + 1")

    def norm(self, name: str) -> tuple[np.ndarray, np.ndarray | None]:
        """Its weights, and a layer norm's shift."""
        size = self.shape.hidden
        return self._weights(name, size), self._read(f"{name}.bias", size) if self.family.norm == "layer" else None

    def attention(self, block: int) -> dict[str, Any]:
        """The numbers that a block's attention kernel takes, on any device."""
        shape = self.shape
        return {
            "interleaved": self.family.interleaved_rope,
            "epsilon": shape.epsilon,
            "scale": float(shape.attention_scale(block)),
            "softcap": float(shape.softcap),
            "window": min(shape.window(block) or NO_LIMIT, NO_LIMIT),
            "chunk": min(shape.chunk(block) or NO_LIMIT, NO_LIMIT),
        }

    def head_norms(self, block: int) -> np.ndarray | None:
        """The weights of the queries' and the keys' norm, to be applied before the rotation."""
        part, size = self.shape.model.blocks[block][0].dense, self.shape.head_dim
        if part and self.family.head_norms:
            return np.stack([self._weights(f"{part.module}.{own}_norm", size) for own in "qk"])
        # Llama 4's comes after the rotation, but has no weights, so the order changes nothing.
        weightless = self.shape.rope(block) and self.shape.model.declared("use_qk_norm")
        return np.ones((2, size), np.float32) if weightless else None
