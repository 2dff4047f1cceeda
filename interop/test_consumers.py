"""Our checkpoints in other tools' loaders."""

import json

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import quantkit
from interop.compare import TEXT, gap, ours, theirs
from interop.environments import python
from quantkit.formats.gguf_vocabulary import SPLITTERS
from tests.test_families import LLAMA3, MODELS
from tests.tiny import make_model

FP16 = 0.02  # how far 16-bit arithmetic moves a log-probability, on average
BF16 = 0.08
LLAMA_CPP = 0.08  # it rounds every activation to int8
SKIP = ["layers.0.self_attn.q_proj", "layers.1.mlp.down_proj"]
LOADERS = {
    "gptqmodel": ("gptqmodel", "transformers"),
    "compressed-tensors": ("llm-compressor", "transformers"),
    "auto-round": ("auto-round", "transformers"),
    "auto-gptq": ("auto-gptq", "auto_gptq"),
    "vllm": ("vllm", "vllm"),
    "llama.cpp": ("llama-cpp", "llama_cpp"),
}


def assert_agrees(loader, checkpoint, reference, *options, tolerance=None):
    environment, consumer = LOADERS[loader]
    tokens, logprobs = ours(reference)
    result = theirs(python(environment), consumer, checkpoint, tokens, *options)
    assert gap(result, logprobs) < (tolerance or (LLAMA_CPP if loader == "llama.cpp" else FP16))
    assert result.get("input_ids", tokens) == tokens


@pytest.mark.parametrize(
    ("loader", "kind"),
    [
        ("gptqmodel", "gptq"),
        ("gptqmodel", "awq"),
        ("compressed-tensors", "compressed-tensors"),
        ("auto-round", "auto-round"),
        ("llama.cpp", "gguf"),
        ("vllm", "gptq"),
        ("vllm", "awq"),
        ("vllm", "compressed-tensors"),
        ("vllm", "auto-round"),
    ],
)
def test_the_default_checkpoint(smol_int4, exported, loader, kind):
    assert_agrees(loader, exported(smol_int4, kind), smol_int4)


@pytest.mark.parametrize("loader", ["gptqmodel", "vllm"])
def test_a_real_granite(rounded, loader):
    """Its activations overflow fp16."""
    checkpoint = rounded("ibm-granite/granite-4.0-350m")
    assert_agrees(loader, checkpoint, checkpoint, "--dtype", "bfloat16", tolerance=BF16)


def test_auto_gptq(shortened, rounded):
    """It leaves a tied head at zero, so this model is untied."""
    checkpoint = rounded(shortened())
    assert_agrees("auto-gptq", checkpoint, checkpoint)


@pytest.mark.parametrize("kind", ["gptq", "awq", "compressed-tensors"])
def test_vllm_on_two_ranks(shortened, rounded, kind):
    """Only the 1.7B has heads that two ranks can share."""
    checkpoint = rounded(shortened("1.7B"), format=kind, tp=2)
    assert_agrees("vllm", checkpoint, checkpoint, "--tp", 2)


@pytest.mark.parametrize(
    ("loader", "kind", "options"),
    [
        ("gptqmodel", "gptq", {"symmetric": False}),
        ("gptqmodel", "gptq", {"bits": 8, "group_size": -1}),
        ("gptqmodel", "gptq", {"skip": SKIP}),
        ("gptqmodel", "awq", {"symmetric": False, "skip": SKIP}),
        ("compressed-tensors", "compressed-tensors", {"symmetric": False, "skip": SKIP}),
        ("compressed-tensors", "compressed-tensors", {"bits": 8, "group_size": -1}),
        ("auto-round", "auto-round", {"symmetric": False}),
        ("auto-round", "auto-round", {"bits": 8, "skip": SKIP}),
        ("llama.cpp", "gguf", {"symmetric": False, "skip": SKIP}),
        ("llama.cpp", "gguf", {"bits": 8}),
        ("vllm", "gptq", {"skip": SKIP}),
        ("vllm", "awq", {"symmetric": False, "skip": SKIP}),
        ("vllm", "compressed-tensors", {"symmetric": False, "skip": SKIP}),
    ],
    ids=str,
)
def test_other_schemes(shortened, rounded, exported, loader, kind, options):
    checkpoint = rounded(shortened(), **options)
    assert_agrees(loader, exported(checkpoint, kind), checkpoint)


@pytest.mark.parametrize("recipe", ["w8a8", "fp8"])
def test_quantized_activations(shortened, rounded, recipe):
    checkpoint = rounded(shortened(), recipe=recipe)
    assert_agrees("compressed-tensors", checkpoint, checkpoint, "--dtype", "float32", tolerance=0.3)


@pytest.mark.parametrize("options", [{"symmetric": False, "format": "gptq"}, {"group_size": 16}], ids=str)
def test_vllm_refuses_what_check_says_it_will(shortened, rounded, options):
    checkpoint = rounded(shortened(), **options)
    assert not quantkit.check(checkpoint).loads
    with pytest.raises(RuntimeError, match=r"sym=False|group_size"):
        assert_agrees("vllm", checkpoint, checkpoint)


def retokenize(folder, splitter):
    """Give a tiny model the kind of tokenizer that its real family has."""
    if splitter == "sentencepiece":
        tokenizer = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>"))
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.decoder, extra = decoders.ByteFallback(), {}
        special = ["<s>", "</s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    else:
        (pattern, _), tokenizer = (
            next(steps for steps, name in SPLITTERS.items() if name == splitter),
            Tokenizer(models.BPE()),
        )
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        special, extra = ["<s>", "</s>"], {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    tokenizer.train_from_iterator([TEXT[:150]], trainers.BpeTrainer(vocab_size=320, special_tokens=special, **extra))
    description = json.loads(tokenizer.to_str())
    description["added_tokens"] = [own for own in description["added_tokens"] if not own["content"].startswith("<0x")]
    (folder / "tokenizer.json").write_text(json.dumps(description), encoding="utf-8")


@pytest.mark.parametrize(
    ("family", "splitter", "changes"),
    [
        ("llama", "llama-bpe", {"rope_parameters": LLAMA3}),
        ("llama", "sentencepiece", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
        ("mistral", "tekken", {"head_dim": 64}),
        ("qwen2", "qwen2", {}),
        ("qwen3", "qwen2", {"tie_word_embeddings": True}),
    ],
    ids=str,
)
def test_gguf_families(rounded, exported, tmp_path, family, splitter, changes):
    retokenize(model := make_model(tmp_path / "model", family, **changes), splitter)
    checkpoint = rounded(model)
    assert_agrees("llama.cpp", exported(checkpoint, "gguf"), checkpoint, tolerance=FP16)


@pytest.mark.parametrize(
    ("loader", "kind", "bits"),
    [("compressed-tensors", "compressed-tensors", 5), ("vllm", "compressed-tensors", 4.3), ("vllm", "gptq", 4.42)],
)
def test_mixed_schemes(shortened, tmp_path, loader, kind, bits):
    """vLLM's CPU kernel has no 8-bit weights, so its budgets leave room only for smaller groups."""
    result = quantkit.quantize(shortened(), tmp_path, format=kind, target_bits=bits, samples=2, held_out_tokens=0)
    assert ";" in result.scheme
    assert_agrees(loader, tmp_path, tmp_path)


@pytest.mark.parametrize("name", ["qwen3", "gemma3 text", "phi3", "granite", "starcoder2"])
def test_vllm_runs_other_families(rounded, tmp_path, name):
    """This build of vLLM lacks narrower heads and gpt2's activation. Its CPU kernel for int4 experts needs AMX."""
    _, family, changes, _ = next(own for own in MODELS if own[0] == name)
    changes = changes | {"num_attention_heads": 2, "num_key_value_heads": 1}
    checkpoint = rounded(make_model(tmp_path / "model", family, **changes))
    assert quantkit.check(checkpoint).loads
    assert_agrees("vllm", checkpoint, checkpoint, "--dtype", "bfloat16")
