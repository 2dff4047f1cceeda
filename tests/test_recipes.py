import pytest

import quantkit
from quantkit import QuantkitError
from quantkit.workflows.recipe import bundled, load_recipe


def test_every_bundled_recipe_loads_and_is_described():
    assert {"int4", "int8", "w8a8", "fp8"} <= bundled().keys()
    assert all(load_recipe(name).description for name in bundled())


def test_flags_override_a_file_whose_paths_are_relative_to_it(tiny, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"input_ids": [4, 5, 6]}', encoding="utf-8")
    (tmp_path / "mine.yaml").write_bytes(b"\xef\xbb\xbfbits: 8\r\ngroup_size: 32\r\ncalibration: rows.jsonl\r\n")
    result = quantkit.quantize(tiny, tmp_path / "out", tmp_path / "mine.yaml", group_size=64)
    assert (result.scheme, result.calibration_tokens) == ("int8, group 64", 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("groupsize: 64", "Unknown recipe key 'groupsize'. Did you mean group_size?"),
        ("bits: 5", "Unknown bits 5"),
        ("bits: four", "bits must be a whole number"),
        ("samples: true", "samples must be a whole number"),
        ("symmetric: 'no'", "symmetric must be true or false"),
        ("skip: [1]", "skip must be a list of texts"),
        ("group_size: 0", "multiple of 8"),
        ("correction: .nan", "from 0 to 1"),
        ("bits: 4\nbits: 8", "bits is given twice"),
        ("number: fp8", "FP8 needs"),
        ("quantize_activations: true", "need bits: 8"),
        ("- a", "key: value"),
        ("", "key: value"),
        ("bits: [", "line 1"),
        ("1: 2", "Unknown recipe key 1"),
        ("description: 2025-13-01", "month must be"),
        ("symmetric: !!bool maybe", "maybe"),
        ("target_bits: .inf", "between 4 and 9"),
        ("target_bits: 2", "between 4 and 9"),
        pytest.param("skip: " + "[" * 2000, "recursion", id="deep"),
    ],
)
def test_a_bad_recipe_is_explained(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(QuantkitError, match=f"bad.yaml: .*{message}"):
        load_recipe(tmp_path / "bad.yaml")


def test_an_unknown_name_lists_the_recipes():
    with pytest.raises(QuantkitError, match="Did you mean int4"):
        load_recipe("in4")
