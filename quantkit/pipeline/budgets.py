"""The sizes that the driver works in. They stand apart so that a forecast can read them without importing torch."""

CHUNK_TOKENS = 1024
LOGIT_ROWS = 256
SHELF_BYTES = 2**30  # of activations in memory
GPU_WORKING_SHARE = 0.5  # of a GPU is kept free of them
# From this size on the cpu backend's int4 kernel beats torch, whose idle threads spin on the cores that it needs.
KERNEL_WEIGHTS = 2**22

# The tokens that each estimate is made from.
ATTENTION_TOKENS = 4096
FINAL_TOKENS = 8192
RESCALING_TOKENS = 8192
FISHER_TOKENS = 16384
WEIGHING_TOKENS = 4096
