"""Quantize with auto-round."""

import shutil
import tempfile
from pathlib import Path

import job
import torch
from auto_round import AutoRound

quantizer = AutoRound(
    job.MODEL,
    bits=4,
    group_size=job.GROUP_SIZE,
    sym=True,
    dataset=[torch.tensor([row]) for row in job.ROWS],
    nsamples=len(job.ROWS),
    seqlen=len(job.ROWS[0]),
    device_map="cpu",
    amp=torch.cpu._is_avx512_bf16_supported(),  # emulated bf16 would slow it down
)
# auto-round picks a name of its own for a folder below the one that it is given.
with tempfile.TemporaryDirectory() as scratch:
    quantizer.quantize_and_save(scratch, format="auto_gptq")
    (config,) = Path(scratch).rglob("config.json")
    shutil.copytree(config.parent, job.OUT)
