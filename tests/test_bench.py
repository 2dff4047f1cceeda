import json
import shutil

import numpy as np
import pytest

import quantkit
from quantkit import QuantkitError
from quantkit.backends.modular import ModularBackend
from quantkit.kernels import onednn
from quantkit.kernels.program import Workers
from tests.tiny import make_model, our_logits, random_tokens, relative_error

SHORT = "--matrix", "--seq-len", 70, "--max-new-tokens", 6


def cases(result):
    return [(own["work"], own["mode"], own["cache"]) for own in json.loads(result.out)["matrix"]]


def test_the_matrix_has_eight_cases_that_agree(cli, int4):
    result = cli("bench", int4, *SHORT, "--check-correctness", "--json")
    matrix = json.loads(result.out)["matrix"]
    assert (result.status, len(set(cases(result)))) == (0, 8)
    assert all(own["correct"] and ("fused" in own["kernel"]) == (own["mode"] == "compiled") for own in matrix)
    assert sum(own["bandwidth_share"] is not None for own in matrix) == 2
    assert "of memory bandwidth" in cli("bench", int4, *SHORT).out


def test_each_kind_of_case_can_be_skipped(cli, int4):
    flags = "--skip", "eager", "--skip", "first-token", "--skip", "no-kv-cache"
    assert cases(cli("bench", int4, *SHORT, *flags, "--json")) == [("sequence", "compiled", "kv-cache")]
    assert "leaves nothing" in cli("bench", int4, *SHORT, *flags, "--skip", "compiled").err
    assert "Did you mean eager" in cli("bench", int4, *SHORT, "--skip", "eagre").err
    with pytest.raises(QuantkitError, match="--matrix"):
        quantkit.bench(int4, check_correctness=True)


def test_wrong_tokens_fail_the_check(cli, int4, monkeypatch):
    step = ModularBackend.step
    monkeypatch.setattr(ModularBackend, "step", lambda *arguments: np.roll(step(*arguments), 1, 1))
    assert cli("bench", int4, *SHORT, "--check-correctness").status == 1


@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler")
def test_torch_compile_gives_the_same_tokens(int4):
    options = {"seq_len": 8, "max_new_tokens": 3, "skip": ["no-kv-cache"], "check_correctness": True}
    matrix = quantkit.bench(int4, matrix=True, compile_mode="default", **options).matrix
    assert [("torch.compile" in own.kernel, own.correct) for own in matrix[::2]] == [(True, True), (False, True)]


@pytest.mark.parametrize("options", [{}, {"bits": 8, "group_size": -1}, {"symmetric": False, "skip": ["down_proj"]}])
def test_long_steps_through_onednn_match_the_reference(tmp_path, monkeypatch, options):
    model = make_model(tmp_path / "model", hidden_size=96, head_dim=24, intermediate_size=352, mlp_bias=True)
    out, tokens = quantkit.quantize(model, tmp_path / "out", method="rtn", **options).output, random_tokens(530)
    plain = our_logits(out, tokens)
    monkeypatch.setattr(onednn, "is_worthwhile", lambda rows, *_: rows > 100)
    logits = our_logits(out, tokens)
    assert not np.array_equal(logits, plain)
    assert relative_error(logits, our_logits(out, tokens, "reference")) < 0.025


@pytest.mark.parametrize(("seconds", "expected"), [([2, 1], True), ([2, 1.9], False)])
def test_onednn_is_chosen_once_and_only_for_a_clear_win(tmp_path, monkeypatch, seconds, expected):
    monkeypatch.setattr(onednn, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(onednn, "cpu_features", lambda: {"amx-bf16"})
    race, times = onednn._seconds, list(seconds)
    monkeypatch.setattr(onednn, "_seconds", lambda builder: race(builder, 128) and times.pop(0))
    assert not onednn.is_worthwhile(512, 10**8, Workers(2))
    assert [onednn.is_worthwhile(512, 10**10, Workers(2)) for _ in range(2)] == [expected] * 2
