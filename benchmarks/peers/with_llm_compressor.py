"""Quantize with llm-compressor's GPTQ."""

import job
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

scheme = preset_name_to_scheme("W4A16", ["Linear"])
scheme.weights = scheme.weights.model_copy(update={"group_size": job.GROUP_SIZE})
dtype = "auto" if torch.cpu._is_avx512_bf16_supported() else torch.float32  # emulated bf16 would slow it down
model = AutoModelForCausalLM.from_pretrained(job.MODEL, dtype=dtype)
oneshot(
    model=model,
    dataset=Dataset.from_dict({"input_ids": job.ROWS, "attention_mask": [[1] * len(row) for row in job.ROWS]}),
    recipe=GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]),
    num_calibration_samples=len(job.ROWS),
    max_seq_length=len(job.ROWS[0]),
)
model.save_pretrained(job.OUT, save_compressed=True)
AutoTokenizer.from_pretrained(job.MODEL).save_pretrained(job.OUT)
