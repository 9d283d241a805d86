"""A ring of connections by which each rank learns of its neighbour's death."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from hyper_parallel.network import explaining_gloo_failures
from hyper_parallel.platform import backend_timeout

_FOREVER = timedelta(days=365)  # given to each wait, since `set_timeout` does not reach gloo's sends and receives
_FAREWELL, _TOKEN = 0, 1  # tags


class Lifeline:
    """Make it on every rank, of two or more. Each link is a group of two, so its cost does not grow with the world."""

    def __init__(self, timeout_s: float) -> None:
        self._rank, size = dist.get_rank(), dist.get_world_size()
        self.preceding = (self._rank - 1) % size
        links: dict[int, ProcessGroup] = {}
        with explaining_gloo_failures():
            for sender in (*range(0, size, 2), *range(1, size, 2)):  # in the ring's order, each would wait for the last
                links[sender] = dist.new_group([sender, (sender + 1) % size], backend_timeout(timeout_s), "gloo")
        self._incoming, self._outgoing = links[self.preceding], links[self._rank]

    def barrier(self) -> None:
        """With no timeout. The token's first lap tells rank 0 that all have come, and its second tells the others."""
        for _ in range(2):
            for act in (self._send, self._receive) if self._rank == 0 else (self._receive, self._send):
                act(_TOKEN)

    def say_farewell(self) -> None:
        self._send(_FAREWELL)

    def ends_in_farewell(self) -> bool:
        """Wait for the end of the preceding rank.

        The kernel closes a dead process's sockets, so unlike a missed heartbeat this is never a false alarm.
        """
        try:
            self._receive(_FAREWELL)
        except RuntimeError:
            return False
        return True

    def _send(self, tag: int) -> None:
        self._outgoing.send([torch.zeros(1, device="cpu")], 1 - self._outgoing.rank(), tag).wait(_FOREVER)

    def _receive(self, tag: int) -> None:
        self._incoming.recv([torch.zeros(1, device="cpu")], 1 - self._incoming.rank(), tag).wait(_FOREVER)
