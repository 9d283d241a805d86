"""Keeping Python's garbage collector quick."""

import gc


def forget_survivors():
    """Modules and caches are millions of objects, which each later collection would walk through again."""
    gc.collect()
    gc.freeze()
