import shlex

import numpy as np
import pytest

import quantkit
from quantkit import QuantkitError
from tests import foreign
from tests.test_foreign import GPTQ
from tests.tiny import edit_json, make_model, replace_tensors, tensors_of


def test_a_good_checkpoint_gets_its_kernel_and_a_quoted_command(tmp_path):
    model, out = make_model(tmp_path / "model", num_key_value_heads=4), tmp_path / "my $model"
    quantkit.quantize(model, out, method="rtn", group_size=64)
    verdict = quantkit.check(out, tp=2)
    assert verdict.kernel == "Machete on Hopper, Marlin on other GPUs"
    assert shlex.split(verdict.command) == ["vllm", "serve", str(out), "--tensor-parallel-size", "2"]
    assert "sglang.launch_server" in quantkit.check(out, "sglang").command


@pytest.mark.parametrize(
    ("tp", "cause", "remedy"),
    [(3, "3 ranks cannot share 4 attention heads", "--tp 1, 2, 4"), (4, "cuts a group of 64", "--group-size 32")],
)
def test_a_bad_tensor_parallel_size_gets_a_remedy(int4, tp, cause, remedy):
    (problem,) = quantkit.check(int4, tp=tp).problems
    assert cause in problem.cause
    assert remedy in problem.remedy


def test_asymmetric_gptq_is_flagged_up_front_and_the_remedy_works(tiny, tmp_path, caplog):
    quantkit.quantize(tiny, tmp_path / "a", method="rtn", symmetric=False, format="gptq")
    assert "vLLM refuses asymmetric GPTQ" in caplog.text
    assert "--format compressed-tensors" in quantkit.check(tmp_path / "a").problems[0].remedy
    quantkit.export(tmp_path / "a", tmp_path / "b", "compressed-tensors")
    assert quantkit.check(tmp_path / "b").loads


def test_act_order_loads_on_sglang_and_not_on_vllm(tiny, tmp_path):
    foreign.write(tiny, tmp_path / "a", foreign.gptq(shuffled=True), GPTQ | {"desc_act": True})
    assert [quantkit.check(tmp_path / "a", engine).loads for engine in ("sglang", "vllm")] == [True, False]


def test_a_partly_quantized_fused_layer_is_flagged(tiny, tmp_path):
    foreign.write(tiny, tmp_path / "a", foreign.gptq(), GPTQ, only="v_proj")
    assert "fuses q_proj, k_proj, v_proj" in quantkit.check(tmp_path / "a").problems[0].cause


def test_a_nan_scale_fails_with_status_1(cli, int4, copy_of):
    folder, tensors = copy_of(int4), tensors_of(int4)
    tensors["model.layers.1.mlp.down_proj.scales"][1, 2] = np.nan
    replace_tensors(folder, tensors)
    result = cli("check", folder)
    assert result.status == 1
    assert "model.layers.1.mlp.down_proj.scales holds NaN" in result.out


@pytest.mark.parametrize("layer", ["model.layers.1.mlp.up_proj", "model.layers.0.input_layernorm", "model.norm"])
def test_a_missing_layer_is_found(int4, copy_of, layer):
    folder = copy_of(int4)
    replace_tensors(folder, {name: own for name, own in tensors_of(int4).items() if layer not in name})
    with pytest.raises(QuantkitError, match=f"lacks .*{layer}"):
        quantkit.check(folder)


@pytest.mark.parametrize("heads", [2**40, "x"])
def test_an_unknown_familys_head_count_is_not_trusted(int4, copy_of, cli, heads):
    edit_json((model := copy_of(int4)) / "config.json", model_type="new", num_attention_heads=heads)
    assert cli("check", model, "--tp", 3).status == (2 if heads == "x" else 1)


def test_a_tensors_name_cannot_send_commands_to_the_terminal(int4, copy_of, cli):
    edit_json((model := copy_of(int4)) / "config.json", model_type="new")
    tensors = {name.replace("layers.0", "\x1b[2J"): own for name, own in tensors_of(int4).items()}
    tensors["model.\x1b[2J.mlp.up_proj.scales"][0] = np.nan
    replace_tensors(model, tensors)
    assert "- model.[2J.mlp.up_proj.scales holds NaN" in cli("check", model).out
