"""The accelerator of a Trainer whose model is parallel already.

*Peers* are the neighbouring ranks that split one batch by `tp` and `cp`. A *data rank* is one such run of ranks.
"""

from contextlib import ExitStack
from typing import Any, Self, cast

import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import gather_object
from torch import Tensor, nn, optim
from torch.utils.data import DataLoader

from hyper_parallel.core.fully_shard.api import HSDPModule
from hyper_parallel.core.nested import map_tensors
from hyper_parallel.core.optimizer.clip import clip_grad_norm_
from hyper_parallel.errors import ConfigError
from hyper_parallel.integration.optimizers import check_optimizer, step_on_shards
from hyper_parallel.integration.whole_state import gather_to_first_rank


class ParallelAccelerator(Accelerator):
    peers: int
    _data_seed: int

    @classmethod
    def adopt(cls, accelerator: Accelerator, peers: int) -> Self:
        """The Trainer builds its accelerator itself, so this one instance changes its class."""
        accelerator.__class__ = cls
        accelerator.peers = peers
        # Accelerate's default is the seed when a loader is made. By then tp has drawn another for its dropout.
        data_seed = accelerator.dataloader_config.data_seed
        accelerator._data_seed = torch.initial_seed() if data_seed is None else data_seed
        if peers > 1 and accelerator.dispatch_batches:
            raise ConfigError("dispatch_batches gives every rank other rows, which tp and cp cannot use. Unset it.")
        return accelerator

    def prepare(self, *objects: Any, device_placement: Any = None) -> Any:
        prepared = tuple(map(self._prepared, objects))
        return prepared if len(prepared) > 1 else prepared[0]

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        if not isinstance(model, HSDPModule):
            return super().prepare_model(model, device_placement, evaluation_mode)
        if model not in self._models:
            self._models.append(model)
        return model

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        check_optimizer(optimizer)
        step_on_shards(optimizer)
        prepared = super().prepare_optimizer(optimizer, device_placement=False)  # offloaded state stays on the host
        prepared._is_accelerate_prepared = True
        return prepared

    def prepare_data_loader(self, data_loader: DataLoader[Any], *args: Any, **kwargs: Any) -> Any:
        if self.peers == 1 or getattr(data_loader, "_is_accelerate_prepared", False):
            return super().prepare_data_loader(data_loader, *args, **kwargs)
        prepared = prepare_data_loader(
            data_loader,
            num_processes=self.num_processes // self.peers,
            process_index=self.process_index // self.peers,
            split_batches=self.split_batches,
            rng_types=self.rng_types.copy(),
            even_batches=self.even_batches,
            use_seedable_sampler=self.use_seedable_sampler,
            data_seed=self._data_seed,
            use_stateful_dataloader=self.use_stateful_dataloader,
        )
        prepared._is_accelerate_prepared = True
        self._dataloaders.append(prepared)
        return prepared

    def no_sync(self, model: nn.Module) -> Any:
        """Gradients add up in their shards, since whole ones would undo the saving."""
        if not isinstance(model, HSDPModule):
            return super().no_sync(model)
        afterwards = ExitStack()
        for declare in (model.set_is_last_backward, model.set_requires_all_reduce):
            declare(False)
            afterwards.callback(declare, True)
        return afterwards

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        self.unscale_gradients()
        return clip_grad_norm_(parameters, max_norm, norm_type)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Tensor]:
        """Whole on rank 0 and empty elsewhere, as with FSDP."""
        return gather_to_first_rank(model, lambda *_: True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Each sample once."""
        if self.peers == 1:
            return super().gather_for_metrics(input_data, use_gather_object)
        state = self.gradient_state
        kept = slice(state.remainder if state.end_of_dataloader and state.remainder > 0 else None)
        if use_gather_object or not _holds_only_tensors(input_data):
            return gather_object(input_data if self.process_index % self.peers == 0 else [])[kept]

        def gather(own: Tensor) -> Tensor:
            by_rank = self.gather(torch.atleast_1d(own).to(self.device)).unflatten(0, (self.num_processes, -1))
            return cast(Tensor, by_rank[:: self.peers].flatten(0, 1)[kept])

        return map_tensors(gather, input_data)

    def _prepared(self, item: Any) -> Any:
        if isinstance(item, nn.Module):
            return self.prepare_model(item)
        return self.prepare_optimizer(item) if isinstance(item, optim.Optimizer) else super().prepare(item)


def _holds_only_tensors(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_holds_only_tensors, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor)
