description: The auto-round package with its default settings, a block at a time. Alone it gets 0.089 in about 43 minutes.
method: autoround
bits: 4
group_size: auto
iterations: 200
