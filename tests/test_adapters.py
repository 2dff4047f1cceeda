"""Sources as people have them: with an adapter, in FP8, or from a Trainer."""

import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import quantkit
from quantkit import QuantkitError
from quantkit.formats.checkpoint import Checkpoint
from tests.tiny import (
    VOCABULARY,
    contents_of,
    edit_json,
    expanded,
    make_model,
    our_logits,
    random_tokens,
    read_json,
    relative_error,
)

TOKENS = random_tokens(40)
TIED = {"tie_word_embeddings": True}
# The base's family and config, the adapter's settings, and the tokens that are added.
ADAPTERS = {
    "plain": ("llama", {}, {"target_modules": "all-linear"}, 0),
    "rslora and patterns": (
        "llama",
        {},
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.self_attn\.v_proj": 40}},
        0,
    ),
    "dora": ("llama", {}, {"use_dora": True, "target_modules": ["down_proj", "k_proj"]}, 0),
    "biases": ("qwen2", {}, {"lora_bias": True, "bias": "all"}, 0),
    "conv1d": ("gpt2", {}, {"fan_in_fan_out": True}, 0),
    "tied embedding": ("llama", TIED, {"target_modules": ["embed_tokens", "q_proj"]}, 0),
    "tied, saved head": ("llama", TIED, {"modules_to_save": ["lm_head", "norm"]}, 0),
    "added tokens": ("llama", {}, {"modules_to_save": ["lm_head", "embed_tokens"]}, 8),
}


def tuned(base, folder, added=0, **settings):
    """Save a randomly trained adapter, and return PEFT's logits."""
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if added:
        model.resize_token_embeddings(VOCABULARY + added, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, **settings)).eval()
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
        model.save_pretrained(folder)
        return model(torch.tensor([TOKENS])).logits[0].numpy()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("family", "changes", "settings", "added"), ADAPTERS.values(), ids=ADAPTERS)
def test_a_merged_adapter_matches_peft(tmp_path, family, changes, settings, added):
    base = make_model(tmp_path / "base", family, **changes)
    expected = tuned(base, tmp_path / "adapter", added, **settings)
    quantkit.quantize(base, tmp_path / "out", "int8", adapter=tmp_path / "adapter", held_out_tokens=0)
    error = relative_error(our_logits(tmp_path / "out", TOKENS, "reference"), expected)
    assert error < min(0.03, 0.3 * relative_error(our_logits(base, TOKENS, "reference"), expected[:, :VOCABULARY]))
    assert read_json(tmp_path / "out" / "quantkit.json")["base_model"] == "base with the adapter adapter"


def test_eval_tells_how_much_of_the_tuning_survived(cli, tiny, tmp_path):
    tuned(tiny, adapter := tmp_path / "adapter", target_modules="all-linear")
    assert cli("quantize", tiny, "-o", tmp_path / "out", "--adapter", adapter, "--recipe", "int8").status == 0
    kls = [quantkit.evaluate(own, tiny, adapter=adapter, samples=1, replies=0).kl for own in (tmp_path / "out", tiny)]
    assert kls[0] < 0.05 * kls[1]
    assert "is an adapter" in cli("quantize", adapter, "-o", tmp_path / "other").err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: {key.replace("layers.1", "layers.7"): own for key, own in tensors.items()}, "matches nothing"),
        (lambda tensors: {key: own for key, own in tensors.items() if "lora_B" not in key}, "cannot merge"),
        (lambda tensors: {key: own[:, :3].clone() for key, own in tensors.items()}, "does not fit"),
        (lambda tensors: {key: own * torch.nan for key, own in tensors.items()}, "NaN"),
        (lambda tensors: {}, "holds no tensors"),
        ({"init_lora_weights": "pissa"}, "pissa, which quantkit does not merge"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"alpha_pattern": {"(": 1}}, "unusable"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tiny, tmp_path, change, message):
    tuned(tiny, adapter := tmp_path / "adapter")
    if callable(change):
        tensors = {key: own.clone() for key, own in load_file(adapter / "adapter_model.safetensors").items()}
        save_file(change(tensors), adapter / "adapter_model.safetensors")
    else:
        edit_json(adapter / "adapter_config.json", **change)
    with pytest.raises(QuantkitError, match=message):
        quantkit.quantize(tiny, tmp_path / "out", method="rtn", adapter=adapter)
    assert not (tmp_path / "out").exists()


def test_an_fp8_model_is_a_source(tiny, rows, tmp_path):
    quantkit.quantize(tiny, fp8 := tmp_path / "fp8", "fp8")
    result = quantkit.quantize(fp8, tmp_path / "out", "int8", skip=["down_proj"])
    assert (result.format, Checkpoint(tmp_path / "out").contents.schemes[0].activations) == ("gptq", "unquantized")
    assert not [name for name in Checkpoint(tmp_path / "out").tensors if "weight_scale" in name]
    for name, matrix in expanded(tmp_path / "out").items():
        assert relative_error(matrix, expanded(fp8)[name]) < 0.01
    assert quantkit.evaluate(tmp_path / "out", fp8, samples=1, replies=0).kl < 1e-3
    assert quantkit.quantize(fp8, tmp_path / "int4", calibration=rows).fallbacks == []


def test_a_trainers_checkpoint_takes_the_tokenizer_beside_it(tmp_path):
    folder = make_model(tmp_path / "run" / "checkpoint-500", dtype=torch.float32)
    (folder / "optimizer.pt").write_bytes(b"state")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.move(folder / name, folder.parent)
    quantkit.quantize(folder, tmp_path / "out", samples=2)
    written = contents_of(tmp_path / "out")
    assert "optimizer.pt" not in written
    assert written["tokenizer.json"] == (folder.parent / "tokenizer.json").read_bytes()
    assert np.isfinite(our_logits(tmp_path / "out", TOKENS)).all()
