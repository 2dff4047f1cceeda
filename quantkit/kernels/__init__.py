"""Numba kernels, written over a small vector vocabulary."""
