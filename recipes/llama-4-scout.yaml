description: The default method in groups of 128, as compressed-tensors, for a checkpoint of 63 GB.
method: gptq
bits: 4
group_size: 128
format: compressed-tensors
samples: 128
