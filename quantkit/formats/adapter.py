"""Merge a PEFT LoRA adapter into a model's tensors, each when it is read."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from quantkit.architectures.blocks import block_of
from quantkit.errors import QuantkitError
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.files import Files, Location, user_path
from quantkit.formats.tensors import ComputedTensor, StoredTensor, read_shard

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
KEY = re.compile(
    r"(?:base_model\.model\.)?(.+?)\."
    r"(?:(lora_\w+?(?:\.bias)?)(?:\.weight)?|(?:base_layer\.|original_module\.|modules_to_save\.)?(weight|bias))"
)
FACTORS = ({"lora_A", "lora_B"}, {"lora_embedding_A", "lora_embedding_B"})
MAGNITUDE, BIAS = "lora_magnitude_vector", "lora_B.bias"
# With these the adapter is not the base's weights plus a product.
UNMERGEABLE = (
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)
KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # the other initialisations change its weights


def adapter_files(location: Location) -> Files:
    files = Files(user_path(location))
    for name in (CONFIG, WEIGHTS):
        if not files.find(name):
            raise QuantkitError(f"{files} has no {name}. Give the folder that PEFT's save_pretrained wrote.")
    settings = files.json(CONFIG)
    refused = [key for key in UNMERGEABLE if settings.get(key)]
    kind, start = settings.get("peft_type", "LORA"), settings.get("init_lora_weights", True)
    refused += [f"peft_type {kind}"] * (kind != "LORA") + [f"init_lora_weights {start}"] * (start not in KEEPS_THE_BASE)
    if refused:
        raise QuantkitError(
            f"The adapter in {files} uses {refused[0]}, which quantkit does not merge. Merge it with PEFT's "
            "merge_and_unload, and quantize the result."
        )
    return files


def merged(base: Checkpoint, adapter: Files) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """The config and tensors of the fine-tuned model."""
    tensors, factors = dict(base.plain), defaultdict[str, dict[str, StoredTensor]](dict)
    embedding = f"{base.anatomy.embedding}.weight"
    head = f"{base.anatomy.head}.weight"
    saved = read_shard(adapter.folder / WEIGHTS)
    if not saved:
        raise QuantkitError(f"The adapter in {adapter} holds no tensors. Save it again from the trained model.")
    tensors.setdefault(head, tensors[embedding])
    # With added tokens PEFT saves a module's untrained copy too.
    for key, tensor in sorted(saved.items(), key=lambda item: ".original_module." not in item[0]):
        module, factor, whole = found.groups() if (found := KEY.fullmatch(key)) else ("", None, "")
        name = base.anatomy.canonical(f"{module}.{whole or 'weight'}")
        if name not in tensors:
            raise QuantkitError(f"{key} in {adapter} matches nothing in {base}. Give the adapter's own base model.")
        grows = int(name in (embedding, head))  # by added tokens
        if factor:
            factors[name][factor] = tensor
        elif tensor.shape[grows:] == tensors[name].shape[grows:]:
            tensors[name] = _cast(tensor, tensors[name].dtype)
        else:
            raise _misfit(key, adapter, base)
    for name, parts in factors.items():
        transposed = name == embedding or (base.anatomy.family.transposed and block_of(name) is not None)
        tensors |= _with_product(name, tensors, parts, transposed, adapter, base)
    if tensors[head].shape != tensors[embedding].shape:
        raise QuantkitError(f"The adapter in {adapter} adds tokens to only one of the embedding and the head.")
    changes = {"vocab_size": tensors[embedding].shape[0]}
    if base.ties_embeddings and head not in base.plain:
        if tensors[head] is tensors[embedding] or np.array_equal(tensors[head].read(), tensors[embedding].read()):
            del tensors[head]
        else:
            changes["tie_word_embeddings"] = False
    inner = {"text_config": base.config["text_config"] | changes} if base.anatomy.wrapped else {}
    return base.config | changes | inner, tensors


def _cast(tensor: StoredTensor, dtype: np.dtype) -> StoredTensor:
    return ComputedTensor.like(tensor, tensor.precise, dtype)


def _misfit(key: str, adapter: Files, base: Checkpoint) -> QuantkitError:
    return QuantkitError(f"{key} in {adapter} does not fit the shapes of {base}. Give the adapter's own base model.")


def _scaling(settings: Mapping[str, Any], module: str, rank: int) -> float:
    """The tensors give the rank, so `rank_pattern` needs no reading."""
    patterns = (settings.get("alpha_pattern") or {}).items()
    matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return float(next(matching, settings.get("lora_alpha", 8))) / (
        math.sqrt(rank) if settings.get("use_rslora") else rank
    )


def _with_product(
    name: str,
    tensors: Mapping[str, StoredTensor],
    parts: Mapping[str, StoredTensor],
    transposed: bool,
    adapter: Files,
    base: Checkpoint,
) -> dict[str, StoredTensor]:
    module, weight, pair = name.removesuffix(".weight"), tensors[name], parts.keys() - {MAGNITUDE, BIAS}
    if pair not in FACTORS or (BIAS in parts and (MAGNITUDE in parts or f"{module}.bias" not in tensors)):
        raise QuantkitError(f"{module} in {adapter} has {', '.join(sorted(parts))}, which quantkit cannot merge.")
    A, B = (parts[key] for key in sorted(pair))
    rows, columns = weight.shape[:: -1 if transposed else 1] if len(weight.shape) == 2 else (0, 0)
    rank = A.shape[0] if A.shape else 0
    vectors = [parts[key].shape for key in (MAGNITUDE, BIAS) if key in parts]
    if not rank or (A.shape, B.shape) != ((rank, columns), (rows, rank)) or set(vectors) - {(rows,)}:
        raise _misfit(module, adapter, base)
    try:
        scaling = _scaling(adapter.json(CONFIG), module, rank)
    except (re.error, TypeError, ValueError, AttributeError) as error:
        raise QuantkitError(f"{CONFIG} in {adapter} has an unusable lora_alpha or alpha_pattern: {error}.") from error

    def matrix() -> np.ndarray:
        result = (B.read().astype(np.float32) * scaling) @ A.read().astype(np.float32)
        result += weight.precise().T if transposed else weight.precise()
        if MAGNITUDE in parts:
            result *= (parts[MAGNITUDE].read().astype(np.float32) / np.linalg.norm(result, axis=1))[:, None]
        return result.T if transposed else result

    changed = {name: ComputedTensor.like(weight, matrix)}
    if BIAS in parts:
        bias = tensors[f"{module}.bias"]
        changed[f"{module}.bias"] = ComputedTensor.like(bias, lambda: bias.precise() + scaling * parts[BIAS].read())
    return dict(changed)
