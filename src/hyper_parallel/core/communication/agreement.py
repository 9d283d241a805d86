"""Small decisions between ranks, sent as JSON. Without a process group, this rank is alone."""

import json
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.core.communication.collectives import broadcast_over, reduce_over, sendable
from hyper_parallel.errors import HyperParallelError, error_named

Result = TypeVar("Result")


def broadcast_json(value: Any, group: ProcessGroup | None) -> Any:
    """The first rank's `value`."""
    if group is None:
        return value
    text = json.dumps(value).encode()
    length = torch.tensor(len(text), device="cpu")
    broadcast_over(length, [group])
    sent = _padded(text if group.rank() == 0 else b"", int(length))
    broadcast_over(sent, [group])
    return _parsed(sent)


def gather_json(value: Any, group: ProcessGroup | None, only_to_first: bool = False) -> list[Any]:
    """Each rank's `value`. With `only_to_first`, the other ranks get none."""
    if group is None:
        return [value]
    text = json.dumps(value).encode()
    longest = reduce_over(torch.tensor(len(text), device="cpu"), [group], dist.ReduceOp.MAX)
    sent = sendable(_padded(text, int(longest)), group)
    rows = [] if only_to_first and group.rank() else [torch.empty_like(sent) for _ in range(group.size())]
    if only_to_first:
        dist.gather(sent, rows or None, group=group, group_dst=0)
    else:
        dist.all_gather(rows, sent, group=group)
    return list(map(_parsed, rows))


def on_first_rank(work: Callable[[], Result], group: ProcessGroup | None) -> Result:
    """Run `work` once. Every rank gets what it returns, or raises the error of ours that it raised."""
    outcome: dict[str, Any] = {}
    if group is None or group.rank() == 0:
        try:
            outcome["result"] = work()
        except HyperParallelError as error:
            outcome["error"] = type(error).__name__, str(error)
    outcome = broadcast_json(outcome, group)
    if "error" in outcome:
        raise error_named(*outcome["error"])
    return outcome["result"]


def on_all_ranks(work: Callable[[], Any], groups: Iterable[ProcessGroup]) -> list[Any]:
    """What `work` returns on each rank that `groups` span together. If it raises on one, all raise."""
    failure = None
    try:
        outcomes = [{"result": work()}]
    except Exception as error:
        failure, kind = error, type(error).__name__
        text = str(error) if isinstance(error, HyperParallelError) else f"Rank {dist.get_rank()} raised {kind}: {error}"
        outcomes = [{"error": (kind, text)}]
    for group in groups:
        outcomes = [each for of_rank in gather_json(outcomes, group) for each in of_rank]
    if failure:
        raise failure
    for outcome in (each for each in outcomes if "error" in each):
        raise error_named(*outcome["error"])
    return [each["result"] for each in outcomes]


def _padded(text: bytes, length: int) -> Tensor:
    return torch.frombuffer(bytearray(text.ljust(length)), dtype=torch.uint8)


def _parsed(text: Tensor) -> Any:
    return json.loads(text.cpu().numpy().tobytes())
