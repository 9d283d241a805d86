"""torch's pipeline stages and schedules, which also take HyperParallel's arguments and its `run`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup, pipelining
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.core.communication.collectives import all_ranks
from hyper_parallel.core.nested import tensors_in
from hyper_parallel.core.optimizer.clip import pipelines_by_hand
from hyper_parallel.errors import ConfigError, DataError
from hyper_parallel.platform import get_platform

_OF_THE_STEP = ("target", "losses", "return_outputs", "loss_kwargs")


class PipelineStage(pipelining.PipelineStage):
    """`stage_num` is torch's `num_stages`, and a `mesh` of one axis gives the group. The device is the rank's."""

    def __init__(
        self,
        submodule: nn.Module,
        stage_index: int,
        stage_num: int | None = None,
        device: torch.device | str | None = None,
        *args: Any,
        num_stages: int | None = None,
        group: ProcessGroup | None = None,
        mesh: DeviceMesh | None = None,
        **kwargs: Any,
    ) -> None:
        stages = _one_of(stage_num=stage_num, num_stages=num_stages)
        device = torch.device(device or get_platform().device)
        device = get_platform(device.type).device if device.index is None else device
        kwargs["group"] = group if mesh is None or group is not None else mesh.get_group()
        super().__init__(submodule, stage_index, stages, device, *args, **kwargs)
        pipelines_by_hand[submodule] = self.group or all_ranks()[0]


class _WithRun:
    """With a `loss_fn`, this is torch's schedule. Without one, the last stage returns the loss itself."""

    eval: Callable[..., Any]
    _first_shapes: list[tuple[int, ...]] | None = None

    def _start(
        self, stages: Any, counts: tuple[int | None, int | None], loss_fn: Any, args: Any, kwargs: dict[str, Any]
    ) -> None:
        self.micro_batch_num = _one_of(micro_batch_num=counts[0], n_microbatches=counts[1])
        self._is_loss_returned = loss_fn is None
        self._cuts_rows = not (args or kwargs.get("args_chunk_spec") or kwargs.get("kwargs_chunk_spec"))
        if loss_fn is None:
            loss_fn, kwargs = _returned_loss, {"scale_grads": False} | kwargs
        super().__init__(stages, self.micro_batch_num, loss_fn, *args, **kwargs)  # type: ignore[call-arg]

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """torch's stages receive into buffers of the first micro-batch's shape, and do not notice another."""
        by_name = {name: each for name, each in kwargs.items() if name not in _OF_THE_STEP}
        shapes = [tuple(each.shape) for each in tensors_in(args or sorted(by_name.items())) if each.ndim]
        if self._cuts_rows and (uneven := [shape[0] for shape in shapes if shape[0] % self.micro_batch_num]):
            raise DataError(
                f"{uneven[0]} rows do not make {self.micro_batch_num} micro-batches of one size. Pad or drop the rest."
            )
        self._first_shapes = self._first_shapes or shapes
        if shapes != self._first_shapes:
            raise DataError(
                f"These stages keep the shapes of their first batch, {self._first_shapes}, and this one has {shapes}. "
                "Pad it, or make other stages and another schedule of the same modules."
            )
        return super().step(*args, **kwargs)  # type: ignore[misc]

    def run(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        """One step, whose gradients are summed over the micro-batches. The last stage's rank gets their losses.

        Tensors are cut along their first dimension. `args` go to the first stage, and `kwargs` to all of this rank's.
        """
        if not self._is_loss_returned:
            raise ConfigError("run() takes the loss from the last stage, and this schedule has a loss_fn. Call step().")
        losses: list[Tensor] = []
        passes = self.step if torch.is_grad_enabled() else self.eval
        passes(*args, target=torch.empty(self.micro_batch_num), losses=losses, return_outputs=False, **kwargs)
        return [loss.detach() for loss in losses]


class Schedule1F1B(_WithRun, pipelining.Schedule1F1B):
    """For one stage on each rank."""

    def __init__(
        self,
        stage: pipelining.PipelineStage | Sequence[pipelining.PipelineStage],
        micro_batch_num: int | None = None,
        loss_fn: Callable[..., Tensor] | None = None,
        *args: Any,
        n_microbatches: int | None = None,
        **kwargs: Any,
    ) -> None:
        stages = stage if isinstance(stage, Sequence) else [stage]
        if len(stages) != 1:
            raise ConfigError(f"Schedule1F1B got {len(stages)} stages for this rank. Use ScheduleInterleaved1F1B.")
        self._start(stages[0], (micro_batch_num, n_microbatches), loss_fn, args, kwargs)


class ScheduleInterleaved1F1B(_WithRun, pipelining.ScheduleInterleaved1F1B):
    """For several stages on each rank. Stage `i` is on rank `i % ranks`."""

    def __init__(
        self,
        stages: Sequence[pipelining.PipelineStage],
        micro_batch_num: int | None = None,
        loss_fn: Callable[..., Tensor] | None = None,
        *args: Any,
        n_microbatches: int | None = None,
        **kwargs: Any,
    ) -> None:
        self._start(list(stages), (micro_batch_num, n_microbatches), loss_fn, args, kwargs)


def _returned_loss(output: Any, _target: Tensor) -> Tensor:
    return tensors_in(output)[0].sum()


def _one_of(**spellings: int | None) -> int:
    given = [value for value in spellings.values() if value is not None]
    if len(given) != 1:
        raise ConfigError(f"Pass either {' or '.join(spellings)}.")
    return given[0]
