"""bitsandbytes' CUDA library cannot run here, so its CPU kernels stand in for these, as torch's own do."""

import torch

from tests.simulator.library import begin_kernel, host_view, override

_WRITTEN = {
    "optimizer_update_8bit_blockwise": (2, 3, 4, 14, 15),
    "optimizer_update_32bit": (2, 3, 4),
    "quantize_blockwise": (),
    "quantize_4bit": (),
    "dequantize_4bit": (),
}
"""For each operator, the places of the arguments that it changes."""


def install(_bitsandbytes):
    override("bitsandbytes", {name: _on_host(name, written) for name, written in _WRITTEN.items()})


def _on_host(name, written):
    def kernel(*arguments):
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        assert all(each.is_cuda and each.is_contiguous() for each in tensors), f"{name} takes raw pointers on a card"
        begin_kernel(name, tensors, [arguments[place] for place in written])
        on_host = [host_view(each) if isinstance(each, torch.Tensor) else each for each in arguments]
        results = getattr(torch.ops.bitsandbytes, name)(*on_host)
        move = _on_card_like(tensors[0])
        return move(results) if isinstance(results, torch.Tensor) else results and tuple(map(move, results))

    return kernel


def _on_card_like(given):
    def move(result):
        on_card = given.new_empty(result.shape, dtype=result.dtype)
        begin_kernel("bitsandbytes", writes=[on_card])
        host_view(on_card).copy_(result)
        return on_card

    return move
