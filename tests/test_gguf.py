import gguf
import numpy as np
import pytest

import quantkit
from quantkit import QuantkitError
from tests.tiny import TEMPLATE, VOCABULARY, expanded, make_model, read_json, replace_tensors, tensors_of, write_json


def read(path):
    reader = gguf.GGUFReader(path)
    return {key: own.contents() for key, own in reader.fields.items()}, {own.name: own for own in reader.tensors}


def values(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type)


@pytest.mark.parametrize(
    ("options", "kind"),
    [({}, "Q4_0"), ({"group_size": -1}, "Q4_0"), ({"symmetric": False}, "Q5_0"), ({"bits": 8}, "Q8_0")],
)
def test_the_gguf_library_reads_back_the_same_weights(tiny, tmp_path, options, kind):
    quantkit.quantize(tiny, tmp_path / "a", method="rtn", **options)
    quantkit.export(tmp_path / "a", tmp_path / "a.gguf", "gguf")
    (fields, tensors), weights = read(tmp_path / "a.gguf"), expanded(tmp_path / "a")
    assert tensors["blk.1.ffn_down.weight"].tensor_type.name == kind
    assert np.array_equal(values(tensors["blk.1.ffn_down.weight"]), weights["model.layers.1.mlp.down_proj"])
    keys, ours = values(tensors["blk.0.attn_k.weight"]), weights["model.layers.0.self_attn.k_proj"]
    assert np.array_equal(keys[[0, 1, 2, 3, 32, 33]], ours[[0, 16, 1, 17, 32, 48]])
    assert np.array_equal(values(tensors["output.weight"]), tensors_of(tiny)["lm_head.weight"].astype(np.float32))
    assert (len(fields["tokenizer.ggml.tokens"]), fields["tokenizer.chat_template"]) == (VOCABULARY, TEMPLATE)


def test_quantize_writes_a_folder_with_a_card_and_qwen_is_not_permuted(tmp_path):
    model = make_model(tmp_path / "model", "qwen2")
    (model / "LICENSE").write_text("Terms", encoding="utf-8")
    result = quantkit.quantize(model, tmp_path / "out", method="rtn", format="gguf")
    quantkit.quantize(model, tmp_path / "gptq", method="rtn")
    assert result.bits_per_weight == 4.5
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "model.gguf",
        "README.md",
        "LICENSE",
        "quantkit.json",
    }
    fields, tensors = read(tmp_path / "out" / "model.gguf")
    assert fields["general.architecture"] == "qwen2"
    assert np.array_equal(
        values(tensors["blk.0.attn_q.weight"]), expanded(tmp_path / "gptq")["model.layers.0.self_attn.q_proj"]
    )


def test_our_own_file_may_be_replaced_and_nothing_is_left_beside_it(int4, tmp_path):
    for _ in range(2):
        quantkit.export(int4, tmp_path / "a.gguf", "gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["a.gguf"]


def test_scales_that_fp16_cannot_hold_are_refused(int4, copy_of, tmp_path):
    folder, tensors, name = copy_of(int4), tensors_of(int4), "model.layers.0.mlp.up_proj.scales"
    replace_tensors(folder, tensors | {name: tensors[name].astype(np.float32) * 1.0001})
    with pytest.raises(QuantkitError, match=r"its scales are fp16.*compressed-tensors"):
        quantkit.export(folder, tmp_path / "a.gguf", "gguf")


def test_an_unknown_tokenizer_is_refused_before_quantizing(tiny, copy_of, tmp_path):
    model = copy_of(tiny)
    write_json(
        model / "tokenizer.json", read_json(model / "tokenizer.json") | {"pre_tokenizer": {"type": "Whitespace"}}
    )
    with pytest.raises(QuantkitError, match=r"no tokenizer in llama\.cpp"):
        quantkit.quantize(model, tmp_path / "a.gguf")
