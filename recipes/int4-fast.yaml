description: The default method on a sixteenth of the tokens, for a KL of 0.085 in 39 s.
method: gptq
bits: 4
group_size: auto
samples: 8
