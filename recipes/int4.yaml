description: The default. Corrected GPTQ in symmetric int4. SmolLM2-135M gets a KL of 0.064 in 219 s on two cores.
method: gptq
bits: 4
group_size: auto
samples: 128
seq_len: 512
