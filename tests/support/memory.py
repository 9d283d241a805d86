"""Counting the bytes that tensors hold. These are counts, the same on every run, and not timings."""

import gc

import torch


def live_tensor_bytes():
    gc.collect()
    plain = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
    storages = [tensor.untyped_storage() for tensor in plain if tensor.is_cpu and tensor.layout is torch.strided]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
