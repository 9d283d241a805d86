"""One rank's part of a run, from the config to the exported model."""

import logging
import math
from contextlib import ExitStack, suppress

import torch.distributed as dist
from torch import nn

from hyper_parallel.blueprint import DTYPES, Blueprint, resolve_auto
from hyper_parallel.checkpoint.description import Description
from hyper_parallel.checkpoint.export import export_bytes
from hyper_parallel.checkpoint.save import Saver
from hyper_parallel.config import RunConfig
from hyper_parallel.core.agreement import gather_json
from hyper_parallel.core.patience import on_first_rank_outside_timeout
from hyper_parallel.data import (
    PreparedData,
    frozen_end_token_warning,
    load_tokenizer,
    outside_timeout,
    prepare_on_ranks,
)
from hyper_parallel.data.fetch import fetch_on_ranks
from hyper_parallel.distributed import plan_of
from hyper_parallel.errors import ConfigError, HyperParallelError, RunError, RunStopped
from hyper_parallel.host import tune_cpu_rank
from hyper_parallel.launch.hangs import name_ranks
from hyper_parallel.launch.rendezvous import launch_time
from hyper_parallel.launch.signals import StopRequest, stop_requests
from hyper_parallel.platform import get_platform
from hyper_parallel.trainer.auto import fit_to_devices
from hyper_parallel.trainer.callbacks.progress import progress
from hyper_parallel.trainer.callbacks.reporters import check_reporters, reporters
from hyper_parallel.trainer.callbacks.saving import Saving, Votes
from hyper_parallel.trainer.exporting import export_again, export_trained, keep_last_weights
from hyper_parallel.trainer.loop import NotFiniteError, TrainingLoop
from hyper_parallel.trainer.out_of_memory import Expectation, explaining_out_of_memory
from hyper_parallel.trainer.state.folder import RunFolder
from hyper_parallel.trainer.state.records import RunRecord
from hyper_parallel.trainer.state.resume import Start, StartFinder
from hyper_parallel.verify.preflight import check_before_training

logger = logging.getLogger(__name__)


def train(config: RunConfig) -> None:
    """Call on every rank. It raises `RunStopped` if it saved and stopped before the end."""
    get_platform().join_world(config.parallel.timeout_s)
    with explaining_out_of_memory(config) as expectation, ExitStack() as cleanup:
        run = _Run(config, expectation)
        cleanup.callback(run.folder.unlock)
        if start := run.find_start():
            run.go_on_from(start)
        elif config.output.export and not on_first_rank_outside_timeout(run.folder.has_model):
            export_again(config, run.folder)
            logger.info("The %s is in %s.", "adapter" if config.model.lora else "model", run.folder.model)
        else:
            logger.info("This run has finished already. Its results are in %s.", run.folder.path)


class _Run:
    def __init__(self, given: RunConfig, expectation: Expectation) -> None:
        self._expectation = expectation
        self._launch_time = on_first_rank_outside_timeout(launch_time)
        self._is_batch_auto = given.train.global_batch == "auto"
        config = self._config = resolve_auto(given, get_platform())
        if config.data.streaming and not config.train.steps:
            raise ConfigError("data.streaming=true needs train.steps, because a stream's length is unknown. Set it.")
        check_reporters(config)
        self.folder = RunFolder(config)
        on_first_rank_outside_timeout(self.folder.check)
        config, self._forecast = fit_to_devices(config)
        self._config = config
        expectation.config, expectation.peaks_gib = config, self._forecast.peaks_gib
        fetch_on_ranks(config)
        self._blueprint, tokenizer = outside_timeout(
            lambda: (Blueprint.of(config), load_tokenizer(config.model, config.data))
        )
        vocab_size = self._blueprint.text_config.vocab_size
        self._data = prepare_on_ranks(config.data, tokenizer, vocab_size=vocab_size, seed=config.train.seed)
        self._blueprint.check_length(self._data.longest_row)
        if warning := frozen_end_token_warning(self._blueprint.model, tokenizer, self._data.end_token_ids):
            logger.warning("%s", warning)
        export_dtype = DTYPES.get(config.output.export_dtype)
        self._description = Description(
            self._blueprint.source, config.model.lora, tokenizer, export_dtype, self._data.end_token_ids
        )

    def find_start(self) -> Start | None:
        on_first_rank_outside_timeout(self.folder.lock)
        finder = StartFinder(self._config, self.folder, self._data.description, self._is_batch_auto)
        return finder.find(self._launch_time)

    def go_on_from(self, start: Start) -> None:
        config = self._config = self._config.with_values({"train.global_batch": start.global_batch})
        self._expectation.config = config
        if compiles := self._forecast.compiling_pays(config, self._data):
            logger.info("auto chose train.compile=true, so the first step takes a minute or so.")
        model = self._blueprint.build(start.checkpoint, tries_compiling=compiles)
        if not get_platform().is_accelerator:  # only now, since preparing the data may use every core
            tune_cpu_rank()
        check_before_training(config, model)
        loop = TrainingLoop(config, model, self._data, start)
        saver = Saver(model, self._description, config.parallel.timeout_s)
        _describe(config, model, self._data, start, loop.total_steps)
        record = self._start_folder(model, start)
        if not start.step and (held_out := loop.evaluate()):
            logger.info("Held-out loss before training: %.4f", held_out["eval_loss"])
            loop.check(held_out)

        with stop_requests(is_deferred=True) as request:
            stop = self._train(loop, start, saver, request)
            for note in loop.batches.notes():
                logger.info("%s", note)
            if stop:
                on_first_rank_outside_timeout(self.folder.unlock)  # and no rank exits before the reporters have closed
                raise stop
            if config.output.export:
                on_first_rank_outside_timeout(
                    lambda: self.folder.write_record(record.model_copy(update={"stage": "exporting"}))
                )
                if _takes_checkpoints(config):
                    keep_last_weights(model, self._description, saver, self.folder, loop.step)
                export_trained(model, self._description, self.folder)
                logger.info("The %s is in %s.", "adapter" if config.model.lora else "model", self.folder.model)
            on_first_rank_outside_timeout(
                lambda: self.folder.write_record(record.model_copy(update={"stage": "finished"}))
            )

    def _start_folder(self, model: nn.Module, start: Start) -> RunRecord:
        output = self._config.output
        record = RunRecord(
            lineage=start.state.lineage,
            launch_time=self._launch_time,
            export_dtype=output.export_dtype if output.export else None,
        )
        room = export_bytes(model, self._description) if output.export else 0
        checkpoint = start.checkpoint.folder if start.checkpoint else None
        on_first_rank_outside_timeout(
            lambda: self.folder.start(self._config, record, checkpoint, start.step, start.is_branch, room)
        )
        if _takes_checkpoints(self._config):
            sees_it = gather_json(self.folder.config_file.exists(), dist.group.WORLD)
            if blind := [rank for rank, sees in enumerate(sees_it) if not sees]:
                raise ConfigError(
                    f"{name_ranks(blind)} cannot see {output.setting('dir')}, and every rank writes its part of a "
                    "checkpoint. Choose a folder that all hosts share, or train without: output.save_minutes=null."
                )
        return record

    def _train(self, loop: TrainingLoop, start: Start, saver: Saver, request: StopRequest) -> RunStopped | None:
        saving, stop = Saving(self._config, self.folder, saver, request, self._launch_time), None
        with ExitStack() as open_reporters:
            outlets = []
            if get_platform().get_rank() == 0:
                outlets = [*reporters(self._config, self.folder, start), progress(start.step, loop.total_steps)]
            reports = [open_reporters.enter_context(outlet) for outlet in outlets]
            try:
                for metrics, votes in loop.run(saving.votes):
                    if self._forecast.at_peak_s:
                        metrics["mfu"] = self._forecast.at_peak_s * metrics["tokens_per_s"]
                    for report in reports:
                        report(metrics)
                    loop.check(metrics)
                    if stop := saving.after_step(loop, Votes(*votes)):
                        break
            except HyperParallelError as error:
                with suppress(Exception):  # the ranks are well, so a save under way can end
                    saver.wait()
                if isinstance(error, NotFiniteError):
                    what_is_left = on_first_rank_outside_timeout(lambda: self.folder.go_back_to(loop.sound_step))
                    raise RunError(f"{error} Nothing is exported.{what_is_left}") from None
                raise
            saver.wait()
        return stop


def _takes_checkpoints(config: RunConfig) -> bool:
    output = config.output
    return bool(output.save_every or output.save_minutes or output.keep_every or config.train.max_minutes)


def _describe(config: RunConfig, model: nn.Module, data: PreparedData, start: Start, total_steps: int) -> None:
    plan = plan_of(model)
    total = sum(math.prod(each.shape) for each in plan.parameters.values())
    trainable = sum(math.prod(each.shape) for each in plan.parameters.values() if each.trainable)
    logger.info(
        f"{plan.architecture}: {total:,} parameters, {trainable:,} of them trained, in {config.train.precision} "
        f"on {plan.world_size} x {get_platform().device_type} ({plan.summary})."
    )
    logger.info(f"Data: {data.summary} Steps: {total_steps:,}, of {config.train.global_batch} rows.")
    for note in data.notes:
        logger.info("%s", note)
    if start.checkpoint:
        logger.info("Resuming after step %d, from %s.", start.step, start.checkpoint.folder)
        if start.state.precision != config.train.precision:
            logger.warning("It was saved in %s, and goes on in %s.", start.state.precision, config.train.precision)
