"""Numba kernels, written over a small vector vocabulary, and Triton ones in `gpu`."""

PAGE_TOKENS = 64  # of the KV cache. The CPU's attention takes a page as one tile.
