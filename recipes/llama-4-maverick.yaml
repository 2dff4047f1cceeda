description: int4 experts, with q, k and v in 16 bits so that SGLang loads it too, on four times the tokens for its 128 experts.
method: gptq
bits: 4
group_size: 128
format: compressed-tensors
skip: [q_proj, k_proj, v_proj]
samples: 512
