description: The default method in groups of 128, which vLLM can split over up to 8 GPUs, for a checkpoint of 39.8 GB.
method: gptq
bits: 4
group_size: 128
samples: 128
seq_len: 512
