"""Rounding methods: tensors in, a QuantizedWeight out."""
