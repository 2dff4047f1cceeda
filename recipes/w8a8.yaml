description: int8 weights per channel and dynamic int8 activations, for int8 tensor cores.
method: gptq
bits: 8
group_size: -1
positive_scales: true
quantize_activations: true
samples: 64
