description: The default method on the same number of tokens, joined into rows of 8,192. See docs/long-context.md.
method: gptq
bits: 4
group_size: auto
samples: 8
seq_len: 8192
pack: true
