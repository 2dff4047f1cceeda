"""Real weights, by their Hub ids."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from transformers import PreTrainedTokenizerFast

import quantkit
from quantkit import QuantkitError
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.tokenizer import Tokenizer
from tests.tiny import TEXT, our_logits, relative_error, transformers_logits

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"


def test_smollm2_answers_and_stops(smol_int4):
    result = quantkit.load(smol_int4, "cpu").generate("What is the capital of France?")
    assert "Paris" in result.text
    assert result.finish_reason == "stop"


def test_smollm2_stays_close_on_either_backend(smol_int4):
    cpu, reference = (
        quantkit.evaluate(smol_int4, SMOL, backend=own, samples=3, replies=0).kl for own in ("cpu", "reference")
    )
    assert 0.01 < reference < 0.19  # plain rounding gives 0.31
    assert cpu == pytest.approx(reference, rel=0.05)


def test_smollm2_keeps_its_tied_head_and_gets_a_card(smol_int4):
    checkpoint = Checkpoint(smol_int4)
    assert "lm_head.weight" not in checkpoint.tensors
    assert checkpoint.config["tie_word_embeddings"]
    card = (smol_int4 / "README.md").read_text(encoding="utf-8")
    assert f"base_model: {SMOL}" in card
    assert "license: apache-2.0" in card


def test_generating_takes_little_more_memory_than_the_checkpoint(smol_int4):
    script = "import sys, quantkit; print(quantkit.bench(sys.argv[1], 'cpu', max_new_tokens=4).peak_memory_bytes)"
    peak = int(subprocess.run([sys.executable, "-c", script, smol_int4], capture_output=True, check=True).stdout)
    assert peak < 1.15 * sum(path.stat().st_size for path in smol_int4.iterdir()) + 0.7e9


def test_a_group_that_does_not_divide_576_is_refused(tmp_path):
    with pytest.raises(QuantkitError, match=r"576 inputs .* fit: 64, 32, -1"):
        quantkit.quantize(SMOL, tmp_path, group_size=128)


@pytest.mark.parametrize("model", [SMOL, GPT2])
def test_our_tokenizer_agrees_with_transformers(model):
    """Not AutoTokenizer: in transformers 5 that drops the rule by which SmolLM2's tokenizer.json splits digits."""
    ours, theirs = Tokenizer(Checkpoint(model).files), PreTrainedTokenizerFast.from_pretrained(model)
    text = f"  {TEXT}\n\n12345 naïve 日本語 😀\t<|endoftext|>"
    assert ours.encode(text) == theirs(text).input_ids
    if theirs.chat_template:
        messages = [{"role": "user", "content": text}]
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert ours.encode_chat(messages, reply=True) == expected


def test_gpt2_runs_in_the_fused_step(tmp_path):
    tokens = Tokenizer(Checkpoint(GPT2).files).encode(TEXT)
    assert relative_error(our_logits(GPT2, tokens), transformers_logits(GPT2, tokens)) < 1e-3
    quantkit.quantize(GPT2, tmp_path, samples=4, held_out_tokens=0)
    result = quantkit.evaluate(tmp_path, GPT2, backend="cpu", samples=1, replies=0)
    assert "int4, fused step" in result.kernel
    assert 0 < result.kl < 0.15
    assert np.isclose(result.perplexity, result.original_perplexity, rtol=0.2)
    assert quantkit.load(tmp_path).generate("One, two, three, four,", max_new_tokens=2).text == " five,"


def test_the_examples_in_the_docs_run(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[1] / "docs" / "python.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec("".join(block.split("```")[0] for block in page.split("```python")[1:]), names := {})
    assert "vllm serve smol-int8" in capsys.readouterr().out
    assert "Paris" in names["model"].tokenizer.decode(names["text"].tokens)
