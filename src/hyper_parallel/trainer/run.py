"""One rank's part of a run, from the config to the exported model."""

import logging
import math
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import nn

from hyper_parallel.checkpoint.export import export_bytes, export_model
from hyper_parallel.config import RunConfig
from hyper_parallel.core.collectives import all_ranks, broadcast_over
from hyper_parallel.data import PreparedData, load_tokenizer, prepare_data
from hyper_parallel.distributed import plan_of
from hyper_parallel.platform import get_platform
from hyper_parallel.trainer.folder import RunFolder
from hyper_parallel.trainer.loop import TrainingLoop
from hyper_parallel.trainer.progress import progress
from hyper_parallel.trainer.reporters import check_reporters, reporters
from hyper_parallel.trainer.setup import DTYPES, Blueprint, resolve_auto

logger = logging.getLogger(__name__)


def train(config: RunConfig, meeting_file: Path | None = None) -> None:
    """Call on every rank."""
    platform = get_platform()
    is_first = platform.get_rank() == 0
    config = resolve_auto(config, platform)
    check_reporters(config)
    folder = RunFolder(config)
    if is_first:
        folder.check()

    # Downloads and tokenising come before the ranks meet, so that they do not count against the timeout.
    blueprint = Blueprint.of(config)
    tokenizer = load_tokenizer(config.model, config.data)
    data = prepare_data(config.data, tokenizer, vocab_size=blueprint.text_config.vocab_size, seed=config.train.seed)
    blueprint.check_length(max(rows.longest for rows in (data.train, data.eval) if rows is not None))
    is_finished = torch.tensor(is_first and folder.holds_finished_run(data.fingerprint))

    platform.join_world(config.parallel.timeout_s, meeting_file)
    broadcast_over(is_finished, all_ranks())
    if is_finished:
        logger.info("This run has finished already. Its model is in %s.", folder.model)
        return
    model = blueprint.build()
    loop = TrainingLoop(config, model, data)
    _describe(config, model, data, loop.total_steps)
    export_dtype = DTYPES.get(config.output.export_dtype)
    if is_first:
        folder.start(
            data.fingerprint, export_bytes(model, blueprint.source, export_dtype) if config.output.export else 0
        )
    if data.eval is not None:
        logger.info("Held-out loss before training: %.4f", loop.evaluate(data.eval))

    with ExitStack() as open_reporters:
        outlets = [*reporters(config, folder), progress(loop.total_steps)] if is_first else []
        reports = [open_reporters.enter_context(outlet) for outlet in outlets]
        for metrics in loop:
            for report in reports:
                report(metrics)

    if config.output.export:
        export_model(model, blueprint.source, folder.model, tokenizer, export_dtype)
        logger.info("The %s is in %s.", "adapter" if config.model.lora else "model", folder.model)


def _describe(config: RunConfig, model: nn.Module, data: PreparedData, total_steps: int) -> None:
    plan = plan_of(model)
    total = sum(math.prod(each.shape) for each in plan.parameters.values())
    trainable = sum(math.prod(each.shape) for each in plan.parameters.values() if each.trainable)
    logger.info(
        f"{plan.architecture}: {total:,} parameters, {trainable:,} of them trained, in {config.train.precision} "
        f"on {plan.world_size} x {get_platform().device_type} ({plan.summary})."
    )
    logger.info(
        f"Data: {data.train.tokens:,} tokens in {len(data.train):,} rows, {data.train.labelled_tokens:,} labelled. "
        f"Steps: {total_steps:,}, of {config.train.global_batch} rows."
    )
    for note in data.notes:
        logger.info("%s", note)
