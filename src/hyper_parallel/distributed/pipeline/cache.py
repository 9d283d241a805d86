"""The KV cache under a pipeline: a rank keeps the keys and values of its own blocks.

transformers asks the first layer of each kind for the past length and for the masks' sizes. So the layers of other
ranks keep one number for each token, and answer, are cropped and are reordered as the real ones are.
"""

from collections.abc import Collection

from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache, DynamicLayer, LinearAttentionLayer

from hyper_parallel.errors import ConfigError

# By name, since older releases lack some, and since a subclass may keep more.
_KNOWN_LAYERS = (
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "DummyLayer",
)


class UnknownCacheError(ConfigError):
    def __init__(self, what: str) -> None:
        super().__init__(f"A pipeline cannot divide {what} among its ranks. Pass use_cache=False, and no cache.")
        self.what = what


def check_cache(cache: Cache, blocks: int, borrowing: Collection[int]) -> None:
    """The last blocks need no layer if they are `borrowing` the keys of others."""
    if type(cache) is not DynamicCache or cache.offloading:
        raise UnknownCacheError("an offloaded cache" if type(cache) is DynamicCache else f"a {type(cache).__name__}")
    if not cache.layers:  # one that was made without a config
        cache.layers += [DynamicLayer() for _ in range(blocks)]
    if len(cache.layers) > blocks or any(index not in borrowing for index in range(len(cache.layers), blocks)):
        raise UnknownCacheError(f"a cache with {len(cache.layers)} layers for {blocks} blocks")
    for name in (type(layer).__name__ for layer in cache.layers):
        if name not in _KNOWN_LAYERS:
            raise UnknownCacheError(f"a cache with a {name}")


def count_tokens(cache: Cache, layers: Collection[int], hidden: Tensor) -> None:
    """Tell `layers`, whose blocks ran elsewhere, of the tokens in `hidden`."""
    marks = hidden.new_zeros(hidden.size(0), 1, hidden.size(1))
    for layer in (cache.layers[index] for index in layers if index < len(cache.layers)):
        if isinstance(layer, CacheLayerMixin):
            layer.update(marks[..., None], marks[..., None])
        if isinstance(layer, LinearAttentionLayer):
            for state in range(getattr(layer, "number_of_states", 1)):
                layer.update_conv_state(marks, state_idx=state, conv_kernel_size=1)
