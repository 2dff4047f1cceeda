description: The default method on four times the tokens, since it has 128 experts to reach, for a checkpoint of 214 GB.
method: gptq
bits: 4
group_size: 128
format: compressed-tensors
samples: 512
