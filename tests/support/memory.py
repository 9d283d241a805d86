"""Counting the bytes that tensors hold. These are counts, the same on every run, and not timings."""

import gc
import time

import torch


def live_tensor_bytes():
    """The least of a few counts, since gloo's thread holds the last collective's tensor for a moment after its end."""
    return min(_bytes_after(pause_s) for pause_s in (0, 0.02, 0.1))


def _bytes_after(pause_s):
    time.sleep(pause_s)
    gc.collect()
    plain = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
    storages = [tensor.untyped_storage() for tensor in plain if tensor.is_cpu and tensor.layout is torch.strided]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
