description: The default. Corrected GPTQ, symmetric int4, in the largest group of 128, 64 and 32 that fits.
method: gptq
bits: 4
group_size: auto
samples: 128
seq_len: 512
