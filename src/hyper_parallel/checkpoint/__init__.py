"""Weights on disk: loading them from Hugging Face files, and exporting them again."""
