description: Best.
method: gptq
bits: 4
group_size: auto
extra_samples: 384
fisher: true
rescale: true
held_out_tokens: 4096
