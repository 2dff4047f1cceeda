import numpy as np
import pytest

import quantkit
from quantkit import QuantkitError
from quantkit.workflows import passes
from tests.test_quantize import kl
from tests.tiny import contents_of, expanded, replace_tensors, tensors_of

SHORT = {"recipe": "int4-best", "samples": 4, "seq_len": 128, "extra_samples": 24, "held_out_tokens": 1024}


def test_the_second_pass_adds_rows_that_the_model_wrote_and_does_better(tiny, tmp_path):
    best = quantkit.quantize(tiny, tmp_path / "best", **SHORT)
    plain = quantkit.quantize(tiny, tmp_path / "plain", samples=4, seq_len=128)
    assert best.calibration_tokens == plain.calibration_tokens + 24 * 128
    assert kl(tmp_path / "best", tiny, tmp_path) < kl(tmp_path / "plain", tiny, tmp_path)
    assert contents_of(tmp_path / "best").keys() == contents_of(tmp_path / "plain").keys()


def test_a_worse_second_pass_is_thrown_away(tiny, tmp_path, monkeypatch):
    plain = quantkit.quantize(tiny, tmp_path / "plain", samples=4, seq_len=128)
    monkeypatch.setattr(passes, "continue_rows", lambda *_: [[7] * 128] * 200)
    best = quantkit.quantize(tiny, tmp_path / "best", **SHORT)
    assert (best.held_out, best.calibration_tokens) == (plain.held_out, plain.calibration_tokens)
    for name, matrix in expanded(tmp_path / "plain").items():
        assert np.array_equal(expanded(tmp_path / "best")[name], matrix)


def test_an_interrupted_second_pass_resumes_to_the_same_bytes(tiny, tmp_path):
    labels = []

    def interrupt(label, done, total):
        labels.append(label)
        if (label, done) == ("Quantizing", 1) and "Weighing the layers" in labels:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantkit.quantize(tiny, tmp_path / "resumed", progress=interrupt, **SHORT)
    assert quantkit.quantize(tiny, tmp_path / "resumed", **SHORT).resumed_blocks == 3
    quantkit.quantize(tiny, tmp_path / "whole", **SHORT)
    assert contents_of(tmp_path / "resumed") == contents_of(tmp_path / "whole")


def test_rescaling_helps_where_channels_differ_in_size(tiny, rows, copy_of, tmp_path):
    model, tensors = copy_of(tiny), tensors_of(tiny)
    for block in range(2):
        up, down = (tensors[f"model.layers.{block}.mlp.{name}_proj.weight"] for name in ("up", "down"))
        up[::16] /= np.array(8, up.dtype)
        down[:, ::16] *= np.array(8, up.dtype)
    replace_tensors(model, tensors)
    for rescale in (False, True):
        quantkit.quantize(model, tmp_path / str(rescale), calibration=rows, rescale=rescale)
    assert kl(tmp_path / "True", model, tmp_path) < 0.7 * kl(tmp_path / "False", model, tmp_path)


def test_it_needs_something_to_compare_on(tiny, tmp_path):
    with pytest.raises(QuantkitError, match="needs held_out_tokens"):
        quantkit.quantize(tiny, tmp_path, **SHORT | {"held_out_tokens": 0})
