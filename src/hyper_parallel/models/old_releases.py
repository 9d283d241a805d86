"""Models that an older release of transformers computes wrongly, or in a way that cannot be sharded."""

from typing import Any

import transformers
from packaging.version import Version

from hyper_parallel.errors import ModelError
from hyper_parallel.models.transformers_private import has_scan_kernels


def refuse_leaking_scan(stock: Any, device_type: str) -> None:
    """It summed the chunks' states over the wrong axis, which a probe of a few tokens cannot show."""
    is_affected = stock.config.get_text_config(decoder=True).model_type in ("nemotron_h", "zamba2")
    if is_affected and _is_before("5.15") and not (device_type == "cuda" and has_scan_kernels(stock.get_decoder())):
        raise _refusal(stock, "its scan in plain torch lets tokens see later ones", "5.15")


def refuse_images_beside_layer_embeddings(stock: Any) -> None:
    is_affected = stock.config.model_type == "gemma4" and stock.config.text_config.hidden_size_per_layer_input
    if is_affected and _is_before("5.26"):
        raise _refusal(stock, "with images it reads the embedding's weight, of which a rank has only a part", "5.26")


def _is_before(release: str) -> bool:
    return Version(transformers.__version__).release < Version(release).release


def _refusal(stock: Any, cause: str, mended_in: str) -> ModelError:
    return ModelError(
        f"{type(stock).__name__} cannot be trained with transformers {transformers.__version__}: {cause}. "
        f"Run `pip install 'transformers>={mended_in}'`."
    )
