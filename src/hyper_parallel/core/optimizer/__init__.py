"""Clipping and optimizers that work on the local shards of parameters."""
