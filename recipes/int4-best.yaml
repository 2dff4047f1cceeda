description: A second pass on four times the tokens, for a KL of 0.051 in 23 minutes. Also needs the int4 model's memory.
method: gptq
bits: 4
group_size: auto
extra_samples: 384
fisher: true
rescale: true
held_out_tokens: 4096
