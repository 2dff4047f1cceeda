"""Tiny random models with real tokenizers, and transformers' own opinion of them."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from quantkit.backends import open_backend
from quantkit.formats.checkpoint import Checkpoint
from quantkit.inference.runner import Runner

VOCABULARY, BOS, EOS = 320, 0, 1
TEXT = "The tide came in over the flats, and the herons moved up the creek. Nobody on the quay took any notice. "
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
}
GPT2_SIZES = {"n_embd": 128, "n_layer": 2, "n_head": 4}

_VISION = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
_PROJECTOR = {"intermediate_size": 128, "vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
TOWERS = {
    "llama4": {"vision_config": _VISION | _PROJECTOR},
    "gemma3": {"vision_config": _VISION | {"intermediate_size": 64}, "mm_tokens_per_image": 4},
}


def loader(config):
    return AutoModelForImageTextToText if config.model_type in TOWERS else AutoModelForCausalLM


@cache
def tokenizer_json():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer.to_str()


def make_model(folder, family="llama", dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    special = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    settings = (GPT2_SIZES if family == "gpt2" else SIZES) | {"vocab_size": VOCABULARY, "initializer_range": 0.06}
    settings |= special | changes
    if family in TOWERS:
        config = AutoConfig.for_model(family, text_config=settings, **TOWERS[family])
    else:
        config = AutoConfig.for_model(family, **settings)
    model = loader(config).from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms start at one and biases at zero, which would hide their omission
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    (folder / "tokenizer.json").write_text(tokenizer_json(), encoding="utf-8")
    write_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE})
    return folder


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def write_json(path, content):
    Path(path).write_text(json.dumps(content), encoding="utf-8")


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def edit_json(path, **changes):
    write_json(path, read_json(path) | changes)


def tensors_of(folder):
    return {name: tensor.read().copy() for name, tensor in Checkpoint(folder).tensors.items()}


def replace_tensors(folder, tensors, name="model.safetensors"):
    for path in [*folder.glob("*.safetensors"), *folder.glob("*.index.json")]:
        path.unlink()
    save_file({key: np.asarray(value, order="C") for key, value in tensors.items()}, folder / name, {"format": "pt"})


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=count).tolist()


def expanded(folder):
    """Each quantized linear as float32."""
    checkpoint = Checkpoint(folder)
    return {name: checkpoint.quantized(name).dequantize() for name in checkpoint.contents.packed}


@torch.no_grad()
def transformers_logits(original, tokens, weights=None):
    model = loader(AutoConfig.from_pretrained(original)).from_pretrained(original, dtype=torch.float32)
    for name, matrix in (weights or {}).items():
        transposed = model.config.model_type == "gpt2"
        model.get_submodule(name).weight.data = torch.tensor(matrix.T if transposed else matrix)
    return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def our_logits(folder, tokens, backend="cpu", **options):
    return np.concatenate(list(Runner(open_backend(Checkpoint(folder), backend, **options)).score(tokens)))


def relative_error(actual, expected):
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def contents_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
