import numpy as np
import pytest

import quantkit
from quantkit import QuantkitError
from quantkit.formats.checkpoint import Checkpoint
from quantkit.workflows.budget import allocate
from tests.test_quantize import kl
from tests.tiny import make_model, replace_tensors, tensors_of


def test_bytes_go_where_they_save_most():
    costs, sizes = [[10, 9, 0], [4, 1, 0.9], [1, 0.9, 0]], [[10, 11, 20]] * 3
    assert allocate(costs, sizes, 30) == [0, 0, 0]
    assert allocate(costs, sizes, 31) == [0, 1, 0]
    assert allocate(costs, sizes, 41) == [2, 1, 0]


def test_the_target_is_met_fused_layers_agree_and_the_kl_falls(rows, tmp_path):
    model = make_model(tmp_path / "model", num_hidden_layers=4)
    result = quantkit.quantize(model, tmp_path / "mixed", calibration=rows, target_bits=5)
    quantkit.quantize(model, tmp_path / "plain", calibration=rows)
    assert (result.format, result.bits_per_weight) == ("compressed-tensors", pytest.approx(5, rel=0.01))
    assert {scheme.bits for scheme in Checkpoint(tmp_path / "mixed").contents.schemes} == {4, 8}
    assert all(quantkit.check(tmp_path / "mixed", engine).loads for engine in ("vllm", "transformers"))
    assert kl(tmp_path / "mixed", model, tmp_path) < 0.7 * kl(tmp_path / "plain", model, tmp_path)


def test_the_layer_that_matters_gets_8_bits(tiny, rows, copy_of, tmp_path):
    model, tensors, name = copy_of(tiny), tensors_of(tiny), "model.layers.1.mlp.down_proj"
    tensors["model.layers.0.mlp.down_proj.weight"] *= np.array(1 / 64, tensors[f"{name}.weight"].dtype)
    replace_tensors(model, tensors)
    quantkit.quantize(model, tmp_path / "out", calibration=rows, target_bits=5, skip=["self_attn"])
    packed = Checkpoint(tmp_path / "out").contents.packed
    assert [own for own in packed if packed[own].scheme.bits == 8] == [name]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"target_bits": 4.05}, "from 4.1. to 8.1."), ({"target_bits": 5, "format": "awq"}, "4-bit weights only")],
)
def test_a_target_out_of_reach_is_refused(tiny, rows, tmp_path, options, message):
    with pytest.raises(QuantkitError, match=message):
        quantkit.quantize(tiny, tmp_path / "out", calibration=rows, **options)
