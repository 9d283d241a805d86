"""Attention that visits only the pairs of tokens that see each other."""
