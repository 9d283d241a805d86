"""Training loops that others own: transformers' Trainer, and LlamaFactory's."""
