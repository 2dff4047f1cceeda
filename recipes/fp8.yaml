description: FP8 weights per channel and dynamic FP8 activations, for Ada, Hopper and later GPUs. Needs no calibration.
method: rtn
number: fp8
bits: 8
group_size: -1
quantize_activations: true
