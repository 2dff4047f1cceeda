description: The default method on a quarter of the tokens.
method: gptq
bits: 4
group_size: auto
samples: 32
