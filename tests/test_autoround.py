"""Importing auto-round patches transformers for the whole process, so it runs in one of its own."""

import json
import subprocess
import sys

import pytest

import quantkit
from tests.test_quantize import kl
from tests.tiny import make_model, random_tokens, write_lines


@pytest.mark.parametrize(("family", "flags"), [("llama", []), ("gpt2", ["--asymmetric", "--skip", "h.1.mlp.c_fc"])])
def test_autoround_tunes_the_blocks_quietly(tmp_path, family, flags):
    model = make_model(tmp_path / "model", family)
    rows = write_lines(tmp_path / "rows.jsonl", [{"input_ids": random_tokens(64 - seed, seed)} for seed in range(24)])
    (recipe := tmp_path / "short.yaml").write_text("method: autoround\niterations: 60", encoding="utf-8")
    arguments = "quantize", model, "-o", tmp_path / "tuned", "--recipe", recipe, "--calibration", rows, "--json"
    done = subprocess.run([sys.executable, "-m", "quantkit", *arguments, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["format"] == "gptq"
    assert all(
        line.startswith(("Calibrating", "The first", "Quantizing", "transformers will"))
        for line in done.stderr.splitlines()
    ), done.stderr
    quantkit.quantize(model, tmp_path / "plain", method="rtn", symmetric=not flags, skip=flags[2:])
    assert kl(tmp_path / "tuned", model, tmp_path) < 0.9 * kl(tmp_path / "plain", model, tmp_path)
