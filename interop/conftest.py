from functools import cache

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantkit


@pytest.fixture(scope="session")
def shortened(tmp_path_factory):
    """The first two blocks of a SmolLM2, untied: enough to prove a layout, and quick for every tool."""

    @cache
    def make(size="135M"):
        name, folder = f"HuggingFaceTB/SmolLM2-{size}-Instruct", tmp_path_factory.mktemp("model")
        model = AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=2)
        model.config.tie_word_embeddings = False
        model.lm_head.weight = type(model.lm_head.weight)(model.lm_head.weight.clone())
        model.save_pretrained(folder)
        AutoTokenizer.from_pretrained(name).save_pretrained(folder)
        return folder

    return make


@pytest.fixture
def exported(tmp_path):
    def export(checkpoint, kind):
        return quantkit.export(checkpoint, tmp_path / ("model.gguf" if kind == "gguf" else kind), kind).output

    return export


@pytest.fixture
def rounded(tmp_path):
    return lambda model, **options: (
        quantkit.quantize(model, tmp_path / "rounded", method="rtn", held_out_tokens=0, **options).output
    )
