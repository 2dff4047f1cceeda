"""The autoround method: the auto-round package tunes each block, and our driver streams and stores them."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from quantkit.architectures.blocks import block_of
from quantkit.architectures.modules import as_tensor
from quantkit.backends.network import Network
from quantkit.methods.grid import Grid, assemble
from quantkit.pipeline.driver import Driver
from quantkit.pipeline.results import Results, Weights
from quantkit.pipeline.run import Plan, Rows
from quantkit.pipeline.streams import WholeRows
from quantkit.team import Team
from quantkit.weights import QuantizedWeight, Scheme, Weight

BATCH_SIZE = 8


class AutoRoundDriver(Driver):
    def __init__(self, network: Network, plan: Plan, rows: Rows, held_out: Rows, scratch: Path, team: Team) -> None:
        # auto-round batches rows of one length, so uneven ones are joined and cut again.
        self.length, tokens = max(map(len, rows)), [token for row in rows for token in row]
        even = [tokens[start : start + self.length] for start in range(0, len(tokens) - self.length + 1, self.length)]
        super().__init__(network, plan, even, held_out, scratch, team)

    def quantize_block(self, block: int, results: Results) -> None:
        if block >= results.finished_blocks:
            results.add(self._tune(block))
        super().quantize_block(block, results)

    def _tune(self, block: int) -> Weights:
        from auto_round import AutoRound

        logging.getLogger("autoround").setLevel(logging.ERROR)
        network, prefix = self.network, f"{self.network.anatomy.block_list}.{block}"
        schemes = {name: scheme for name, scheme in self.run.plan.schemes.items() if block_of(name) == block}
        if not schemes:
            return {}
        network.fill([name for name in network.names if block_of(name) == block], _trainable)
        layer = _Batched(network, block, network.model.get_submodule(prefix))
        names = {
            name: f"layers.0.block{name.removeprefix(prefix)}" for name in network.linears if block_of(name) == block
        }
        tuner = AutoRound(
            model=_Stub(layer, network.text.config, self.run.dtype),
            tokenizer="",
            layer_config={own: _settings(schemes.get(name)) for name, own in names.items()},
            iters=self.run.plan.iterations,
            batch_size=min(BATCH_SIZE, sum(len(chunk.lengths) for chunk in self.run.teaching)),
            device_map=str(self.run.device),
            enable_torch_compile=False,  # it would need a C++ compiler
            amp=self.run.dtype == torch.bfloat16,
        )
        tuner.configure_layer_config(enable_gguf_official_mixed=False)
        tuner.batch_dim = 0
        exact, noisy = (
            [row.clone() for chunk in self.run.teaching for row in chunk[stream].split(self.length, 1)]
            for stream in ("exact", "noisy")
        )
        with torch.enable_grad():
            tuner.quantize_block(layer, [(((row,), {}),) for row in exact], noisy, auto_offload=False)
        return {name: _result(network.model.get_submodule(name), scheme) for name, scheme in schemes.items()}


class _Batched(nn.Module):
    """Lets a block take rows side by side, as auto-round gives them."""

    def __init__(self, network: Network, index: int, block: nn.Module) -> None:
        super().__init__()
        self.block, self.index, self.network = block, index, network

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        rows = WholeRows(self.network, [[0] * hidden_states.shape[1]] * len(hidden_states))
        result = self.block(hidden_states.flatten(0, 1)[None], **rows.keywords[self.index])
        return result.view_as(hidden_states)


class _Stub(nn.Module):
    """The least that auto-round takes for a model."""

    def __init__(self, layer: nn.Module, config: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.layers, self.config = nn.ModuleList([layer]), config
        self.dtype, self.name_or_path = dtype, ""  # it would cast the weights of a model that named another type


def _trainable(name: str, weight: Weight, bias: np.ndarray | None) -> nn.Module:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(as_tensor(weight).contiguous(), requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(as_tensor(bias), requires_grad=False)
    return linear


def _settings(scheme: Scheme | None) -> dict[str, Any]:
    return {"bits": scheme.bits, "group_size": scheme.group_size, "sym": scheme.symmetric} if scheme else {"bits": 16}


def _result(linear: Any, scheme: Scheme) -> QuantizedWeight:
    """auto-round keeps the rounded weights and their grid, but not the integers."""
    scales = torch.as_tensor(linear.scale).detach().float().reshape(len(linear.weight), -1)
    zeros = (
        torch.full_like(scales, scheme.middle)
        if scheme.symmetric
        else torch.as_tensor(linear.zp).detach().float().view_as(scales)
    )
    groups = torch.as_tensor(linear.weight).detach().float().unflatten(1, (scales.shape[1], -1))
    codes = Grid(scales[..., None], zeros[..., None]).codes(groups, scheme)
    return assemble(codes.flatten(1), Grid(scales, zeros), scheme)
