"""A checkpoint's model, built by transformers without weights and filled a part at a time.

Sequences lie end to end in a batch of one. There is no padding and no mask: the caller's `attend` keeps them apart.
"""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from quantkit.architectures.families import HEAD
from quantkit.architectures.llama_shape import rope_parameters
from quantkit.architectures.modules import Attend, Function, as_tensor, mapped_embedding
from quantkit.errors import QuantkitError
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.settings import CONFIG_KEYS
from quantkit.weights import Weight

MakeLinear = Callable[[str, Weight, np.ndarray | None], nn.Module]


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any) -> tuple[Tensor, None]:
    result = options["attend"](module, q[0], k[0], v[0], options.get("scaling"), options.get("sliding_window"))
    return result.transpose(0, 1)[None], None


AttentionInterface.register("quantkit", _attention)


def empty_model(config: Mapping[str, Any], place: str) -> Any:
    rope = rope_parameters(config)
    if rope["rope_type"] == "longrope":
        raise QuantkitError("RoPE type longrope is not implemented: its frequencies change as a sequence grows.")
    settings = {key: value for key, value in config.items() if key not in (*CONFIG_KEYS, "text_config")}
    settings |= {"rope_theta": rope["rope_theta"]} if rope["rope_theta"] else {}
    try:
        with init_empty_weights(include_buffers=False):
            parsed = AutoConfig.for_model(**deepcopy(settings))  # it edits nested settings
            return AutoModelForCausalLM.from_config(parsed, attn_implementation="quantkit", dtype=torch.float32).eval()
    except Exception as error:  # its validators share no base class
        raise QuantkitError(f"transformers rejects {place}: {error}") from error


class Network:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.family = checkpoint, checkpoint.family
        checkpoint.require_complete()
        self.model = model = empty_model(checkpoint.config, f"config.json in {checkpoint}")
        self.linears: dict[str, tuple[int, int]] = {}
        self.parameters: dict[str, tuple[int, ...]] = {}
        for name, module in list(model.named_modules()):
            self._survey(name, module)

    def _survey(self, name: str, module: nn.Module) -> None:
        """Note what a module needs, and check now, from the headers, that the checkpoint has it."""
        needed = {f"{name}.{key}": tuple(value.shape) for key, value in module.named_parameters(recurse=False)}
        if isinstance(module, nn.Linear | Conv1D):
            rows, columns = needed.pop(f"{name}.weight")[:: -1 if isinstance(module, Conv1D) else 1]
            self.linears[name] = rows, columns
            self.checkpoint.require_shape(name, self.checkpoint.linear_shape(name), (rows, columns))
        elif isinstance(module, nn.Embedding):
            self.model.set_submodule(name, mapped_embedding(self.checkpoint.tensor(*needed.popitem())))
        else:
            self.parameters |= needed
        for key, shape in needed.items():
            self.checkpoint.stored(key, shape)

    def bias(self, linear: str) -> np.ndarray | None:
        return self.checkpoint.optional(f"{linear}.bias", self.linears[linear][:1])

    @property
    def names(self) -> list[str]:
        return [*self.parameters, *self.linears]

    def fill(self, names: Iterable[str], make_linear: MakeLinear) -> None:
        for name in names:
            if name in self.linears:
                self.model.set_submodule(name, make_linear(name, self.checkpoint.weight(name), self.bias(name)))
            else:
                module, _, key = name.rpartition(".")
                value = as_tensor(self.checkpoint.tensor(name))
                setattr(self.model.get_submodule(module), key, nn.Parameter(value, requires_grad=False))

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Attend | None) -> Tensor:
        """What the head reads, [tokens, hidden]."""
        inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
        return self.model.base_model(**inputs, use_cache=False, attend=attend).last_hidden_state[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.model.get_submodule(HEAD)(hidden).float()

    def around_blocks(self, tokens: Tensor, positions: Tensor, blocks: Callable[..., Tensor]) -> Tensor:
        """Run `hidden` with `blocks(residual, **the first block's keywords)` in place of all the blocks."""
        real = self.model.get_submodule(self.family.blocks)
        self.model.set_submodule(self.family.blocks, nn.ModuleList([Function(blocks)]))
        try:
            return self.hidden(tokens, positions, None)
        finally:
            self.model.set_submodule(self.family.blocks, real)
