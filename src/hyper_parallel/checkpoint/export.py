"""Exporting a parallel model from the ranks that hold it."""

import threading
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from queue import SimpleQueue

import torch
import torch.distributed as dist
from peft import PeftModel
from torch import Tensor, nn

from hyper_parallel.checkpoint.description import Description
from hyper_parallel.checkpoint.huggingface.folder import Fetch, HubFolder
from hyper_parallel.checkpoint.huggingface.safetensors_files import DTYPE_NAMES, DTYPES
from hyper_parallel.core.agreement import gather_json
from hyper_parallel.core.collectives import groups_of
from hyper_parallel.core.dtensor.layout import layout_of
from hyper_parallel.core.patience import outside_timeout
from hyper_parallel.core.torch_private import local_of
from hyper_parallel.distributed.apply import parallelism_of
from hyper_parallel.errors import RunError
from hyper_parallel.models.lora import adapter_keys
from hyper_parallel.platform import get_platform
from hyper_parallel.threads import in_background

_WRITER = 0


def export_model(model: nn.Module, description: Description, folder: Path) -> None:
    """Call on every rank. `folder` appears whole or not at all, and a failure is raised on all.

    By default tensors have the source's types.
    """
    stages = _Stages(model)
    content = HubFolder(description.source, stages.tensors, stages.adapter_keys, description.export_dtype)

    is_writer = dist.get_rank() == _WRITER
    writer = _Writer(lambda fetch: content.write(folder, model, fetch, description.files) if is_writer else None)
    with closing(writer):
        for name, dtype in content.fetches():
            # A timeout runs from when a call is queued, so no rank may get ahead of the writer.
            outside_timeout(writer.wait)
            whole = stages.fetch(name, dtype)
            if is_writer:
                writer.hand(whole.cpu())
        outside_timeout(writer.wait)


def export_bytes(model: nn.Module, description: Description) -> int:
    """Call on every rank."""
    stages = _Stages(model)
    return HubFolder(description.source, stages.tensors, stages.adapter_keys, description.export_dtype).nbytes


class _Writer:
    """A thread, so that this rank goes on answering the others while it waits for the disk."""

    def __init__(self, write: Callable[[Fetch], None]) -> None:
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


class _Stages:
    """The tensors of the whole model, of which a pipeline gives this rank only some."""

    def __init__(self, model: nn.Module) -> None:
        self._own = model.state_dict(keep_vars=True)
        self._pipeline = next(iter(groups_of(parallelism_of(model).meshes.named["pp"])), None)
        self._first_holder: dict[str, int] = {}
        self.tensors: dict[str, Tensor] = {}
        self.adapter_keys: dict[str, str] = {}
        types = {name: (layout_of(tensor).shape, DTYPE_NAMES[tensor.dtype]) for name, tensor in self._own.items()}
        own_keys = adapter_keys(model) if isinstance(model, PeftModel) else {}
        for stage, (held, keys) in enumerate(gather_json((types, own_keys), self._pipeline)):
            self.adapter_keys |= keys
            for name, (shape, dtype) in held.items():
                self._first_holder.setdefault(name, stage)
                self.tensors[name] = torch.empty(shape, dtype=DTYPES[dtype], device="meta")

    def fetch(self, name: str, dtype: torch.dtype) -> Tensor:
        """Every rank takes part, and the result is right on the writer."""
        whole, holder, pipeline = self.tensors[name], self._first_holder[name], self._pipeline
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
