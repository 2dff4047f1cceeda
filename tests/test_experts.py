"""Llama 4 and other models with routed experts."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import quantkit
from quantkit import QuantkitError
from quantkit.architectures.modules import as_tensor
from quantkit.backends import cpu
from quantkit.formats import compressed_tensors, writer
from quantkit.formats.checkpoint import Checkpoint
from quantkit.methods.rtn import round_to_nearest
from quantkit.pipeline import shelf
from quantkit.weights import Scheme
from tests.test_families import LLAMA4, MAVERICK, QWEN_MOE, usual_error
from tests.test_output import Killed
from tests.tiny import (
    contents_of,
    expanded,
    make_model,
    our_logits,
    random_tokens,
    replace_tensors,
    tensors_of,
    transformers_logits,
    write_lines,
)

TOKENS = random_tokens(150)
MOE = "language_model.model.layers.{}.feed_forward"


@pytest.fixture(scope="module")
def scout(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("models") / "scout", "llama4", **LLAMA4)


@pytest.fixture(scope="module")
def scout_int4(scout, rows, tmp_path_factory):
    quantkit.quantize(scout, out := tmp_path_factory.mktemp("models") / "int4", calibration=rows)
    return out


def test_a_starved_expert_is_packed_and_reported_and_the_rest_is_untouched(cli, scout, rows, copy_of, tmp_path):
    model, tensors, out = copy_of(scout), tensors_of(scout), tmp_path / "out"
    router = tensors[f"{MOE.format(1)}.router.weight"]
    router[2] = router[1]  # a tie goes to the first
    replace_tensors(model, tensors)
    result = json.loads(cli("quantize", model, "-o", out, "--calibration", rows, "--json").out)
    assert (result["format"], result["fallbacks"]) == ("compressed-tensors", [])
    assert result["starved_experts"] == [f"{MOE.format(1)}.experts.2"]
    weights, written = expanded(out), tensors_of(out)
    assert sum(".experts." in name for name in weights) == 2 * 4 * 3
    for name, matrix in weights.items():
        assert np.corrcoef(matrix.ravel(), tensors[f"{name}.weight"].astype(np.float32).ravel())[0, 1] > 0.95
    kept = [name for name in tensors if "router" in name or not name.startswith("language_model")]
    assert any("vision_model.model.layers.2" in name for name in kept)
    assert all(np.array_equal(written[name], tensors[name]) for name in kept)


def test_the_reported_kl_is_that_of_the_models_own_routing(scout, scout_int4):
    reported = json.loads((scout_int4 / "quantkit.json").read_text(encoding="utf-8"))["quality"]["kl"]
    measured = quantkit.evaluate(scout_int4, scout, backend="reference", seq_len=256, samples=4, replies=0).kl
    assert reported == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(
    ("family", "changes", "recipe"),
    [
        ("llama4", LLAMA4, "int4"),
        ("llama4", MAVERICK, "llama-4-maverick"),
        ("llama4_text", MAVERICK, "fp8"),
        ("mixtral", {"num_local_experts": 4}, "int4"),
        ("qwen3_moe", QWEN_MOE, "int4"),
        ("gemma3", {"head_dim": 64}, "int4"),
    ],
)
def test_the_export_loads_in_transformers(family, changes, recipe, rows, tmp_path):
    out = quantkit.quantize(
        make_model(tmp_path / "model", family, **changes), tmp_path / "out", recipe, calibration=rows
    ).output
    assert quantkit.check(out, "transformers").loads
    assert usual_error(transformers_logits(out, TOKENS), our_logits(out, TOKENS, "reference")) < (
        0.1 if recipe == "fp8" else 0.03
    )


def test_an_fp8_release_is_a_source(scout, rows, tmp_path):
    quantkit.quantize(scout, fp8 := tmp_path / "fp8", "fp8", skip=["self_attn", "shared_expert"])
    assert all(".experts." in name for name in Checkpoint(fp8).contents.packed)
    quantkit.quantize(fp8, tmp_path / "out", "int8")
    assert quantkit.evaluate(tmp_path / "out", fp8, samples=1, replies=0).kl < 0.01


def test_check_knows_the_engines_rules_for_llama_4(scout, scout_int4, tmp_path):
    assert all(quantkit.check(scout_int4, engine).loads for engine in ("vllm", "sglang"))
    gptq = quantkit.export(scout_int4, tmp_path / "gptq", "gptq").output
    assert "only from compressed-tensors" in str(quantkit.check(gptq, "transformers").problems[0])
    # As another tool would write it, with quantized queries, keys and values.
    tensors, foreign = tensors_of(scout_int4), shutil.copytree(scout_int4, tmp_path / "foreign")
    for name in [
        name.removesuffix(".weight")
        for name in tensors
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
    ]:
        if name.startswith("language_model"):
            weight = round_to_nearest(as_tensor(tensors.pop(f"{name}.weight")), Scheme(4, 128))
            tensors |= {f"{name}.{key}": own for key, own in compressed_tensors.tensors(weight, None).items()}
    replace_tensors(foreign, tensors)
    assert quantkit.check(foreign).loads
    assert "would be garbage" in str(quantkit.check(foreign, "sglang").problems[0])
    with pytest.raises(QuantkitError, match="silently misread"):
        quantkit.export(foreign, tmp_path / "awq", "awq")
    with pytest.raises(QuantkitError, match="neither experts"):
        quantkit.quantize(scout, tmp_path / "out", method="autoround")


@pytest.mark.parametrize(
    "options", [{"skip": ["layers.0.feed_forward.experts.1.up_proj"]}, {"target_bits": 6}], ids=str
)
def test_a_blocks_experts_agree(scout, rows, tmp_path, options):
    quantkit.quantize(scout, tmp_path, calibration=rows, fisher=True, **options)
    packed = Checkpoint(tmp_path).contents.packed
    for block in range(2):
        names = [f"{MOE.format(block)}.experts.{e}.{leaf}_proj" for e in range(4) for leaf in ("gate", "up", "down")]
        assert len({packed[name].scheme if name in packed else None for name in names}) == 1
    assert np.isfinite(our_logits(tmp_path, TOKENS)).all()


def test_a_kill_among_the_experts_keeps_their_finished_shards(scout, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "EXPERTS_IN_A_SHARD", 2)
    quantkit.quantize(scout, tmp_path / "whole", calibration=rows)
    written, write = [], writer.write_shard

    def watch(path, tensors):
        written.append(path.name)
        if len(written) == 2:
            raise Killed
        write(path, tensors)

    monkeypatch.setattr(writer, "write_shard", watch)
    monkeypatch.setattr(shelf, "SHELF_BYTES", 0)
    with pytest.raises(Killed):
        quantkit.quantize(scout, tmp_path / "out", calibration=rows)
    quantkit.quantize(scout, tmp_path / "out", calibration=rows)
    assert written.count(written[0]) == 1
    assert contents_of(tmp_path / "out") == contents_of(tmp_path / "whole")


def test_experts_that_do_not_fit_are_read_from_their_files(scout_int4, monkeypatch):
    expected, read, weight = our_logits(scout_int4, TOKENS), [], Checkpoint.weight
    monkeypatch.setattr(cpu, "available_memory", lambda: 330_000)
    monkeypatch.setattr(Checkpoint, "weight", lambda self, name: read.append(name) or weight(self, name))
    model = quantkit.load(scout_int4)
    assert "experts paged" in model.runner.backend.kernel
    next(model.runner.score([5]))
    assert sum(".experts." in name for name in read) == 2 * 3
    assert np.array_equal(np.concatenate(list(model.runner.score(TOKENS))), expected)


def test_peak_memory_does_not_grow_with_the_number_of_experts(tmp_path):
    script = (
        "import sys, quantkit; from quantkit.machine import peak_memory; model, out, rows = sys.argv[1:];"
        "quantkit.quantize(model, out, calibration=rows, held_out_tokens=0); print(peak_memory())"
    )
    rows, peaks = write_lines(tmp_path / "rows.jsonl", [{"input_ids": random_tokens(512)}]), []
    sizes = LLAMA4 | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    for experts in (16, 128):
        model = make_model(
            tmp_path / str(experts), "llama4_text", torch.float32, **sizes | {"num_local_experts": experts}
        )
        command = [sys.executable, "-c", script, model, tmp_path / f"out-{experts}", rows]
        environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
        peaks.append(int(subprocess.run(command, env=environment, capture_output=True, check=True).stdout))
    assert peaks[1] - peaks[0] < 0.2 * (112 * 3 * 256 * 256 * 4)


def test_plan_knows_llama_4(monkeypatch):
    monkeypatch.setattr("quantkit.kernels.bandwidth.MOST_BYTES", 2**22)
    monkeypatch.setattr("quantkit.pipeline.rates.WIDTH", 512)
    fp8, int4 = (quantkit.plan("llama-4-maverick", own, context=430_000, gpu="H100") for own in ("fp8", "int4"))
    assert fp8.checkpoint_bytes == pytest.approx(406e9, rel=0.01)
    assert (fp8.kv_bytes, fp8.gpus["H100"]) == (430_000 * 192 * 1024, 8)
    assert int4.checkpoint_bytes == pytest.approx(214e9, rel=0.01)


def test_a_tokens_experts_give_the_same_bits_in_any_batch_on_any_number_of_threads(tmp_path):
    sizes = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
    model = make_model(tmp_path / "model", "qwen3_moe", **sizes)
    out = quantkit.quantize(model, tmp_path / "out", method="rtn", held_out_tokens=0).output
    session, tokens = quantkit.load(out, "cpu", threads=5).session(), random_tokens(150)
    assert np.array_equal([session.step(token) for token in tokens], our_logits(out, tokens, threads=1))
