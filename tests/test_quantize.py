import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoConfig

import quantkit
from quantkit import QuantkitError
from quantkit.formats.checkpoint import Checkpoint
from quantkit.pipeline import rounding, run, shelf, streams
from tests.tiny import (
    TEXT,
    contents_of,
    edit_json,
    expanded,
    make_model,
    our_logits,
    random_tokens,
    read_json,
    replace_tensors,
    tensors_of,
    write_json,
    write_lines,
)


def kl(checkpoint, original, tmp_path):
    text = write_lines(tmp_path / "scored.jsonl", [{"input_ids": random_tokens(256, seed)} for seed in (100, 101)])
    return quantkit.evaluate(checkpoint, original, text=text, backend="reference", replies=0).kl


def test_the_default_is_symmetric_int4_gptq_with_ordered_groups(tiny, rows, tmp_path):
    result = quantkit.quantize(tiny, tmp_path, calibration=rows)
    assert (result.format, result.calibration_tokens, result.resumed_blocks) == ("gptq", 2048, 0)
    settings = read_json(tmp_path / "config.json")["quantization_config"]
    assert settings == read_json(tmp_path / "quantize_config.json")
    assert [settings[key] for key in ("bits", "group_size", "sym", "desc_act")] == [4, 128, True, False]
    tensors, name = tensors_of(tmp_path), "model.layers.1.mlp.down_proj"
    assert tensors[f"{name}.g_idx"].tolist() == [0] * 128 + [1] * 128
    assert (tensors[f"{name}.qzeros"] == 0x77777777).all()
    stored = sum(tensor.nbytes for key, tensor in tensors.items() if "_proj." in key)
    assert result.bits_per_weight == 8 * stored / sum(matrix.size for matrix in expanded(tmp_path).values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_correction_lowers_the_kl_in_either_compute_dtype(tmp_path, monkeypatch, dtype):
    rows = write_lines(tmp_path / "rows.jsonl", [{"input_ids": random_tokens(128, seed)} for seed in range(1, 65)])
    monkeypatch.setattr(run, "compute_dtype", lambda: dtype)
    model = make_model(tmp_path / "model", num_hidden_layers=8, initializer_range=0.02)
    unseen = [{"input_ids": random_tokens(128, seed)} for seed in range(9000, 9008)]
    text, kls = write_lines(tmp_path / "text.jsonl", unseen), []
    for correction in (0.5, 0):
        quantkit.quantize(model, tmp_path / "out", calibration=rows, correction=correction, held_out_tokens=0)
        kls.append(quantkit.evaluate(tmp_path / "out", model, text=text, replies=0).kl)
    assert kls[0] < 0.8 * kls[1]


def test_the_closing_kl_of_int8_is_not_that_of_bfloat16(tiny, tmp_path, monkeypatch):
    kls = []
    for dtype in (torch.float32, torch.bfloat16):
        monkeypatch.setattr(run, "compute_dtype", lambda dtype=dtype: dtype)
        kls.append(quantkit.quantize(tiny, tmp_path / str(dtype), "int8", held_out_tokens=128).held_out["kl"])
    assert kls[1] == pytest.approx(kls[0], rel=0.01)


@pytest.mark.parametrize(("recipe", "most"), [("int8", 1e-3), ("w8a8", 2e-3), ("fp8", 2e-2)])
def test_the_8_bit_recipes_stay_close(tiny, rows, tmp_path, recipe, most):
    result = quantkit.quantize(tiny, tmp_path / "out", recipe, calibration=rows)
    assert result.format == ("gptq" if recipe == "int8" else "compressed-tensors")
    assert 0 < kl(tmp_path / "out", tiny, tmp_path) < most


def test_the_card_reports_the_kl_of_the_files_on_disk(tiny, int4):
    quality = read_json(int4 / "quantkit.json")["quality"]
    measured = quantkit.evaluate(int4, tiny, backend="reference", seq_len=256, samples=4, replies=0)
    assert quality["tokens"] == measured.tokens
    assert quality["kl"] == pytest.approx(measured.kl, rel=0.05)
    assert f"{quality['kl']:.4f}" in (int4 / "README.md").read_text(encoding="utf-8")


def test_one_repeated_token_gives_finite_weights(tiny, tmp_path):
    quantkit.quantize(tiny, tmp_path / "out", calibration=write_lines(tmp_path / "a.jsonl", [{"input_ids": [7] * 64}]))
    assert np.isfinite(our_logits(tmp_path / "out", random_tokens(20))).all()


def test_a_layer_that_sees_only_zeros_falls_back_and_is_named(tiny, rows, copy_of, tmp_path):
    model, tensors = copy_of(tiny), tensors_of(tiny)
    tensors["model.layers.0.mlp.up_proj.weight"][:] = 0
    tensors["model.layers.1.input_layernorm.weight"][5] = 0
    replace_tensors(model, tensors)
    assert quantkit.quantize(model, tmp_path / "out", calibration=rows).fallbacks == ["model.layers.0.mlp.down_proj"]
    assert np.isfinite(our_logits(tmp_path / "out", random_tokens(20))).all()


def test_a_nan_weight_is_named_and_leaves_nothing(tiny, rows, copy_of, tmp_path):
    model, tensors = copy_of(tiny), tensors_of(tiny)
    tensors["model.layers.1.mlp.up_proj.weight"][3, 4] = np.nan
    replace_tensors(model, tensors)
    with pytest.raises(QuantkitError, match=r"model.layers.1.mlp.up_proj.weight .*NaN"):
        quantkit.quantize(model, tmp_path / "out", calibration=rows)
    assert not (tmp_path / "out").exists()


def test_uneven_rows_give_the_same_statistics_in_any_batch(tiny, tmp_path, monkeypatch):
    rows = write_lines(tmp_path / "a.jsonl", [{"input_ids": random_tokens(n, n)} for n in (5, 90, 33, 200)])
    hessians, solve = [], rounding.solve
    monkeypatch.setattr(run, "compute_dtype", lambda: torch.float32)
    monkeypatch.setattr(
        rounding, "solve", lambda W, given, *rest: hessians.append(given.hessian.clone()) or solve(W, given, *rest)
    )
    for tokens in (1, 1024):
        monkeypatch.setattr(streams, "CHUNK_TOKENS", tokens)
        quantkit.quantize(tiny, tmp_path / "out", calibration=rows, skip=["q_proj"], held_out_tokens=0)
    first, second = hessians[0], hessians[len(hessians) // 2]  # of o_proj, so attention has run
    torch.testing.assert_close(first, second, rtol=1e-3, atol=1e-5 * first.max())


def test_activations_in_files_give_the_same_bytes_as_in_memory(tiny, rows, int4, tmp_path, monkeypatch):
    monkeypatch.setattr(shelf, "SHELF_BYTES", 0)
    quantkit.quantize(tiny, tmp_path, calibration=rows, group_size=64)
    assert contents_of(tmp_path) == contents_of(int4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 256}, "Groups of 256 do not divide the 128 inputs .* fit: 128, 64, 32, -1"),
        ({"group_size": 128, "tp": 2}, "cuts a group of 128.*--group-size 64"),
        ({"group_size": 8}, "groups of 32, 64 or 128"),
        ({"tp": 3}, "3 ranks|over 3 ranks"),
        ({"skip": ["lm_heda"]}, "matches no linear"),
        ({"skip": ["*"]}, "nothing is left"),
        ({"bits": 8, "format": "awq"}, "4-bit weights only.*--format gptq"),
        ({"recipe": "w8a8", "format": "gptq"}, "compressed-tensors"),
        ({"device": "tpu"}, "Unknown device"),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(tiny, tmp_path, options, message):
    with pytest.raises(QuantkitError, match=message):
        quantkit.quantize(tiny, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_the_default_group_fits_each_rank(tmp_path):
    model = make_model(tmp_path / "model", intermediate_size=384, head_dim=64)
    assert quantkit.quantize(model, tmp_path / "one", method="rtn").scheme == "int4, group 128"
    assert quantkit.quantize(model, tmp_path / "two", method="rtn", tp=2).scheme == "int4, group 64"
    assert not quantkit.check(tmp_path / "one", tp=2).loads
    assert quantkit.check(tmp_path / "two", tp=2).loads


def test_skipping_one_of_a_fused_group_skips_it_all(tiny, rows, tmp_path):
    quantkit.quantize(tiny, tmp_path, calibration=rows, skip=["layers.1.self_attn.k_proj", "down_proj"])
    attention = [f"model.layers.1.self_attn.{name}_proj" for name in "kqv"]
    assert Checkpoint(tmp_path).contents.skipped == [
        "model.layers.0.mlp.down_proj",
        "model.layers.1.mlp.down_proj",
        *attention,
    ]
    assert np.array_equal(tensors_of(tmp_path)[f"{attention[0]}.weight"], tensors_of(tiny)[f"{attention[0]}.weight"])


def test_a_quantized_model_is_not_rounded_again(int4, tmp_path):
    with pytest.raises(QuantkitError, match="already quantized"):
        quantkit.quantize(int4, tmp_path)


@pytest.mark.parametrize("kept", [["lm_head"], ["lm_head", "model.embed_tokens"]])
def test_a_tied_head_is_stored_once(tmp_path, kept):
    model = make_model(tmp_path / "model", tie_word_embeddings=True)
    tensors = tensors_of(model)
    embedding = tensors.pop("model.embed_tokens.weight")
    replace_tensors(model, tensors | {f"{name}.weight": embedding for name in kept})
    quantkit.quantize(model, tmp_path / "out", method="rtn")
    assert "lm_head.weight" not in tensors_of(tmp_path / "out")


def test_companion_files_and_config_keys_survive_and_nothing_private_leaks(tiny, copy_of, tmp_path):
    model, out = copy_of(tiny), tmp_path / "out"
    kept = ["LICENSE.txt", "Notice", "USE_POLICY.md", "preprocessor_config.json", "chat_template.jinja"]
    for name in [*kept, "optimizer.pt"]:
        (model / name).write_bytes(b"{}\r\n")
    (model / "README.md").write_text("---\nlicense: llama3.3\n---\nThe original's card", encoding="utf-8")
    edit_json(model / "config.json", _name_or_path=str(tmp_path / "base"), custom={"a": [1]})
    (tmp_path / "secret.txt").write_text(TEXT * 20, encoding="utf-8")
    quantkit.quantize(model, out, calibration=tmp_path / "secret.txt")
    before, after = contents_of(model), contents_of(out)
    for name in [*kept, "tokenizer.json", "tokenizer_config.json", "generation_config.json"]:
        assert after[name] == before[name]
    assert "optimizer.pt" not in after
    assert (read_json(model / "config.json") | {"_name_or_path": "base"}).items() <= read_json(
        out / "config.json"
    ).items()
    assert b"license: llama3.3" in after["README.md"]
    for private in (str(tmp_path), "secret", "herons moved"):
        assert not [name for name, data in after.items() if private.encode() in data]


def test_an_older_reader_gets_the_same_rope(tiny, copy_of, tmp_path):
    model, rope = copy_of(tiny), {"rope_type": "linear", "rope_theta": 5e5, "factor": 2.0}
    config = {key: value for key, value in read_json(model / "config.json").items() if not key.startswith("rope")}
    write_json(model / "config.json", config | {"rope_parameters": rope})
    quantkit.quantize(model, tmp_path / "out", method="rtn")
    config = read_json(tmp_path / "out" / "config.json")
    assert (config["rope_theta"], config["rope_scaling"]["factor"], config["torch_dtype"]) == (5e5, 2.0, "bfloat16")


def test_gemma_3s_two_ropes_reach_an_older_reader_and_a_newer_one(tmp_path):
    full = {"rope_type": "linear", "factor": 8.0, "rope_theta": 2e6}
    ropes = {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": 3e4}}
    model = make_model(tmp_path / "model", "gemma3_text", head_dim=32, rope_parameters=ropes)
    quantkit.quantize(model, tmp_path / "out", method="rtn")
    config = read_json(tmp_path / "out" / "config.json")
    assert (config["rope_theta"], config["rope_scaling"], config["rope_local_base_freq"]) == (2e6, full, 3e4)
    assert AutoConfig.from_pretrained(tmp_path / "out").rope_parameters == ropes


def test_peak_memory_does_not_grow_with_depth(tmp_path):
    script = (
        "import sys, quantkit; from quantkit.machine import peak_memory; model, out, rows = sys.argv[1:];"
        "quantkit.quantize(model, out, calibration=rows, held_out_tokens=0); print(peak_memory())"
    )
    rows, peaks = write_lines(tmp_path / "rows.jsonl", [{"input_ids": random_tokens(64)}]), []
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # or the allocator's luck moves the peak by 20 MB
    for blocks in (4, 32):
        model = make_model(tmp_path / str(blocks), hidden_size=512, intermediate_size=1024, num_hidden_layers=blocks)
        command = [sys.executable, "-c", script, model, tmp_path / f"out-{blocks}", rows]
        peaks.append(int(subprocess.run(command, env=environment, capture_output=True, check=True).stdout))
    added_weights = 28 * 2 * 2_359_296  # bytes
    assert peaks[1] - peaks[0] < 0.3 * added_weights


def test_named_templates_and_tokenizer_code_are_copied_on_every_run(tiny, copy_of, tmp_path):
    model, names = copy_of(tiny), ["additional_chat_templates/tool_use.jinja", "own_tokenizer.py"]
    (model / "additional_chat_templates").mkdir()
    edit_json(model / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own_tokenizer.Fast"]})
    for text in ("first", "second"):
        for name in names:
            (model / name).write_text(text, encoding="utf-8")
        quantkit.quantize(model, tmp_path / "out", method="rtn")
        assert [(tmp_path / "out" / name).read_text(encoding="utf-8") for name in names] == [text, text]


def test_rope_scaling_added_by_hand_is_kept_as_it_is_and_keeps_the_theta(tmp_path):
    rope, scaling, tokens = (
        {"rope_type": "default", "rope_theta": 1e6},
        {"rope_type": "linear", "factor": 2.0},
        random_tokens(99),
    )
    expected = our_logits(make_model(tmp_path / "meant", rope_parameters=rope | scaling), tokens)
    edit_json((model := make_model(tmp_path / "model", rope_parameters=rope)) / "config.json", rope_scaling=scaling)
    for backend in ("cpu", "reference"):
        np.testing.assert_allclose(our_logits(model, tokens, backend), expected, atol=1e-3)
    quantkit.quantize(model, tmp_path / "out", method="rtn")
    config = read_json(tmp_path / "out" / "config.json")
    assert (config["rope_scaling"], config["rope_theta"]) == (scaling, 1e6)


def test_a_merged_fine_tune_may_keep_its_bases_quantization_config(tiny, copy_of, tmp_path):
    edit_json((model := copy_of(tiny)) / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    assert not quantkit.check(model).loads
    assert quantkit.check(quantkit.quantize(model, tmp_path / "out", method="rtn").output).loads
