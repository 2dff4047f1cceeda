"""The GPU's kernels and fused step against the reference: on a GPU if there is one, or else interpreted."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import quantkit
from quantkit.backends.self_test import random_weight, try_gpu_kernel
from quantkit.inference.runner import Context, Work
from quantkit.kernels import rounding as cpu_rounding
from quantkit.kernels.program import Workers
from quantkit.methods.grid import trials
from quantkit.weights import PER_CHANNEL, Scheme
from tests.gpu import DEVICE, DTYPES, NO_GPU, GpuLinears, gpu_runner
from tests.test_families import MODELS, usual_error
from tests.tiny import make_model, our_logits, random_tokens, relative_error

# isort: split
from quantkit.backends import gpu_step
from quantkit.backends.gpu import placement
from quantkit.kernels.gpu import activations, attention, exllamav2, matmul, rounding, torch_int4

SCHEMES = [
    (Scheme(4, 128), 384),
    (Scheme(4, 32, symmetric=False, act_order=True), 160),
    (Scheme(4, 48), 144),
    (Scheme(4, PER_CHANNEL), 72),
    (Scheme(8, PER_CHANNEL, symmetric=False), 200),
    (Scheme(8, 32), 2176),
    (Scheme(4, 8), 64),
]
FAMILIES = ["llama", "odd sizes", "scout", "qwen3-moe", "gemma2", "gemma3 text", "phi3, longrope", "granite", "gpt2"]
FAMILIES += ["jamba"]


@pytest.fixture
def large_tiles(monkeypatch):
    """The interpreter takes as long for a small program as for a large one."""
    sizes = [(matmul, "ROW_TILE", 256), (matmul, "DOT_TILE", 256), (matmul, "EXPAND_TILE", 256)]
    sizes += [(matmul, "DOT_SPLITS", 1), (activations, "TILE", 2**14), (attention, "HEADS_AT_ONCE", 256)]
    for module, name, size in [*sizes, (attention, "SPLITS", 2)] if NO_GPU else ():
        monkeypatch.setattr(module, name, size)


def in_steps(runner, tokens, sizes):
    context, ends = Context(), np.cumsum(sizes)
    steps = [Work(context, tokens[end - size : end], size) for size, end in zip(sizes, ends, strict=True)]
    return np.concatenate([runner.advance([work])[0] for work in steps])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("scheme", "columns"), SCHEMES, ids=str)
def test_every_matmul_kernel_matches_the_expanded_weights(scheme, columns, dtype):
    random = np.random.default_rng(0)
    trial = try_gpu_kernel("cuda", random_weight(scheme, 37, columns, random), GpuLinears(DEVICE, dtype), random)
    assert trial.passed, trial


def test_each_row_can_take_another_expert(monkeypatch):
    monkeypatch.setattr(matmul, "REPACKED_WORDS", 16 * 7)
    weight = random_weight(Scheme(4, 64), 3 * 20, 128, np.random.default_rng(0))
    x, experts = torch.randn(4, 128, generator=torch.Generator().manual_seed(0)), torch.tensor([2, 0, 2, 1])
    actual = matmul.Packed.of(weight, DEVICE).one_by_one(x.to(DEVICE), 20, experts.to(DEVICE))
    expected = np.einsum("roc,rc->ro", weight.dequantize().reshape(3, 20, 128)[experts], x)
    assert relative_error(actual.cpu().numpy(), expected) < 1e-5


@pytest.mark.parametrize(("scheme", "width"), [(Scheme(4, 64), 64), (Scheme(8, 24, symmetric=False), 24)], ids=str)
def test_the_rounding_kernel_chooses_as_the_cpus_does(scheme, width):
    noise = torch.Generator().manual_seed(0)
    target, x = torch.randn(10, width, generator=noise), torch.randn(2 * width, width, generator=noise)
    given = target, torch.linalg.cholesky(x.T @ x), *trials(target, scheme, positive=False)
    expected = cpu_rounding.round_group(*(own.numpy() for own in given), scheme.top, Workers(1))
    actual = rounding.round_group(*(own.to(DEVICE) for own in given), scheme.top)
    for ours, theirs in zip(actual, expected, strict=True):
        assert np.array_equal(ours.cpu().numpy(), theirs)


@pytest.mark.usefixtures("large_tiles")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FAMILIES)
def test_prefill_and_decoding_match_the_reference(name, dtype, tmp_path):
    _, family, changes, fused = next(own for own in MODELS if own[0] == name)
    short = {key: 50 for key in ("attention_chunk_size", "sliding_window") if key in changes}
    model = make_model(tmp_path / "model", family, **changes | short)
    quantkit.quantize(model, out := tmp_path / "out", method="rtn", held_out_tokens=0, device="cpu")
    tokens, runner = random_tokens(72), gpu_runner(out, dtype)
    actual, expected = in_steps(runner, tokens, [66, 4, 1, 1]), our_logits(out, tokens, "reference")
    assert ("fused" in runner.backend.kernel) == fused
    assert usual_error(actual, expected) < 10 * torch.finfo(dtype).eps
    assert relative_error(actual[66:], expected[66:]) < 20 * torch.finfo(dtype).eps


@pytest.mark.usefixtures("large_tiles")
@pytest.mark.parametrize("kv_bits", [16, 8])
def test_a_ragged_batch_over_two_stages_and_a_growing_cache(int4, kv_bits, monkeypatch):
    monkeypatch.setattr(gpu_step, "FIRST_TOKENS", 0)
    runner, texts = gpu_runner(int4, kv_bits=kv_bits, stages=2), [random_tokens(n, n) for n in (66, 4, 22)]
    contexts = [Context() for _ in texts]
    runner.advance([Work(contexts[0], texts[0][:20], 0)])
    runner.advance([Work(c, text[c.length : -3], 0) for c, text in zip(contexts, texts, strict=True)])
    for end, count in ((-2, 1), (None, 2)):
        batch = [Work(c, text[c.length : end], 1) for c, text in zip(contexts, texts, strict=True)]
        assert [len(work.tokens) for work in batch] == [count] * 3
        for logits, text in zip(runner.advance(batch), texts, strict=True):
            assert relative_error(logits, our_logits(int4, text[:end], "reference", kv_bits=kv_bits)[-1:]) < 0.012


def test_the_kernels_compile_for_ampere_and_hopper_within_their_registers_and_shared_memory():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-m", "tests.gpu_compile"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)
    names = {"_one_row", "_few_rows", "_expand", "_norm", "_activate", "_remember", "_attend", "_merge", "_round"}
    assert {(own["name"], own["arch"]) for own in kernels} == {(name, arch) for name in names for arch in (80, 90)}
    assert [own for own in kernels if own["shared"] > 99 * 1024 or own["spilled"]] == []


@pytest.mark.parametrize("symmetric", [True, False])
def test_torchs_kernel_gets_the_grids_and_shapes_that_it_expects(symmetric):
    """Its CPU twin shares the arithmetic and the grids, but packs the codes in another way."""
    weight = random_weight(Scheme(4, 64, symmetric), 64, 256, np.random.default_rng(0))
    cpu, x = torch.device("cpu"), torch.randn(3, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    (codes,), grids = matmul.codes_of(weight, cpu), torch_int4.grids_of(matmul.Packed.of(weight, cpu))
    result = torch._weight_int4pack_mm_for_cpu(x, torch._convert_weight_to_int4pack_for_cpu(codes, 1), 64, grids)
    assert grids.is_contiguous()
    assert relative_error(result.float().numpy(), x.float().numpy() @ weight.dequantize().T) < 0.01
    pairs = torch_int4.pairs_of(codes)
    with FakeTensorMode() as mode:
        words = torch._convert_weight_to_int4pack(mode.from_tensor(pairs), torch_int4.INNER_TILES)
        assert words.shape == (8, 2, 32, 4)
        assert torch._weight_int4pack_mm(mode.from_tensor(x), words, 64, mode.from_tensor(grids)).shape == (3, 64)


def test_torchs_tiles_expand_to_the_weights():
    """With no GPU, the tiles are made as ATen's int4mm.cu describes them."""
    weight = random_weight(Scheme(4, 32, symmetric=False), 16, 256, np.random.default_rng(0))
    pairs = torch_int4.pairs_of(*matmul.codes_of(weight, DEVICE))
    if NO_GPU:
        # A lane's word has the high halves of every fourth byte of 16, and then their low halves.
        pairs = pairs.int().view(2, 8, 2, 4, 4, 4).permute(0, 2, 1, 5, 3, 4)
        words = (torch.cat([pairs >> 4, pairs & 15], -1) << torch.arange(0, 32, 4)).sum(-1).int().contiguous()
    else:
        words = torch._convert_weight_to_int4pack(pairs, torch_int4.INNER_TILES)
    tiled = replace(matmul.Packed.of(weight, DEVICE), words=words)
    assert np.array_equal(tiled.expanded(torch.float32, torch_tiles=True).cpu().numpy(), weight.dequantize())


def test_exllamav2s_inputs_are_scaled_so_that_no_sum_overflows():
    weight = random_weight(Scheme(4, 32, symmetric=False), 32, 4096, np.random.default_rng(0))
    weight = replace(weight, scales=weight.scales * np.float16(1000))
    assert 1000 < exllamav2.safe_peak(weight) * np.abs(weight.dequantize()).sum(1).max() < 65504


@pytest.mark.parametrize(
    ("rooms", "counts"),
    [
        ({0: 500, 1: 900}, {1: 80}),
        ({0: 500, 1: 500}, {0: 41, 1: 39}),
        ({0: 300, 1: 300, 2: 600}, {0: 21, 1: 21, 2: 38}),
        ({0: 400, 1: 400}, {0: 40, 1: 40}),
        ({0: 405, 1: 395}, None),
        ({0: 799}, None),
    ],
)
def test_blocks_go_on_one_gpu_if_they_fit_and_else_in_proportion(rooms, counts):
    placed = placement([10] * 80, rooms)
    assert (placed and {index: len(own) for index, own in placed.items()}) == counts
    assert not placed or [block for own in placed.values() for block in own] == list(range(80))
