"""The block driver and its statistics."""
