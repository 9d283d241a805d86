"""Pipeline balancing: the blocks of each stage and the recomputation of each block, chosen together."""

from hyper_parallel.auto_parallel.sapp_ppb.balance import Balanced, Block, Option, Room, balance

__all__ = ["Balanced", "Block", "Option", "Room", "balance"]
