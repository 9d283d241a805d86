"""Imported once by the process that ranks are forked from, so that a new pool starts in a moment."""

import gc

import peft  # noqa: F401
import torch.distributed.tensor  # noqa: F401
import transformers.modeling_utils
import transformers.models.llama.modeling_llama  # noqa: F401
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import hyper_parallel.integration.llamafactory
import hyper_parallel.trainer.run  # noqa: F401

get_checkpoint_conversion_mapping("llama")  # its first call takes a second
gc.freeze()  # or each full collection on each rank would walk through all these modules
