import re
import tracemalloc
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quantkit
from quantkit import QuantkitError
from quantkit.backends.self_test import random_weight
from quantkit.formats import awq
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.layout import Contents, PackedLinear
from quantkit.formats.settings import identify
from quantkit.formats.tensors import read_shard, write_shard
from quantkit.formats.writer import FOLDER_FORMATS
from quantkit.weights import QuantizedWeight, Scheme, pack
from tests.tiny import expanded, make_model, read_json, replace_tensors, tensors_of

schemes = st.builds(
    Scheme, st.sampled_from([4, 8]), st.sampled_from([16, 32, -1]), st.booleans(), act_order=st.booleans()
)


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype, name
        assert np.array_equal(actual[name], tensor), name


@given(schemes, st.integers(1, 5), st.integers(2, 4), st.integers(0, 2**32 - 1))
def test_every_format_reads_back_what_it_wrote(tmp_path_factory, scheme, rows, columns, seed):
    scheme = replace(scheme, act_order=scheme.act_order and scheme.group_size > 0)
    weight = random_weight(scheme, 8 * rows, 32 * columns, np.random.default_rng(seed))
    contents, path = Contents({"a": PackedLinear(*weight.shape, scheme)}, ()), tmp_path_factory.mktemp("shard") / "a"
    able = [own for own in FOLDER_FORMATS.values() if not own.obstacle(contents)]
    assert able
    for own in able:
        write_shard(path, own.tensors(weight, contents))
        parts, settings = read_shard(path), own.settings(contents)
        _, layout = identify(settings)
        assert layout.describe("a", parts, settings) == contents.packed["a"]
        assert np.array_equal(layout.read(parts, contents.packed["a"], settings).dequantize(), weight.dequantize())


def test_awq_interleaves_its_outputs():
    codes = np.arange(8)[:, None].repeat(8, 1)
    weight = QuantizedWeight(
        Scheme(4, 8, False), pack(codes, 4), np.ones((8, 1), np.float16), codes[:, :1].astype(np.uint8)
    )
    tensors = awq.tensors(weight, Contents({}, ()))
    assert tensors["qweight"].tolist() == [[0x75316420]] * 8
    assert tensors["qzeros"].tolist() == [[0x75316420]]


@pytest.mark.parametrize("symmetric", [True, False])
def test_a_tour_of_the_formats_returns_identical_tensors(tiny, copy_of, tmp_path, symmetric):
    model, tensors = copy_of(tiny), tensors_of(tiny)
    matrix = tensors["model.layers.0.mlp.up_proj.weight"]
    matrix[0], matrix[1] = np.abs(matrix[0]), -np.abs(matrix[1])  # zero points of 0 and 15
    replace_tensors(model, tensors)
    kinds = ["gptq", "awq", "compressed-tensors", "auto-round", "gptq"]
    folders = [tmp_path / str(index) for index in range(len(kinds))]
    quantkit.quantize(model, folders[0], method="rtn", symmetric=symmetric, group_size=32, format="gptq")
    if not symmetric:
        assert Checkpoint(folders[0]).quantized("model.layers.0.mlp.up_proj").zeros[:2, 0].tolist() == [0, 15]
    for (before, after), kind in zip(pairwise(folders), kinds[1:], strict=True):
        quantkit.export(before, after, kind)
        assert Checkpoint(after).quantization.format == kind
        assert_same(expanded(after), expanded(folders[0]))
    assert_same(tensors_of(folders[-1]), tensors_of(folders[0]))
    for name in ("config.json", "README.md"):
        assert (folders[-1] / name).read_bytes() == (folders[0] / name).read_bytes()


@pytest.mark.parametrize("kind", ["awq", "compressed-tensors", "auto-round"])
def test_quantizing_to_a_format_equals_exporting_to_it(tiny, rows, int4, tmp_path, kind):
    quantkit.quantize(tiny, tmp_path / "direct", calibration=rows, group_size=64, format=kind)
    quantkit.export(int4, tmp_path / "exported", kind)
    assert_same(tensors_of(tmp_path / "direct"), tensors_of(tmp_path / "exported"))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"bits": 8}, "awq", "4-bit weights only. Use --format gptq or compressed-tensors"),
        ({"recipe": "fp8"}, "gptq", "FP8. Use --format compressed-tensors."),
        (
            {"bits": 8, "symmetric": False},
            "gguf",
            "no block type.*Use --format gptq or compressed-tensors or auto-round.",
        ),
        ({"group_size": 16}, "gguf", "32 consecutive inputs"),
    ],
)
def test_an_inexact_export_is_refused_and_names_a_format_that_can(tiny, tmp_path, options, kind, message):
    quantkit.quantize(tiny, tmp_path / "a", method="rtn", **options)
    with pytest.raises(QuantkitError, match=message):
        quantkit.export(tmp_path / "a", tmp_path / "b", kind)
    assert not (tmp_path / "b").exists()


def test_a_skip_list_implies_exactly_the_packed_set_under_each_engines_rule(tmp_path):
    model = make_model(tmp_path / "model", num_hidden_layers=12)
    quantkit.quantize(model, tmp_path / "gptq", method="rtn", skip=["layers.1.mlp.gate_proj"], held_out_tokens=0)
    contents = Checkpoint(tmp_path / "gptq").contents
    names, settings = [*contents.packed, *contents.skipped], {}
    for kind in FOLDER_FORMATS:
        if kind != "gptq":
            quantkit.export(tmp_path / "gptq", tmp_path / kind, kind)
        settings[kind] = read_json(tmp_path / kind / "config.json")["quantization_config"]
    (listed,), left = settings["gptq"]["modules_in_block_to_quantize"], settings["awq"]["modules_to_not_convert"]
    excluded = [pattern.removeprefix("-:") for pattern in settings["gptq"]["dynamic"]]
    rules = [
        lambda name: any(name.endswith(own) for own in listed),
        lambda name: any(own in name for own in listed),
        lambda name: not any(re.match(pattern, name) for pattern in excluded),
        lambda name: not any(own in name for own in left),
        lambda name: not any(re.match(own, name) or name.endswith(own) for own in left),
        lambda name: name not in settings["compressed-tensors"]["ignore"],
        lambda name: name not in settings["auto-round"]["extra_config"],
    ]
    assert len(contents.skipped) == 2
    for rule in rules:
        assert list(filter(rule, names)) == list(contents.packed)
    assert any(re.match(pattern, "model.layers.1.mlp.gate_up_proj") for pattern in excluded)


@pytest.mark.parametrize("kind", ["awq", "gguf"])
def test_export_memory_does_not_grow_with_depth(tmp_path, kind):
    peaks = []
    for blocks in (2, 2, 16):  # the first run also imports
        model = make_model(tmp_path / "model", hidden_size=512, intermediate_size=2048, num_hidden_layers=blocks)
        size = quantkit.quantize(model, tmp_path / "int4", method="rtn", held_out_tokens=0).size_bytes
        tracemalloc.start()
        quantkit.export(tmp_path / "int4", tmp_path / "out", kind)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 0.2 * size
