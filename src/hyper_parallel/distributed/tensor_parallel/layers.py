"""The forwards of layers that are a region on their own. Generated files get a copy of these functions.

They take the place of the layer's forward, and are not hooks: the chunked loss replaces a head's forward in turn.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from hyper_parallel.distributed.plan import RegionKind
from hyper_parallel.distributed.tensor_parallel.ranks import TensorRanks


def split_embedding_forward(tp: TensorRanks, layer: nn.Module, own_forward: Callable, input_ids: Tensor) -> Tensor:
    """Each rank has a range of the vocabulary, and gives zeros for the other ids."""
    own_ids, is_elsewhere = tp.own_ids(input_ids, layer)
    embeddings = own_forward(own_ids).masked_fill(is_elsewhere[..., None], 0)
    # tp: Partial -> Replicate.
    return tp.all_reduce(embeddings)


def split_column_forward(tp: TensorRanks, layer: nn.Module, own_forward: Callable, inputs: Tensor) -> Tensor:
    """Each rank computes some of the outputs.

    On a head, memory.loss=chunked runs in place of this. It never gathers the logits, and all-reduces only
    their maximum, their sums and the gradient of the inputs.
    """
    # tp: Replicate. Its gradient is Partial -> Replicate.
    inputs = tp.all_reduce_in_backward(inputs)
    outputs = own_forward(inputs)
    # tp: Shard(-1) -> Replicate.
    return tp.all_gather_features(outputs, layer)


def split_row_forward(tp: TensorRanks, layer: Any, own_forward: Callable, inputs: Tensor) -> Tensor:
    """Each rank multiplies some of the inputs."""
    # tp: Replicate -> Shard(-1). Backward all-gathers.
    inputs = tp.split_features(inputs, layer)
    outputs = own_forward(inputs)
    # tp: Partial -> Replicate.
    outputs = tp.all_reduce(outputs)
    return outputs if layer.bias is None else tp.add_bias(outputs, layer)


LAYER_FORWARDS: dict[RegionKind, Callable[..., Tensor]] = {
    "embedding": split_embedding_forward,
    "head": split_column_forward,
    "column": split_column_forward,
    "row": split_row_forward,
}
