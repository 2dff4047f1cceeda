"""Quantize with gptqmodel."""

import contextlib
import os
import tempfile

import job

# On two cores its default is one worker, which its own loader rejects.
os.environ["GPTQMODEL_CPU_WORKERS"] = str(max(2, (os.cpu_count() or 2) // 2))
# gptqmodel leaves logs in the working directory.
with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
    import torch
    from gptqmodel import GPTQModel, QuantizeConfig

    config = QuantizeConfig(bits=4, group_size=job.GROUP_SIZE, sym=True, device="cpu", offload_to_disk=False)
    dtype = "auto" if torch.cpu._is_avx512_bf16_supported() else torch.float32  # emulated bf16 would slow it down
    model = GPTQModel.load(job.MODEL, config, dtype=dtype)
    model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in job.ROWS])
    model.save(job.OUT)
