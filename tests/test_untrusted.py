"""Whatever a checkpoint's or a recipe's files hold, it works or gets a clear error."""

import shutil
from contextlib import suppress
from dataclasses import fields
from functools import reduce
from operator import getitem

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import quantkit
from quantkit import QuantkitError
from quantkit.workflows.recipe import Recipe
from tests.test_families import LLAMA3
from tests.tiny import edit_json, make_model, read_json, replace_tensors, tensors_of, write_json

JUNK = [None, True, 0, -1, 3, 2**40, 1.5, float("nan"), "", "x", "re:(", [], [1], ["x"], [{}], {}, {"x": 1}, {"x": {}}]
KINDS = ["gptq", "awq", "compressed-tensors", "auto-round"]


def places(value, path=()):
    inner = value.items() if isinstance(value, dict) else enumerate(value[:2]) if isinstance(value, list) else ()
    return [path] * bool(path) + [own for key, part in inner for own in places(part, (*path, key))]


def make_checkpoints(folder):
    model = make_model(folder / "model", rope_parameters=LLAMA3, num_hidden_layers=1)
    added = {"0": {"content": "<s>", "special": True}}
    edit_json(model / "tokenizer_config.json", added_tokens_decoder=added, tokenizer_class="PreTrainedTokenizerFast")
    edit_json(model / "generation_config.json", do_sample=True, temperature=0.7, top_k=5, top_p=0.9, min_p=0.1)
    for kind in KINDS:
        quantkit.quantize(model, folder / kind, method="rtn", format=kind, skip=["o_proj"], group_size=64)
    return folder


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return make_checkpoints(tmp_path_factory.mktemp("untrusted"))


def use(folder):
    with suppress(QuantkitError):
        quantkit.check(folder)
    with suppress(QuantkitError):
        quantkit.load(folder, "cpu", threads=1).generate("Hi", max_new_tokens=2)
    with suppress(QuantkitError):
        quantkit.export(folder, folder.with_name("exported"), "compressed-tensors")


def use_with(path, place, value):
    before, content = path.read_bytes(), read_json(path)
    reduce(getitem, place[:-1], content)[place[-1]] = value
    write_json(path, content)
    try:
        use(path.parent)
    finally:
        path.write_bytes(before)


@settings(max_examples=150)
@given(st.sampled_from(KINDS), st.sampled_from(JUNK), st.data())
def test_any_value_in_any_json_file(checkpoints, kind, value, data):
    files = [own for own in sorted((checkpoints / kind).glob("*.json")) if own.name != "tokenizer.json"]
    use_with(*data.draw(st.sampled_from([(own, place) for own in files for place in places(read_json(own))])), value)


DAMAGE = [
    lambda own: own[:-1],
    lambda own: own[..., :-1],
    lambda own: own[:0],
    lambda own: own[None],
    lambda own: own.ravel()[0],
    lambda own: own.T,
    lambda own: own.astype(np.int8),
    lambda own: own.astype(np.float64),
    lambda own: np.full_like(own, -1),
    lambda own: np.full_like(own, 30000),
    lambda own: None,
]


def use_damaged(source, name, damage):
    folder, tensors = shutil.copytree(source, source.with_name("damaged"), dirs_exist_ok=True), tensors_of(source)
    tensors[name] = damage(tensors[name])
    replace_tensors(folder, {key: own for key, own in tensors.items() if own is not None})
    try:
        use(folder)
    finally:
        shutil.rmtree(folder)


@settings(max_examples=80)
@given(st.sampled_from(KINDS), st.sampled_from(DAMAGE), st.data())
def test_any_damage_to_a_tensor(checkpoints, kind, damage, data):
    use_damaged(checkpoints / kind, data.draw(st.sampled_from(sorted(tensors_of(checkpoints / kind)))), damage)


@settings(max_examples=60)
@given(st.sampled_from([own.name for own in fields(Recipe) if own.name != "samples"]), st.sampled_from(JUNK))
def test_any_value_in_a_recipe(checkpoints, key, value):
    write_json(recipe := checkpoints / "recipe.yaml", {"samples": 1, "seq_len": 16, "held_out_tokens": 8, key: value})
    with suppress(QuantkitError):
        quantkit.quantize(checkpoints / "model", checkpoints / "out", recipe)


@pytest.mark.parametrize(
    "line", ["date: 2025-13-01", "x: !!timestamp no", "language: " + "[" * 400 + "]" * 400], ids=len
)
def test_a_broken_card_does_not_cost_the_run(tiny, copy_of, tmp_path, line):
    ((model := copy_of(tiny)) / "README.md").write_text(f"---\n{line}\n---\n", encoding="utf-8")
    quantkit.quantize(model, tmp_path / "out", method="rtn", held_out_tokens=0)
    assert "library_name" in (tmp_path / "out" / "README.md").read_text(encoding="utf-8")
