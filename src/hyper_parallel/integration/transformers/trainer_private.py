"""Every private name of transformers' Trainer that this package uses. A new release is checked against this file."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils.data import SequentialSampler
from transformers.trainer import SCHEDULER_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from hyper_parallel.core.communication.collectives import groups_of
from hyper_parallel.distributed.apply import parallelism_of
from hyper_parallel.integration.checkpoints import load_model, load_optimizer_and_scheduler, save_checkpoint
from hyper_parallel.integration.whole_state import write_on_first_rank
from hyper_parallel.platform import get_platform


class TrainerInternals(transformers.Trainer):
    """The base of our Trainer, which then needs only public methods."""

    _peers: int
    """The ranks that split one batch."""
    _shuffles = True

    # For subclasses

    def _of_first_peer(self, value: Any, axes: tuple[str, ...] = ("cp", "tp")) -> Any:
        """Peers load the same samples, but a collator may mask or crop them at random."""
        sent = [value]
        for group in groups_of(parallelism_of(self.model).meshes.named[axes]) if self._peers > 1 else ():
            dist.broadcast_object_list(sent, group=group, group_src=0)
        return sent[0]

    def _on_device(self, value: Any) -> Any:
        return self._prepare_input(value)

    def _generate_with(self, defaults: dict[str, Any]) -> None:
        self._gen_kwargs = defaults

    # Training

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        return super()._get_train_sampler(*args, **kwargs) if self._shuffles else SequentialSampler(self.train_dataset)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Only its shards go there, since the whole model may not fit."""

    def _track_num_input_tokens(self, inputs: dict[str, Any]) -> None:
        before = self.state.num_input_tokens_seen
        super()._track_num_input_tokens(inputs)
        self.state.num_input_tokens_seen = before + (self.state.num_input_tokens_seen - before) // self._peers

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        """Our clipping needs no help with those."""
        return False

    # Saving and resuming

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        write_on_first_rank(self.model, lambda state: self._save(output_dir or self.args.output_dir, state_dict=state))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if self.args.save_only_model and self.args.load_best_model_at_end:
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
            save_checkpoint(self.model, None, folder)
        super()._save_checkpoint(model, trial)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        save_checkpoint(self.model, self.optimizer, output_dir)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not load_model(self.model, resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            load_optimizer_and_scheduler(self.optimizer, self.lr_scheduler, checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Tensor ranks must sample alike, although the run that saved may have had none."""
        super()._load_rng_state(checkpoint)
        get_platform().set_random_state(self._of_first_peer(get_platform().random_state(), ("tp",)))

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)
