"""Recomputing, swapping and compiling the blocks of a planned model."""
