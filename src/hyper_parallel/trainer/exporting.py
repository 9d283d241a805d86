"""The end of a run: its export, and the weights from which that can be made again."""

import logging
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import nn

from hyper_parallel.blueprint import DTYPES
from hyper_parallel.checkpoint.description import Description
from hyper_parallel.checkpoint.export import export_bytes, export_model
from hyper_parallel.checkpoint.export_saved import export_checkpoint
from hyper_parallel.checkpoint.save import Saver
from hyper_parallel.config import RunConfig
from hyper_parallel.core.agreement import on_first_rank
from hyper_parallel.data import outside_timeout
from hyper_parallel.errors import CheckpointError, RunError
from hyper_parallel.trainer.state.folder import RunFolder
from hyper_parallel.trainer.state.records import RunRecord

logger = logging.getLogger(__name__)


def keep_last_weights(model: nn.Module, description: Description, saver: Saver, folder: RunFolder, step: int) -> None:
    """Call on every rank. The export matters more, so this neither takes its room nor keeps it from being tried."""
    if on_first_rank(lambda: bool(folder.final_checkpoint()), dist.group.WORLD):
        return
    in_fp32 = replace(description, export_dtype=torch.float32)  # the most that masters take
    needed = export_bytes(model, in_fp32) + export_bytes(model, description)
    try:
        if on_first_rank(lambda: folder.free_bytes() < needed, dist.group.WORLD):
            raise RunError(f"The disk has no room for {folder.last_weights} beside the export.")
        saver.save(folder.last_weights, step, {}, {})
        saver.wait()
    except RunError as error:
        logger.warning("%s So the export cannot be repeated without training again.", error)


def export_trained(model: nn.Module, description: Description, folder: RunFolder) -> None:
    """Call on every rank."""
    try:
        export_model(model, description, folder.model)
    except RunError as error:
        if on_first_rank(lambda: bool(folder.final_checkpoint()), dist.group.WORLD):
            raise RunError(f"{error} The training is saved, so the same command only exports again.") from None
        raise


def export_again(config: RunConfig, folder: RunFolder) -> None:
    """Call on every rank, for a run that has trained to its end and has no model. The first one does the work."""

    def export() -> None:
        if (checkpoint := folder.final_checkpoint()) is None:
            raise CheckpointError(
                f"This run has finished, but {folder.model} is gone, and no checkpoint has its last step. To train "
                "again, set output.resume to one of its checkpoints, or to never."
            )
        logger.info("This run has trained to its end, so %s is only exported.", checkpoint)
        dtype = config.output.export_dtype
        export_checkpoint(
            checkpoint,
            folder.model,
            dtype=DTYPES.get(dtype) or "source",
            trust_remote_code=config.model.trust_remote_code,
        )
        if record := folder.read_record():
            folder.write_record(RunRecord(**record | {"export_dtype": dtype}))

    outside_timeout(export if dist.get_rank() == 0 else lambda: None)
