description: The auto-round package with its default settings, a block at a time. Far slower than int4.
method: autoround
bits: 4
group_size: auto
iterations: 200
