"""Time OpenVINO GenAI on 512 random tokens: `SCRIPT FOLDER THREADS`. Prints prefill and decode rates as JSON."""

import json
import sys

import numpy as np
import openvino
import openvino_genai as genai

PROMPT = 512
pipeline = genai.LLMPipeline(sys.argv[1], "CPU", INFERENCE_NUM_THREADS=int(sys.argv[2]))
for new_tokens in (2, 33):  # the first warms it up. Each prompt is new, so that no prefix is cached.
    tokens = np.random.default_rng().integers(100, 30000, (1, PROMPT))
    inputs = genai.TokenizedInputs(openvino.Tensor(tokens), openvino.Tensor(np.ones_like(tokens)))
    metrics = pipeline.generate(inputs, max_new_tokens=new_tokens, ignore_eos=True, do_sample=False).perf_metrics
print(json.dumps([1000 * PROMPT / metrics.get_ttft().mean, 1000 / metrics.get_tpot().mean]))
