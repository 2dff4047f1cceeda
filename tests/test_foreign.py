"""Other tools' checkpoints, in each spelling that is found in the wild."""

import numpy as np
import pytest

import quantkit
from quantkit import QuantkitError
from quantkit.formats.checkpoint import Checkpoint
from tests import foreign
from tests.foreign import awq, fp8, gptq, int8, packed
from tests.tiny import (
    expanded,
    our_logits,
    random_tokens,
    relative_error,
    replace_tensors,
    tensors_of,
    transformers_logits,
    write_json,
)

EARLY = {"bits": 4, "group_size": 64, "desc_act": False, "sym": True, "damp_percent": 0.01, "true_sequential": True}
GPTQ = EARLY | {"quant_method": "gptq"}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
OLD_AWQ = {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}
ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 64, "sym": True, "data_type": "int", "iters": 0}
INTEL = ROUND | {
    "quant_method": "intel/auto-round",
    "backend": "auto_round:gptq:exllamav2",
    "scale_dtype": "torch.float16",
}
TOKEN = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True, "symmetric": True, "observer": None}
SIDECAR = {"place": "quantize_config.json"}


def compressed(storage="pack-quantized", inputs=None, **weights):
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 64} | weights
    group = {"format": storage, "targets": ["Linear"], "input_activations": inputs, "weights": weights}
    return {
        "quant_method": "compressed-tensors",
        "format": storage,
        "quantization_status": "compressed",
        "kv_cache_scheme": None,
        "sparsity_config": {},
        "transform_config": {},
        "ignore": ["lm_head", "re:^mtp.*"],
        "config_groups": {"group_0": group},
    }


# The tensors, the config, how the files are laid out, and whether vLLM and transformers load the result.
CASES = {
    "early GPTQ": (
        gptq(zero_bias=True, g_idx=False),
        EARLY,
        SIDECAR | {"file": "a-4bit.no-act.order.safetensors"},
        False,
        False,
    ),
    "3-bit act-order": (gptq(bits=3, shuffled=True), EARLY | {"bits": 3, "desc_act": True}, SIDECAR, False, False),
    "8-bit per channel": (
        gptq(bits=8, group=-1),
        GPTQ | {"bits": 8, "group_size": -1, "desc_act": True},
        {},
        True,
        True,
    ),
    "2-bit": (gptq(bits=2), GPTQ | {"bits": 2}, {}, False, True),
    "act-order": (gptq(shuffled=True), GPTQ | {"desc_act": True}, {}, False, True),
    "undeclared act-order": (gptq(shuffled=True), GPTQ | {"desc_act": 0}, {}, False, True),
    "optimum": (
        gptq(),
        GPTQ | {"exllama_config": {"version": 1}, "modules_in_block_to_quantize": None},
        {},
        True,
        True,
    ),
    "asymmetric v1": (gptq(symmetric=False), GPTQ | {"sym": False}, {}, False, False),
    "gptqmodel v1": (
        gptq("borrowing", symmetric=False),
        GPTQ | {"sym": False, "meta": {"quantizer": ["gptqmodel:6.0.3"]}},
        {},
        False,
        True,
    ),
    "v2": (
        gptq(2, symmetric=False),
        GPTQ | {"sym": False, "format": "gptq_v2", "dataset": ["private"]},
        {},
        False,
        True,
    ),
    "v2 under a v1 config": (
        gptq(2),
        GPTQ | {"dynamic": {"lm_head": {}, "-:.*attn.*": {}}},
        {"only": ".mlp."},
        True,
        False,
    ),
    "wrong bits in the config": (gptq(bits=8), GPTQ, {}, False, False),
    "old AWQ": (awq(), OLD_AWQ, {"place": "quant_config.json"}, False, False),
    "AWQ with bf16 scales": (awq(dtype=foreign.BFLOAT16), AWQ | {"modules_to_not_convert": None}, {}, True, True),
    "intel/auto-round": (gptq(g_idx=False), INTEL, {}, False, False),
    "intel/auto-round asymmetric": (
        gptq(2, False, symmetric=False),
        INTEL | {"sym": False, "backend": "auto_round:exllamav2"},
        {"place": "quantization_config.json"},
        False,
        False,
    ),
    "auto-round": (gptq(g_idx=False), ROUND | {"packing_format": "auto_round:auto_gptq"}, {}, True, True),
    "auto-round AWQ": (awq(), ROUND | {"sym": False, "packing_format": "auto_round:auto_awq"}, {}, True, True),
    "auto-round gptqmodel": (
        gptq(2, symmetric=False),
        ROUND | {"sym": False, "packing_format": "auto_round:gptqmodel"},
        {},
        False,
        True,
    ),
    "compressed-tensors": (packed(), compressed(actorder="static"), {}, True, True),
    "asymmetric compressed-tensors": (packed(symmetric=False), compressed(symmetric=False), {}, True, True),
    "actorder group": (packed(shuffled=True), compressed(actorder="group"), {}, False, False),
    "under text_config": (
        packed(8, group=-1),
        compressed(num_bits=8, strategy="channel", group_size=None),
        {"place": "text_config"},
        True,
        True,
    ),
    "sparseml": (packed(), compressed() | {"quant_method": "sparseml"}, {"place": "compression_config"}, False, False),
    "nested sparseml": (
        packed(),
        {
            "quant_method": "compressed-tensors",
            "quantization_config": compressed() | {"quant_method": "sparseml", "quantization_status": "frozen"},
        },
        {},
        True,
        True,
    ),
    "W8A8": (int8, compressed("int-quantized", TOKEN, num_bits=8, strategy="channel", group_size=None), {}, True, True),
    "FP8 blocks with partial edges": (
        fp8(96),
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [96, 96]},
        {},
        True,
        True,
    ),
    "static FP8": (fp8(), {"quant_method": "fp8", "activation_scheme": "static"}, {}, True, True),
}


@pytest.mark.parametrize("case", CASES)
def test_each_spelling_is_read_run_checked_and_exported(tiny, tmp_path, case):
    make, settings, options, on_vllm, on_transformers = CASES[case]
    folder, tokens = tmp_path / "theirs", random_tokens(40)
    expected = foreign.write(tiny, folder, make, settings, **options)
    np.testing.assert_equal(expanded(folder), expected)

    logits = transformers_logits(tiny, tokens, expected)
    scheme = Checkpoint(folder).contents.schemes[0]
    assert relative_error(our_logits(folder, tokens, "cpu"), logits) < 0.03
    error = relative_error(our_logits(folder, tokens, "reference"), logits)
    assert 1e-3 < error < 0.1 if scheme.activations == "dynamic" else error < 1e-4

    assert [quantkit.check(folder, engine).loads for engine in ("vllm", "transformers")] == [on_vllm, on_transformers]
    kind = "gptq" if scheme.act_order else "compressed-tensors"
    if scheme.activations == "static":
        with pytest.raises(QuantkitError, match="static activation scales"):
            quantkit.export(folder, tmp_path / "ours", kind)
        return
    quantkit.export(folder, tmp_path / "ours", kind)
    np.testing.assert_equal(expanded(tmp_path / "ours"), expected)
    assert quantkit.check(tmp_path / "ours", "transformers").loads
    assert quantkit.check(tmp_path / "ours", "vllm").loads != scheme.act_order
    assert not [name for name in tensors_of(tmp_path / "ours") if name.endswith(".bias")]
    assert "private" not in (tmp_path / "ours" / "config.json").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (compressed() | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (compressed("nvfp4-pack-quantized"), "nvfp4-pack-quantized"),
        (ROUND | {"data_type": "mx_fp"}, "data_type mx_fp"),
        (ROUND | {"spinquant_config": {"r1": True}}, "spinquant_config"),
        (ROUND | {"act_bits": 4}, "act_bits 4"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin packing"),
        (GPTQ | {"is_marlin_format": True}, "Marlin packing"),
        (AWQ | {"version": "GEMV"}, "gemv packing"),
        ({"quant_method": "bitsandbytes"}, "quant_method bitsandbytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_implemented_is_refused_by_name(tiny, tmp_path, settings, named):
    foreign.write(tiny, tmp_path / "a", gptq(), settings)
    with pytest.raises(QuantkitError, match=f"uses .*{named}, which quantkit does not implement"):
        quantkit.load(tmp_path / "a")


def test_configs_that_disagree_are_reported(int4, copy_of, caplog):
    write_json((folder := copy_of(int4)) / "quantize_config.json", GPTQ | {"bits": 8})
    assert Checkpoint(folder).contents.schemes[0].bits == 4
    assert "quantize_config.json says bits is 8, and config.json says 4" in caplog.text


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        ("scales", lambda tensor: tensor[:, :-8], "does not fit"),
        ("qweight", lambda tensor: tensor.astype(np.int64), "does not fit"),
        ("g_idx", lambda tensor: tensor * 5, "g_idx does not put 64 inputs"),
        ("scales", lambda tensor: tensor * np.float16("inf"), "NaN or infinity"),
        ("qzeros", None, "lacks"),
    ],
)
def test_damaged_packed_tensors_are_named(int4, copy_of, suffix, damage, message):
    folder, tensors, name = copy_of(int4), tensors_of(int4), f"model.layers.1.mlp.up_proj.{suffix}"
    original = tensors.pop(name)
    replace_tensors(folder, tensors | ({name: damage(original)} if damage else {}))
    with pytest.raises(QuantkitError, match=message) as error:
        quantkit.load(folder)
    assert "model.layers.1.mlp.up_proj" in str(error.value)


@pytest.mark.parametrize("stored", [1, 2])
@pytest.mark.parametrize("named", [1, 2])
def test_the_tensors_decide_an_asymmetric_files_version(tiny, tmp_path, stored, named):
    def make(shape):
        groups = np.random.default_rng(shape).normal(0, 0.05, (shape[0], shape[1] // 64, 64))
        scales = (np.ptp(groups, axis=2, keepdims=True) / 15).astype(np.float16)
        zeros = np.rint(-groups.min(2, keepdims=True) / scales).astype(int)
        codes = (np.rint(groups / scales).astype(int) + zeros).clip(0, 15)
        parts = {"qweight": foreign.words(codes.reshape(shape), 4).T, "scales": scales[..., 0].T}
        parts["qzeros"] = foreign.words(zeros[..., 0].T - (stored == 1), 4)
        return parts, ((codes - zeros) * scales.astype(np.float32)).reshape(shape)

    settings = GPTQ | {"sym": False, "checkpoint_format": "gptq" if named == 1 else "gptq_v2"}
    expected = foreign.write(tiny, folder := tmp_path / "theirs", make, settings)
    for name, matrix in expanded(folder).items():
        np.testing.assert_allclose(matrix, expected[name], atol=1e-7)
    problems = quantkit.check(folder, "transformers").problems
    assert any("not of the version" in own.cause for own in problems) == (stored != named)
