"""A checkpoint's model, built by transformers without weights and filled a part at a time.

Sequences lie end to end in a batch of one. There is no padding and no mask: the caller's `Sequences` keep them apart.
"""

import json
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM
from transformers.activations import ACT2FN
from transformers.pytorch_utils import Conv1D

from quantkit.architectures.anatomy import Anatomy, Config
from quantkit.architectures.attention import query_temperatures
from quantkit.architectures.blocks import TEXT_PREFIX
from quantkit.architectures.causal import Reach
from quantkit.architectures.experts import RoutedExperts
from quantkit.architectures.modules import Function, as_tensor, mapped_embedding
from quantkit.errors import QuantkitError
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.settings import CONFIG_KEYS
from quantkit.weights import Weight

MakeLinear = Callable[[str, Weight, np.ndarray | None], nn.Module]


class Sequences(Protocol):
    positions: Tensor

    def attend(self, block: int, q: Tensor, k: Tensor, v: Tensor, reach: Reach) -> Tensor:
        """Tensors are [heads, tokens, head_dim]."""
        ...

    def recur(self, mixer: Callable[..., Tensor], x: Tensor) -> Tensor:
        """Apply a recurrent layer, `mixer(x, cache=...)`, to each sequence."""
        ...


@torch.compiler.disable
def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any) -> tuple[Tensor, None]:
    network, block = module.owner(), module.layer_idx
    model, sequences, chunk = network.anatomy, network.sequences, None
    if model.kind == "llama4_text":
        chunk = model["attention_chunk_size"] if module.config.layer_types[block] == "chunked_attention" else None
        if not module.use_rope:
            q = q * torch.from_numpy(query_temperatures(model, sequences.positions.cpu().numpy()))[:, None].to(q)
    reach = Reach(options.get("scaling"), options.get("sliding_window"), chunk, options.get("softcap"))
    return sequences.attend(block, q[0], k[0], v[0], reach).transpose(0, 1)[None], None


AttentionInterface.register("quantkit", _attention)


def parsed_config(settings: Config) -> Any:
    """From a copy, since transformers edits nested settings. It saves infinity as `{"__float__": "Infinity"}`."""
    copy = json.loads(
        json.dumps(settings), object_hook=lambda own: float(own["__float__"]) if "__float__" in own else own
    )
    return AutoConfig.for_model(**copy)


def empty_model(anatomy: Anatomy, place: str) -> tuple[nn.Module, Any]:
    """A module whose names are a checkpoint's, and the text model, which is that module or lies in it."""
    settings = {key: own for key, own in anatomy.settings.items() if key not in (*CONFIG_KEYS, "text_config")}
    settings["model_type"] = anatomy.kind
    if (theta := anatomy.rope()["rope_theta"]) and not anatomy.declared("rope_local_base_freq"):
        settings["rope_theta"] = theta
    if anatomy.declared("attn_temperature_tuning") is not None:
        settings["attn_temperature_tuning"] = False  # it counts positions across sequences, so `_attention` applies it
    if anatomy["use_bidirectional_attention"]:
        raise QuantkitError(f"{place} asks for bidirectional attention, so this is no model that generates text.")
    try:
        with torch.device("meta"):
            config = parsed_config(settings)
            text = AutoModelForCausalLM.from_config(config, attn_implementation="quantkit", dtype=torch.float32)
        base = text.get_submodule(anatomy.family.base)
        if getattr(base, "rotary_emb", None) is not None:  # its frequencies are in no checkpoint
            base.rotary_emb = type(base.rotary_emb)(config)
    except Exception as error:  # its validators share no base class
        raise QuantkitError(f"transformers rejects {place}: {error}") from error
    model = nn.ModuleDict({TEXT_PREFIX[:-1]: text}) if anatomy.wrapped else text
    for routed in (branch.routed for branch in anatomy.branches if branch.routed):
        path, _, name = routed.module.rpartition(".")
        block = model.get_submodule(path)
        shared = getattr(block.get_submodule(routed.stands_for or name), "shared_expert", None)
        block.add_module(name, ours := RoutedExperts(routed, config.hidden_size, ACT2FN[config.hidden_act], shared))
        if routed.stands_for:
            block.add_module(routed.stands_for, Function(ours.forward))
    return model.eval(), text


class Network:
    sequences: Sequences  # set for each call

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.anatomy = checkpoint, checkpoint.anatomy
        checkpoint.require_complete()
        self.model, self.text = empty_model(self.anatomy, f"config.json in {checkpoint}")
        self.linears: dict[str, tuple[int, int]] = {}
        self.parameters: dict[str, tuple[int, ...]] = {}
        swapped = {*self.anatomy.linears, *self.anatomy.routers, self.anatomy.head}
        for name, module in list(self.model.named_modules()):
            self._survey(name, module, name in swapped)
        for part in (branch.dense for branch in self.anatomy.branches if branch.dense):
            mixer: Any = self.model.get_submodule(part.module)
            mixer.owner = weakref.ref(self)
            if part.kind == "recurrent":
                mixer.forward = partial(_recur, mixer)

    def _survey(self, name: str, module: nn.Module, swapped: bool) -> None:
        """Note what a module needs, and check now, from the headers, that the checkpoint has it."""
        needed = {f"{name}.{key}": tuple(value.shape) for key, value in module.named_parameters(recurse=False)}
        if swapped:
            rows, columns = needed.pop(f"{name}.weight")[:: -1 if isinstance(module, Conv1D) else 1]
            self.linears[name] = rows, columns
            self.checkpoint.require_shape(name, self.checkpoint.linear_shape(name), (rows, columns))
        elif isinstance(module, nn.Embedding):
            table, scale = self.checkpoint.tensor(*needed.popitem()), getattr(module, "scalar_embed_scale", 1)
            self.model.set_submodule(name, mapped_embedding(table, scale))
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

    def hidden(self, tokens: Tensor, sequences: Sequences) -> Tensor:
        """What the head reads, [tokens, hidden]."""
        self.sequences, find = sequences, self.model.get_submodule
        inputs = {
            "inputs_embeds": find(self.anatomy.embedding)(tokens[None]),
            "position_ids": sequences.positions[None],
        }
        return find(self.anatomy.base)(**inputs, use_cache=False).last_hidden_state[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.anatomy.shaped_logits(self.model.get_submodule(self.anatomy.head)(hidden).float(), torch.tanh)

    def around_blocks(self, tokens: Tensor, sequences: Sequences, block: Callable[..., Tensor]) -> Tensor:
        """Run `hidden` with `block(residual, **its keywords)` in place of each block."""
        real = self.model.get_submodule(self.anatomy.block_list)
        self.model.set_submodule(self.anatomy.block_list, nn.ModuleList([Function(block)] * len(self.anatomy.blocks)))
        try:
            return self.hidden(tokens, sequences)
        finally:
            self.model.set_submodule(self.anatomy.block_list, real)


@torch.compiler.disable
def _recur(mixer: Any, hidden_states: Tensor, **_: Any) -> Tensor:
    def forward(x: Tensor, cache: Any = None, continues: bool = False) -> Tensor:
        # transformers' first Mamba takes up an earlier state only for one token at a time.
        steps = x.split(1, 1) if continues and hasattr(mixer, "dt_proj") else [x]
        # Not by name: transformers has renamed it, and ignores keywords that it does not know.
        return torch.cat([type(mixer).forward(mixer, step.float(), cache) for step in steps], 1)

    return mixer.owner().sequences.recur(forward, hidden_states)
