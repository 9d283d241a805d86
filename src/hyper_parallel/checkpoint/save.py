"""Writing checkpoints while training goes on.

Not with `torch.distributed.checkpoint`. Its index is a pickle, so opening a checkpoint can run code; it keeps no
checksums, so damaged weights would load; and it reads a rank's part from a `DTensor`'s placements, which cannot
describe a fused projection under `tp`. A `Layout` can.
"""

import copy
import math
import shutil
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed import ProcessGroup

from hyper_parallel.checkpoint.description import Description, NoDescription
from hyper_parallel.checkpoint.huggingface.safetensors_files import DTYPE_NAMES, bytes_of, lay_out
from hyper_parallel.checkpoint.manifest import (
    CONFIG_FOLDER,
    Manifest,
    Section,
    StoredBox,
    StoredFile,
    StoredTensor,
    box_key,
    file_name,
    new_checksum,
)
from hyper_parallel.checkpoint.snapshot import OptimizerState, Part, Snapshots
from hyper_parallel.core.communication.agreement import broadcast_json, gather_json
from hyper_parallel.core.communication.patience import outside_timeout
from hyper_parallel.core.communication.side_group import side_group
from hyper_parallel.core.torch_private import set_timeout
from hyper_parallel.disk import flush, publish, sync_tree
from hyper_parallel.errors import RunError
from hyper_parallel.platform import backend_seconds
from hyper_parallel.threads import in_background

Receipt = dict[str, Any]
"""What a rank wrote, or why it could not."""


class Saver:
    """Make it on every rank, and call it on every rank."""

    def __init__(self, model: nn.Module, description: Description | NoDescription, timeout_s: float = 600.0) -> None:
        self._model = model
        self._group, self._snapshots = side_group(), Snapshots()
        set_timeout(self._group, backend_seconds(timeout_s))
        self._writing: Future[None] | None = None
        self._news = threading.Event()
        self._left_out, self._record = description.left_out(model), description.record
        self._files = description.files if self._group.rank() == 0 else {}  # now, while no thread uses the tokenizer

    def save(
        self,
        folder: Path,
        step: int,
        optimizer_state: OptimizerState,
        state: Mapping[str, Any],
        afterwards: Callable[[], None] = lambda: None,
    ) -> None:
        """Return once the earlier save has ended and this one has its snapshot. `folder` appears whole or not at all.

        Args:
            state: Anything else that JSON can hold. The first rank's is saved.
            afterwards: Called on the first rank, in the background, once `folder` is there.
        """
        self.wait()
        parts = self._snapshots.take(self._model, optimizer_state, self._left_out)
        manifest = partial(Manifest, step=step, state=copy.deepcopy(state), model=self._record)
        self._writing = in_background(partial(self._write, folder, parts, manifest, afterwards), "checkpoint writer")
        self._writing.add_done_callback(lambda _: self._news.set())

    def wait(self) -> None:
        """Until the last save has ended. If it failed on any rank, this raises on all."""
        writing, self._writing = self._writing, None
        if writing:
            while not writing.done():  # each answer of all ranks wakes it, so a watchdog sees only a real standstill
                self._news.wait()
                self._news.clear()
            writing.result()

    @property
    def has_failed(self) -> bool:
        """Ranks may learn of it in different steps, so they must agree before they `wait`."""
        return bool(self._writing and self._writing.done() and self._writing.exception())

    def _write(
        self, folder: Path, parts: list[Part], manifest: Callable[..., Manifest], afterwards: Callable[[], None]
    ) -> None:
        group = self._group
        # A name of its own, since ranks of a killed run may write to theirs for a moment longer.
        draft = folder.with_name(f".{folder.name}.{broadcast_json(uuid.uuid4().hex[:8], group)}.partial")
        parts = _without_copies(parts, group)

        def write_own() -> Receipt:
            try:
                return _write_parts(draft, parts, group.rank())
            except Exception as error:  # whatever it is, the draft can go only once all ranks are done with it
                return {"error": f"{type(error).__name__}: {error}"}

        receipts = gather_json(outside_timeout(write_own, group, self._news.set), group, only_to_first=True)

        def finish() -> None:
            try:
                self._finish(draft, receipts, manifest)
                publish(draft, folder)
            except (OSError, RunError) as error:
                shutil.rmtree(draft, ignore_errors=True)
                raise RunError(
                    f"The checkpoint {folder} could not be written: {error}. The earlier ones are as they were."
                ) from None
            afterwards()

        outside_timeout(finish if group.rank() == 0 else lambda: None, group, self._news.set)

    def _finish(self, draft: Path, receipts: Sequence[Receipt], manifest: Callable[..., Manifest]) -> None:
        files: dict[str, Any] = {}
        for rank, receipt in enumerate(receipts):
            if "error" in receipt:
                raise RunError(f"rank {rank} met {receipt['error']}")
            if not all((draft / name).exists() for name in receipt["files"]):
                raise RunError(f"rank 0 cannot see the files of rank {rank}, so the hosts do not share this folder")
            files |= receipt["files"]
        for name, content in self._files.items():
            files[f"{CONFIG_FOLDER}/{name}"] = _write_file(draft / CONFIG_FOLDER / name, [content])
        if self._files:
            sync_tree(draft / CONFIG_FOLDER)
        manifest(files=files, **_index(receipts)).write(draft)


def _without_copies(parts: list[Part], group: ProcessGroup) -> list[Part]:
    """The first rank that has a tensor writes it."""
    held = gather_json([part.name for part in parts if part.may_be_elsewhere], group)
    taken = {name for names in held[: group.rank()] for name in names}
    return [part for part in parts if not (part.may_be_elsewhere and part.name in taken)]


def _write_parts(draft: Path, parts: list[Part], rank: int) -> Receipt:
    files = {}
    for section in dict.fromkeys(part.section for part in parts):
        boxes = {box_key(part.name, part.start): part.values for part in parts if part.section == section}
        header, starts = lay_out(boxes)
        name = file_name(section, rank)
        files[name] = _write_file(draft / name, [header, *(bytes_of(boxes[key]) for key in starts)]).model_dump()
    listed = [(p.section, p.name, p.shape, DTYPE_NAMES[p.values.dtype], p.start, p.values.shape) for p in parts]
    return {"files": files, "boxes": listed}


def _write_file(path: Path, pieces: Iterable[bytes | memoryview]) -> StoredFile:
    checksum = new_checksum()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for piece in pieces:
            checksum.update(piece)
            file.write(piece)
        flush([file])
        return StoredFile(bytes=file.tell(), xxh128=checksum.hexdigest())


def _index(receipts: Sequence[Receipt]) -> dict[str, Any]:
    """The manifest's `tensors` and `tilings`."""
    boxes_of = defaultdict(list)
    for rank, receipt in enumerate(receipts):
        for section, name, shape, dtype, start, size in receipt["boxes"]:
            boxes_of[section, name, tuple(shape), dtype].append(StoredBox(rank, tuple(start), tuple(size)))
    tensors: defaultdict[Section, dict[str, StoredTensor]] = defaultdict(dict)
    tilings: dict[tuple[StoredBox, ...], int] = {}
    for (section, name, shape, dtype), boxes in boxes_of.items():
        if (held := sum(math.prod(box.size) for box in boxes)) != math.prod(shape):
            raise RunError(f"the ranks hold {held} values of {name}, which has {math.prod(shape)}")
        tiling = tilings.setdefault(tuple(boxes), len(tilings))
        tensors[section][name] = StoredTensor(shape=shape, dtype=dtype, tiling=tiling)
    return {"tensors": tensors, "tilings": list(tilings)}
