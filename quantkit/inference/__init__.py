"""Page tables, sampling, speculation and batching over a backend's step."""
