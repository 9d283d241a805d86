"""The whole of a model that the ranks hold parts of, which rank 0 gets to see one tensor at a time."""

import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from hyper_parallel.checkpoint.huggingface.model_files import Fetch
from hyper_parallel.checkpoint.huggingface.safetensors_files import DTYPE_NAMES, DTYPES
from hyper_parallel.core.communication.agreement import gather_json
from hyper_parallel.core.communication.patience import outside_timeout
from hyper_parallel.core.dtensor.layout import layout_of
from hyper_parallel.core.fully_shard.saving import pipeline_of
from hyper_parallel.core.modules import names_by_tensor
from hyper_parallel.core.torch_private import copy_without_hooks, local_of
from hyper_parallel.errors import RunError
from hyper_parallel.models.building.dropout import config_with_dropout
from hyper_parallel.platform import get_platform
from hyper_parallel.threads import in_background

_WRITER = 0


class WholeModel:
    """Make it on every rank."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._own, self._pipeline = model, model.state_dict(keep_vars=True), pipeline_of(model)
        self._first_holder: dict[str, int] = {}
        self.tensors: dict[str, nn.Parameter] = {}
        """Of all stages, in their stock shapes and with their ties, on the meta device."""
        names_of = names_by_tensor(self._own)
        own = [
            (name, names_of[each][0], layout_of(each).shape, DTYPE_NAMES[each.dtype], each.requires_grad)
            for name, each in self._own.items()
        ]
        for stage, held in enumerate(gather_json(own, self._pipeline)):
            for name, first, shape, dtype, is_trained in held:
                like = nn.Parameter(torch.empty(shape, dtype=DTYPES[dtype], device="meta"), is_trained)
                self.tensors[name] = self.tensors.setdefault(first, like)
                self._first_holder.setdefault(name, stage)

    def names_in_parts(self) -> list[str]:
        """Of the tensors that some rank does not hold whole. Ranks agree on them."""
        return [name for name in self.tensors if self._pipeline or isinstance(self._own[name], DTensor)]

    def as_stock(self, values: Mapping[nn.Parameter, nn.Parameter] | None = None) -> Any:
        """A copy of the modules to save, not to call: `tensors`, or their `values`, take the place of the parts."""
        stock = copy_without_hooks(self._model)
        for module in stock.modules():
            vars(module).pop("save_pretrained", None)
            if isinstance(module, PreTrainedModel):
                module.config = config_with_dropout(module)
        for name in self.names_in_parts():
            (owner, _, attribute), like = name.rpartition("."), self.tensors[name]
            setattr(stock.get_submodule(owner), attribute, (values or {}).get(like, like))
        return stock

    def stream(self, fetches: Iterable[tuple[str, torch.dtype]], write: Callable[[Fetch], object]) -> None:
        """Rank 0 runs `write`, which makes these `fetches` in their order. A failure is raised on all."""
        is_writer = dist.get_rank() == _WRITER
        with closing(_Writer(write if is_writer else lambda _: None)) as writer:
            for name, dtype in fetches:
                # A timeout runs from when a call is queued, so no rank may get ahead of the writer.
                outside_timeout(writer.wait)
                whole = self._fetch(name, dtype)
                if is_writer:
                    writer.hand(whole.cpu())
            outside_timeout(writer.wait)

    def _fetch(self, name: str, dtype: torch.dtype) -> Tensor:
        """Every rank takes part, and the result is right on the writer."""
        whole: Tensor = self.tensors[name]
        holder, pipeline = self._first_holder[name], self._pipeline
        if name in self._own:  # a stage's first rank is the first of every group that it is in
            whole = layout_of(self._own[name]).assemble(local_of(self._own[name]).detach().to(dtype), owner=0)
        if pipeline and holder and _WRITER in dist.get_process_group_ranks(pipeline):
            device = get_platform().device
            if pipeline.rank() == holder:
                dist.send(whole.to(device).view(-1).view(torch.uint8), group=pipeline, group_dst=0)
            elif pipeline.rank() == 0:
                whole = torch.empty(whole.shape, dtype=dtype, device=device)
                dist.recv(whole.view(-1).view(torch.uint8), group=pipeline, group_src=holder)
        return whole


class _Writer:
    """A thread, so that this rank goes on answering the others while it waits for the disk."""

    def __init__(self, write: Callable[[Fetch], object]) -> None:
        self._tensors: SimpleQueue[Tensor | None] = SimpleQueue()
        self._is_idle = threading.Event()
        self._writing = in_background(lambda: write(self._next), "export writer")
        self._writing.add_done_callback(lambda _: self._is_idle.set())

    def wait(self) -> None:
        """Until it needs a tensor or has ended. This raises its error."""
        self._is_idle.wait()
        if self._writing.done():
            self._writing.result()

    def hand(self, tensor: Tensor) -> None:
        self._is_idle.clear()
        self._tensors.put(tensor)

    def close(self) -> None:
        self._tensors.put(None)

    def _next(self, _name: str, _dtype: torch.dtype) -> Tensor:
        self._is_idle.set()
        if (tensor := self._tensors.get()) is None:
            raise RunError("The export was broken off.")
        return tensor
