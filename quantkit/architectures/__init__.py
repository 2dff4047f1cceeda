"""One small table per model family, and the torch modules that run a family."""
