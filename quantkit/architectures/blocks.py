"""The words in which a family's table describes a block."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

HEAD = "lm_head"
TEXT_PREFIX = "language_model."  # of the text model inside a multimodal one
VISION = re.compile(r"(model\.)?(vision_|visual\.|multi_modal_projector)")


@dataclass(frozen=True)
class Part:
    """A module whose `inputs` read its input, and whose `output` gives its result. Engines fuse the inputs."""

    module: str
    inputs: tuple[str, ...]
    output: str
    kind: Literal["feed-forward", "attention", "recurrent"] = "feed-forward"

    @property
    def input_linears(self) -> list[str]:
        return [f"{self.module}.{name}" for name in self.inputs]

    @property
    def output_linear(self) -> str:
        return f"{self.module}.{self.output}"

    @property
    def linears(self) -> list[str]:
        return [*self.input_linears, self.output_linear]


@dataclass(frozen=True)
class Routed:
    """Gated experts, named as in a checkpoint that stores each alone. The router stays in 16 bits."""

    module: str
    router: str
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    # A sigmoid scales an expert's input. The others scale its output, by a softmax over all or over the chosen.
    scores: Literal["sigmoid", "softmax", "softmax of chosen"] = "softmax of chosen"
    stands_for: str | None = None  # what transformers' block calls the module
    count: int = 0
    top_k: int = 0
    width: int = 0

    @property
    def router_linear(self) -> str:
        return f"{self.module}.{self.router}"

    @property
    def experts(self) -> list[Part]:
        return [Part(f"{self.module}.experts.{index}", self.names[:2], self.names[2]) for index in range(self.count)]


@dataclass(frozen=True)
class Branch:
    """One `residual += post_norm(dense(x) + routed(x))` of a block, where `x = norm(residual)`."""

    norm: str
    dense: Part | None
    routed: Routed | None = None
    post_norm: str | None = None

    @property
    def parts(self) -> list[Part]:
        return (self.routed.experts if self.routed else []) + ([self.dense] if self.dense else [])

    @property
    def name(self) -> str:
        return self.routed.module if self.routed else self.parts[0].module

    @property
    def kind(self) -> str:
        return self.dense.kind if self.dense else "feed-forward"

    @property
    def norms(self) -> list[str]:
        return [self.norm, self.post_norm] if self.post_norm else [self.norm]

    @property
    def groups(self) -> list[list[str]]:
        """Linears that engines need quantized alike: those that they fuse, and all of a block's experts."""
        experts = [[name for part in self.routed.experts for name in part.linears]] if self.routed else []
        return experts + ([self.dense.input_linears, [self.dense.output_linear]] if self.dense else [])

    def within(self, block: str) -> "Branch":
        return Branch(
            f"{block}.{self.norm}",
            self.dense and replace(self.dense, module=f"{block}.{self.dense.module}"),
            self.routed and replace(self.routed, module=f"{block}.{self.routed.module}"),
            self.post_norm and f"{block}.{self.post_norm}",
        )


def block_of(name: str) -> int | None:
    """The index of the text model's block that a tensor or module belongs to, in any family."""
    found = None if VISION.match(name) else re.search(r"(?:^|\.)(?:layers|h)\.(\d+)\.", name)
    return int(found[1]) if found else None


def expert_of(name: str) -> int | None:
    found = re.search(r"\.experts\.(\d+)\.", name)
    return int(found[1]) if found else None


def is_head(name: str) -> bool:
    return name.removeprefix(TEXT_PREFIX) == HEAD


def text_settings(config: Mapping[str, object]) -> dict[str, object]:
    inner = config.get("text_config")
    if not isinstance(inner, dict):
        return dict(config)
    return {key: config[key] for key in ("tie_word_embeddings",) if key in config} | inner
