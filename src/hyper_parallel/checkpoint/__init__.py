"""Weights on disk: loading Hugging Face files, saving and restoring checkpoints, and exporting."""
