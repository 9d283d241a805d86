"""The end of a run: its export, and the weights from which that can be made again."""

import logging

import torch.distributed as dist

from hyper_parallel.blueprint import DTYPES
from hyper_parallel.checkpoint.export import export_bytes, export_model, master_bytes
from hyper_parallel.checkpoint.export_saved import export_checkpoint
from hyper_parallel.checkpoint.huggingface.folder import BASE_CONFIG_FOLDER
from hyper_parallel.checkpoint.restore import restore_weights
from hyper_parallel.checkpoint.save import Saver
from hyper_parallel.checkpoint.saved import open_checkpoint
from hyper_parallel.config import RunConfig
from hyper_parallel.core.communication.agreement import on_first_rank
from hyper_parallel.core.communication.patience import on_first_rank_outside_timeout
from hyper_parallel.errors import CheckpointError, RunError
from hyper_parallel.trainer.loop import TrainingLoop
from hyper_parallel.trainer.state.folder import RunFolder

logger = logging.getLogger(__name__)


def hand_over(loop: TrainingLoop, saver: Saver) -> None:
    """Call on every rank, when training has ended. The model then has the weights that are exported."""
    config, folder, best = loop.prepared.config, loop.prepared.folder, loop.best

    def reach(stage: str) -> None:
        if loop.is_finished:  # one that was stopped goes on when it is started again
            on_first_rank_outside_timeout(lambda: folder.update_record(stage=stage, best_step=best and best.step))

    if config.output.export:
        reach("exporting")
        if loop.is_finished and loop.prepared.takes_checkpoints:
            _keep_last_weights(loop, saver)
    if best:
        logger.info("The best %s is %.4g, after step %d.", config.train.best, best.value, best.step)
        if best.step != loop.step:
            checkpoint = open_checkpoint(folder.checkpoints.path_of(best.step), dist.group.WORLD, only_model=True)
            restore_weights(checkpoint, loop.model)
    if config.output.export:
        try:
            export_model(loop.model, loop.prepared.description, folder.model, best.step if best else loop.step)
        except RunError as error:
            if loop.is_finished and on_first_rank(lambda: bool(folder.exported_checkpoint()), dist.group.WORLD):
                raise RunError(f"{error} The training is saved, so the same command only exports again.") from None
            raise
        _announce(config, folder)
    reach("finished")


def export_if_missing(config: RunConfig, folder: RunFolder) -> None:
    """For a run that has finished. It needs no other rank."""
    if not config.output.export or folder.has_model():
        logger.info("This run has finished already. Its results are in %s.", folder.path)
        return
    checkpoint = folder.exported_checkpoint()
    if checkpoint is None:
        raise CheckpointError(
            f"This run has finished, but {folder.model} is gone, and no checkpoint has its weights. To train "
            "again, set output.resume to one of its checkpoints, or to never."
        )
    logger.info("This run has trained to its end, so %s is only exported.", checkpoint)
    dtype, trust = config.output.export_dtype, config.model.trust_remote_code
    merge = config.output.merge_adapter
    export_checkpoint(
        checkpoint, folder.model, dtype=DTYPES.get(dtype) or "source", merge=merge, trust_remote_code=trust
    )
    folder.update_record(export_dtype=dtype, merge_adapter=merge)
    _announce(config, folder)


def _keep_last_weights(loop: TrainingLoop, saver: Saver) -> None:
    """The export matters more, so this neither takes its room nor keeps it from being tried."""
    folder, description = loop.prepared.folder, loop.prepared.description
    if on_first_rank(lambda: bool(folder.final_checkpoint()), dist.group.WORLD):
        return
    needed = master_bytes(loop.model, description) + export_bytes(loop.model, description)
    try:
        if on_first_rank(lambda: folder.free_bytes() < needed, dist.group.WORLD):
            raise RunError(f"The disk has no room for {folder.last_weights} beside the export.")
        saver.save(folder.last_weights, loop.step, {}, {})
        saver.wait()
    except RunError as error:
        logger.warning("%s So the last step's weights are not kept for another export.", error)


def _announce(config: RunConfig, folder: RunFolder) -> None:
    logger.info(
        "The %s is in %s.",
        "adapter" if config.model.lora and not config.output.merge_adapter else "model",
        folder.model,
    )
    if (base_config := folder.model / BASE_CONFIG_FOLDER).is_dir():
        logger.info("Load its base with the config in %s, or it may compute something else.", base_config)
