"""Two gloo processes on this machine, against one."""

import json
import os
import subprocess
import sys

import pytest

import quantkit
from tests.tiny import expanded, make_model, read_json


def torchrun(*arguments):
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    command = [sys.executable, *launcher, "--local-addr=127.0.0.1", "-m", "quantkit", *map(str, arguments), "--json"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | loopback, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_quantize_shares_the_rows_and_the_solves(tiny, rows, tmp_path):
    result = torchrun("quantize", tiny, "-o", tmp_path / "two", "--calibration", rows)
    alone = quantkit.quantize(tiny, tmp_path / "one", calibration=rows)
    assert result["calibration_tokens"] == alone.calibration_tokens
    assert result["held_out"]["kl"] == pytest.approx(alone.held_out["kl"], rel=0.1)
    # Sums in another order flip a near tie now and then, and later linears make up for that.
    name = "model.layers.0.self_attn.v_proj"
    assert (expanded(tmp_path / "two")[name] == expanded(tmp_path / "one")[name]).mean() > 0.9
    assert read_json(tmp_path / "two" / "config.json") == read_json(tmp_path / "one" / "config.json")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["one", "two"]


def test_generate_and_bench_run_tensor_parallel(tmp_path):
    model = make_model(tmp_path / "model", "qwen2", vocab_size=323)
    out = quantkit.quantize(model, tmp_path / "out", "int8").output
    options = {"max_new_tokens": 24, "ignore_eos": True}
    result = torchrun("generate", out, "The tide came in", "--max-new-tokens", 24, "--ignore-eos")
    assert result["text"] == quantkit.load(out).generate("The tide came in", **options).text
    assert "over 2 processes" in result["kernel"]
    timed = torchrun("bench", out, "--backend", "reference", "--seq-len", 600, "--max-new-tokens", 2)
    assert timed["kernel"] == "torch float32, over 2 processes"
