"""Fetching a run's model from the Hub, at one commit for all ranks."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

import torch.distributed as dist
from huggingface_hub import constants

from hyper_parallel.checkpoint.description import COMPANION_FILES
from hyper_parallel.checkpoint.huggingface.safetensors_files import weight_files
from hyper_parallel.config import RunConfig
from hyper_parallel.core.communication.agreement import broadcast_json
from hyper_parallel.core.communication.patience import outside_timeout
from hyper_parallel.data.together import once_for_each_cache
from hyper_parallel.data.tokenizer import fetch_tokenizers
from hyper_parallel.models.building.hub import Snapshot, adopt, known_snapshots, model_folder, snapshot_of
from hyper_parallel.models.building.processor import fetch_processor, processor_source
from hyper_parallel.models.building.stored_adapter import adapter_file
from hyper_parallel.models.building.stored_config import fetch_model_config

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


def at_one_commit(read: Callable[[], Result]) -> Result:
    """Call on every rank. The first reads first, so that it alone asks the Hub which commits the names stand for."""
    _resolve_on_first_rank(read)
    return outside_timeout(read)


def _resolve_on_first_rank(read: Callable[[], object]) -> bool:
    """Whether anything comes from the Hub."""
    outside_timeout(lambda: read() if dist.get_rank() == 0 else None)
    resolved = broadcast_json(list(map(asdict, known_snapshots())), dist.group.WORLD)
    adopt(Snapshot(**fields) for fields in resolved)
    return bool(resolved)


def fetch_on_ranks(config: RunConfig, weights: bool = True) -> None:
    """Call on every rank. Afterwards each finds the model's files in its cache, and asks the Hub nothing."""

    def fetch_small_files() -> None:
        fetch_model_config(config.model)
        fetch_tokenizers(config.model, config.data)
        model_folder(config.model.path, *COMPANION_FILES)
        if source := processor_source(config.model):
            fetch_processor(source, config.model.trust_remote_code)
        if config.model.adapter:
            adapter_file(config.model.adapter)

    def fetch_all() -> None:
        fetch_small_files()
        if weights and config.model.init == "pretrained":
            weight_files(config.model.path)

    # The small files name every repository that the run needs.
    if not _resolve_on_first_rank(fetch_small_files):
        return
    if snapshot := snapshot_of(config.model.path):
        logger.info("%s is at commit %s.", snapshot.name, snapshot.commit)
    once_for_each_cache(Path(constants.HF_HUB_CACHE), fetch_all)
