"""Frozen weights in 4 or 8 bits: their formats, which weights have them, and the modules that hold them."""
