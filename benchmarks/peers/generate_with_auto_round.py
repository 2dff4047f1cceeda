"""Time auto-round's CPU path on 512 random tokens: `SCRIPT FOLDER THREADS`. Prints prefill and decode rates as JSON."""

import json
import sys
import time

import torch
from transformers import AutoModelForCausalLM

PROMPT, NEW_TOKENS = 512, 1
torch.set_num_threads(int(sys.argv[2]))
dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32  # emulated bf16 would slow it down
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map="cpu", dtype=dtype)
model.to(dtype)  # it forces float16, which is slower still on a CPU without instructions for it
with torch.inference_mode():
    start = time.perf_counter()
    cache = model(torch.randint(100, 30000, (1, PROMPT)), logits_to_keep=1).past_key_values
    prefilled = time.perf_counter()
    for _ in range(NEW_TOKENS):
        model(torch.tensor([[100]]), past_key_values=cache)
print(json.dumps([PROMPT / (prefilled - start), NEW_TOKENS / (time.perf_counter() - prefilled)]))
