"""Fetching a run's model from the Hub, at one commit for all ranks."""

import logging
from dataclasses import asdict
from pathlib import Path

import torch.distributed as dist
from huggingface_hub import constants

from hyper_parallel.checkpoint.description import COMPANION_FILES
from hyper_parallel.checkpoint.huggingface.safetensors_files import weight_files
from hyper_parallel.config import RunConfig
from hyper_parallel.core.communication.agreement import broadcast_json
from hyper_parallel.core.communication.patience import outside_timeout
from hyper_parallel.data.together import once_for_each_cache
from hyper_parallel.data.tokenizer import fetch_tokenizers
from hyper_parallel.models.building.build import fetch_model_config
from hyper_parallel.models.building.hub import Snapshot, adopt, known_snapshots, model_folder, snapshot_of

logger = logging.getLogger(__name__)


def fetch_on_ranks(config: RunConfig, weights: bool = True) -> None:
    """Call on every rank. Afterwards each finds the model's files in its cache, and asks the Hub nothing."""

    def fetch_small_files() -> None:
        fetch_model_config(config.model)
        fetch_tokenizers(config.model, config.data)
        model_folder(config.model.path, *COMPANION_FILES)

    def fetch_all() -> None:
        fetch_small_files()
        if weights and config.model.init == "pretrained":
            weight_files(config.model.path)

    # The small files name every repository that the run needs.
    outside_timeout(lambda: fetch_small_files() if dist.get_rank() == 0 else None)
    resolved = broadcast_json(list(map(asdict, known_snapshots())), dist.group.WORLD)
    if not resolved:
        return
    adopt(Snapshot(**fields) for fields in resolved)
    if snapshot := snapshot_of(config.model.path):
        logger.info("%s is at commit %s.", snapshot.name, snapshot.commit)
    once_for_each_cache(Path(constants.HF_HUB_CACHE), fetch_all)
