import io
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.tiny import expanded, random_tokens, transformers_logits, write_lines

CONTRACT = {
    "quantize": "output format bits_per_weight calibration_tokens seconds resumed_blocks",
    "generate": "text finish_reason prompt_tokens new_tokens backend kernel first_token_s decode_tokens_per_s",
    "eval": "kl kl_by_position top1_agreement perplexity original_perplexity",
    "bench": "prefill_tokens_per_s decode_tokens_per_s load_s peak_memory_bytes",
    "export": "output format",
    "check": "loads kernel problems command",
    "plan": "checkpoint_bytes kv_bytes quantize_ram_bytes quantize_disk_bytes quantize_seconds generate_ram_bytes gpus",
    "backends": "backends",
    "recipes": "recipes",
}


@pytest.mark.parametrize("command", CONTRACT)
def test_each_command_prints_text_or_one_json_object(cli, command, tiny, int4, rows, tmp_path):
    arguments = {
        "quantize": [tiny, "-o", tmp_path, "--calibration", rows],
        "generate": [int4, "Hello", "--max-new-tokens", 5, "--ignore-eos"],
        "eval": [int4, "--against", tiny, "--samples", 1],
        "bench": [int4, "--seq-len", 20, "--max-new-tokens", 3],
        "export": [int4, "-o", tmp_path, "--format", "awq"],
        "check": [int4],
        "plan": [tiny],
    }.get(command, [])
    plain, as_json = cli(command, *arguments), cli(command, *arguments, "--json")
    assert (plain.status, as_json.status) == (0, 0), plain.err
    assert plain.out.strip()
    assert set(CONTRACT[command].split()) <= json.loads(as_json.out).keys()


def test_quantize_ends_with_the_size_the_bits_and_the_next_command(cli, tiny, tmp_path):
    out = cli("quantize", tiny, "-o", tmp_path / "my model", "--method", "rtn").out
    assert "MB" in out
    assert "bits per quantized weight" in out
    assert f"Next: quantkit generate '{tmp_path / 'my model'}'" in out


def test_generate_reads_stdin_and_keeps_statistics_off_stdout(cli, int4, monkeypatch):
    expected = json.loads(cli("generate", int4, "Héllo\nthere", "--max-new-tokens", 9, "--json").out)["text"]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeffHéllo\r\nthere\r\n".encode())))
    result = cli("generate", int4, "--max-new-tokens", 9)
    assert result.out == expected + "\n"
    assert "Backend: " in result.err
    assert "tokens/s" in result.err


def test_eval_agrees_with_transformers_and_gates(cli, tiny, int4, tmp_path):
    tokens = random_tokens(700, seed=99)
    p, q = (torch.tensor(transformers_logits(tiny, tokens, own)).log_softmax(-1) for own in (None, expanded(int4)))
    text = write_lines(tmp_path / "text.jsonl", [{"input_ids": tokens}])
    arguments = "eval", int4, "--against", tiny, "--text", text, "--backend", "reference", "--json"
    result, divergences = json.loads(cli(*arguments).out), (p.exp() * (p - q)).sum(-1)
    assert result["kl"] == pytest.approx(divergences.mean().item(), rel=1e-3)
    assert result["kl_by_position"][-1]["kl"] == pytest.approx(divergences[512:].mean().item(), rel=1e-3)
    assert result["top1_agreement"] == pytest.approx((p.argmax(-1) == q.argmax(-1)).float().mean().item(), abs=0.003)
    for key, own in (("original_perplexity", p), ("perplexity", q)):
        assert result[key] == pytest.approx(np.exp(-own[np.arange(699), tokens[1:]].mean().item()), rel=1e-4)
    assert [cli(*arguments, "--max-kl", result["kl"] * factor).status for factor in (1.1, 0.9)] == [0, 1]


def test_eval_says_when_calibration_saw_the_text(cli, tiny, int4, rows):
    assert "was calibrated on" in cli("eval", int4, "--against", tiny, "--text", rows).err


def test_a_mistake_gives_status_2_and_one_message(cli, tiny, int4, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for arguments in (
        ["generate", tmp_path / "absent", "Hi"],
        ["generate", int4, ""],
        ["generate", int4, "Hi", "--backend", "gpu"],
        ["generate", int4, "--prompts", tmp_path / "in.jsonl"],
        ["quantize", tiny, "-o", tmp_path / "out", "--calibration", tmp_path / "absent.txt"],
        ["quantize", tiny, "-o", tiny / "config.json" / "out", "--method", "rtn"],
        ["export", tiny, "-o", tmp_path / "out", "--format", "awq"],
        ["bench", int4, "--seq-len", 9000],
        ["generate", "~no-such-user/model", "Hi"],
        ["quantize", tiny, "-o", tmp_path / "out", "--calibration", ""],
        ["quantize", tiny, "-o", "", "--method", "rtn"],
        ["quantize", tiny, "-o", tmp_path / "out", "--dry-run", "--adapter", tmp_path / "absent"],
        ["quantize", tiny, "-o", tmp_path / "out", "--dry-run", "--device", "gpu"],
        ["quantize", tiny, "-o", tmp_path / "out", "--dry-run", "--target-bits", "nan"],
    ):
        result = cli(*arguments)
        assert (result.status, result.out) == (2, ""), arguments
        assert result.err.count("Error: ") == 1
        assert result.err.splitlines()[-1].startswith("Error: ")


def test_prompts_and_answers_may_be_named_from_the_home_folder(cli, int4, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    write_lines(tmp_path / "in.jsonl", [{"prompt": "Hi"}])
    assert cli("generate", int4, "--prompts=~/in.jsonl", "--output=~/out.jsonl", "--max-new-tokens", 2).status == 0
    assert json.loads((tmp_path / "out.jsonl").read_text(encoding="utf-8"))["prompt"] == "Hi"


def imports_of(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "quantkit", *map(str, arguments)]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip() for line in report.splitlines()}


def test_commands_import_only_what_they_need(tiny, int4, rows, tmp_path):
    assert not imports_of("--help") & {"numpy", "rich", "torch"}
    assert not imports_of("generate", int4, "Hi", "--max-new-tokens", 1) & {"torch", "transformers", "huggingface_hub"}
    assert not imports_of("export", int4, "-o", tmp_path / "a", "--format", "awq") & {"torch", "numba"}
    assert {"torch"} == imports_of("quantize", tiny, "-o", tmp_path / "b", "--calibration", rows) & {
        "torch",
        "datasets",
        "auto_round",
    }
