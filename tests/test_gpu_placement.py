"""Quantizing never mixes a GPU's tensors with the CPU's. With no GPU here, tensors are only marked as lying on one.

This checks where tensors are, and nothing of what a GPU computes.
"""

from contextlib import nullcontext

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

import quantkit
from quantkit.kernels import gpu
from quantkit.kernels import rounding as cpu_rounding
from quantkit.kernels.program import Workers
from tests.gpu import NO_GPU
from tests.test_families import MODELS
from tests.tiny import make_model

# isort: split
from quantkit.kernels.gpu import matmul, rounding

pytestmark = pytest.mark.skipif(not NO_GPU, reason="test_gpu_hardware.py does this on the GPU itself")
GPU, CPU, Generator = torch.device("cuda", 0), torch.device("cpu"), torch.Generator
MAY_MIX = {"copy_", "to", "__getitem__", "type_as", "_has_compatible_shallow_copy_type"}


def marked(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def mark(tensor):
    tensor.untyped_storage().on_gpu = True
    return tensor


class Marking(TorchFunctionMode):
    """Factories' default device comes from a mode that is entered later, and so has spoken by now."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name
        tensors = [own for own in tree_leaves((args, kwargs)) if isinstance(own, torch.Tensor) and not own.is_meta]
        on_gpu = any(map(marked, tensors[:1] if name in MAY_MIX else tensors))
        if name in ("device", "is_cuda", "is_cpu") and on_gpu:
            return {"device": GPU, "is_cuda": True, "is_cpu": False}[name]
        if name in ("numpy", "__array__") and on_gpu:
            raise RuntimeError("a GPU's tensor went to NumPy")
        checked = [tensors[0], tensors[-1]] if name == "__setitem__" and torch.is_tensor(args[2]) else tensors
        if name not in MAY_MIX and len({marked(own) for own in checked if own.ndim}) > 1:
            raise RuntimeError(f"{name} got tensors on two devices")
        if name == "__getitem__" and not on_gpu and any(marked(own) and own.ndim for own in tensors):
            raise RuntimeError("a GPU's tensor indexes the CPU's")
        target = next((own for own in (*args, kwargs.get("device")) if isinstance(own, torch.device)), None)
        target = CPU if name == "cpu" else (GPU if marked(args[1]) else CPU) if name == "to" and tensors[1:] else target
        args, kwargs = tree_map_only(torch.device, lambda own: CPU if own == GPU else own, (args, kwargs))
        result = function(*args, **kwargs)
        if target is not None and (target == GPU) != on_gpu and torch.is_tensor(result):
            result, on_gpu = result.clone(), target == GPU
        if name == "grad":
            on_gpu = marked(args[0]) if torch.is_tensor(args[0]) else on_gpu
        for own in tree_leaves(result) if on_gpu else ():
            if torch.is_tensor(own):
                mark(own)
        return result


@pytest.fixture
def marked_gpu(monkeypatch):
    def round_group(*given):
        assert all(own.is_cuda for own in given[:4])
        results = cpu_rounding.round_group(*(own.cpu().numpy() for own in given[:4]), given[4], Workers(1))
        return tuple(map(torch.tensor, results))

    def multiply(packed, x):
        assert x.is_cuda and packed.words.is_cuda and packed.scales.is_cuda
        return x.new_zeros(len(x), len(packed.words)) + x[:, :1]

    monkeypatch.setattr(gpu, "why_no_gpu", lambda: None)
    monkeypatch.setattr(gpu, "memory", lambda _: (next(free), 2**30))
    monkeypatch.setattr(rounding, "round_group", round_group)
    monkeypatch.setattr(matmul.Packed, "__call__", multiply)
    monkeypatch.setattr(torch, "Generator", lambda *_: Generator())
    for name, value in (("device_count", 1), ("get_device_name", "marked"), ("device", nullcontext())):
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    free = (2**30 * (turn % 3 < 2) for turn in range(10**9))  # every third tensor is spilled
    with Marking():
        yield


@pytest.mark.usefixtures("marked_gpu")
def test_the_marks_catch_a_tensor_on_the_wrong_device():
    there = torch.ones(2, device=GPU) * 2
    with pytest.raises(RuntimeError, match="two devices"):
        there + torch.ones(2)
    with pytest.raises(RuntimeError, match="NumPy"):
        there.numpy()
    assert (there.cpu() + torch.ones(2)).numpy().tolist() == [3, 3]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"target_bits": 5.5, "fisher": True, "rescale": True}),
        ("gemma2", {"symmetric": False, "group_size": -1}),
        ("gpt2", {}),
        ("llama", {"recipe": "w8a8"}),
        ("scout", {}),
        ("jamba", {}),
    ],
)
def test_no_step_of_quantizing_mixes_devices(name, options, rows, tmp_path, request, monkeypatch, caplog):
    _, family, changes, _ = next(own for own in MODELS if own[0] == name)
    model = make_model(tmp_path / "model", family, **changes)
    request.getfixturevalue("marked_gpu")
    monkeypatch.setattr("quantkit.pipeline.snapshots.LEAST_SECONDS", 0)
    monkeypatch.setattr("quantkit.pipeline.run.compute_dtype", lambda: torch.float32)  # a CPU may emulate bfloat16
    with caplog.at_level("INFO", "quantkit"):
        result = quantkit.quantize(model, tmp_path / "out", calibration=rows, held_out_tokens=64, **options)
    assert "Computing on cuda:0" in caplog.text
    assert result.held_out
