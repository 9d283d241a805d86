"""The checked arguments of one `fully_shard` call."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh

from hyper_parallel.core.fully_shard.policies import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from hyper_parallel.core.fully_shard.states import OptimizerLevel
from hyper_parallel.errors import ConfigError
from hyper_parallel.platform import Platform, get_platform

TRANSPORTS = ("auto", "process_group", "peer_memory")


@dataclass(frozen=True)
class ShardOptions:
    mesh: DeviceMesh
    zero_stage: OptimizerLevel
    reshard_after_forward: bool | int | None
    mp_policy: MixedPrecisionPolicy
    offload_policy: OffloadPolicy
    comm_async: bool
    comm_fusion: bool
    bucket_size: int | None
    transport: str | type
    """One of `TRANSPORTS`, or a subclass of `Transport`."""
    bf16_reduce: bool = False
    custom_all_gather: Any = None
    custom_reduce_scatter: Any = None

    def __post_init__(self) -> None:
        if self.mesh.ndim not in (1, 2):
            raise ConfigError(
                f"fully_shard got a mesh of shape {tuple(self.mesh.shape)}. "
                "Pass a 1-D mesh to shard over, or a 2-D mesh to replicate over its first axis and shard over its last."
            )
        if not isinstance(self.offload_policy, OffloadPolicy | fsdp.OffloadPolicy):
            raise ConfigError(
                f"offload_policy={self.offload_policy!r} is no policy. Pass CPUOffloadPolicy() or nothing."
            )
        self._check_reshard_after_forward()
        self._check_transfers()
        if self.bf16_reduce:
            self.refuse_peer_memory("bf16_reduce")
        if self.has_custom_collectives and self.transport not in ("auto", "process_group"):
            raise ConfigError(f"transport={self.transport} would not call a custom collective. Leave one of them out.")
        if self.bf16_reduce and self.custom_reduce_scatter is not None:
            raise ConfigError("bf16_reduce would not call a custom reduce-scatter. Leave one of them out.")

    @property
    def has_custom_collectives(self) -> bool:
        return self.custom_all_gather is not None or self.custom_reduce_scatter is not None

    @cached_property
    def platform(self) -> Platform:
        return get_platform(self.mesh.device_type)

    @cached_property
    def is_offloaded(self) -> bool:
        return isinstance(self.offload_policy, CPUOffloadPolicy | fsdp.CPUOffloadPolicy)

    @property
    def is_pinned(self) -> bool:
        return self.platform.is_accelerator and getattr(self.offload_policy, "pin_memory", False)

    @property
    def home(self) -> torch.device:
        """Where shards and their gradients live."""
        return torch.device("cpu") if self.is_offloaded else self.platform.device

    @property
    def post_forward_size(self) -> int | None:
        """The size of the smaller group that keeps the weights between forward and backward, if there is one."""
        size = self.reshard_after_forward
        return None if size is None or isinstance(size, bool) or size in (1, self.mesh.shape[-1]) else size

    def reshards_after_forward(self, is_root: bool) -> bool:
        choice = self.reshard_after_forward
        if choice is None:  # the root's weights are the first that backward needs
            return self.zero_stage is OptimizerLevel.SHARD_OPT_GRAD_PARAM and not is_root
        return choice if isinstance(choice, bool) else choice > 1

    def refuse_peer_memory(self, argument: str) -> None:
        if self.transport == "peer_memory":
            raise ConfigError(
                f"{argument} makes messages smaller, and transport=peer_memory sends none. Leave one of them out."
            )

    def _check_reshard_after_forward(self) -> None:
        choice, ranks = self.reshard_after_forward, self.mesh.shape[-1]
        if choice is None:
            return
        if not isinstance(choice, bool) and (not isinstance(choice, int) or choice < 1 or ranks % choice):
            sizes = ", ".join(str(size) for size in range(1, ranks + 1) if ranks % size == 0)
            raise ConfigError(
                f"reshard_after_forward={choice!r} does not divide the {ranks} ranks that shard. "
                f"Use True, False or one of {sizes}."
            )
        if self.zero_stage is not OptimizerLevel.SHARD_OPT_GRAD_PARAM and self.reshards_after_forward(is_root=False):
            raise ConfigError(
                f"reshard_after_forward={choice!r} frees the weights that {self.zero_stage.name} keeps. "
                "Leave it out, or use level=OptimizerLevel.SHARD_OPT_GRAD_PARAM."
            )

    def _check_transfers(self) -> None:
        if self.bucket_size is not None:
            if type(self.bucket_size) is not int or self.bucket_size < 1:
                raise ConfigError(f"bucket_size={self.bucket_size!r} is no size. Pass a positive number of bytes.")
            if not self.comm_fusion:
                raise ConfigError(
                    "bucket_size limits fused transfers, but comm_fusion is False. Leave one of them out."
                )
        if not isinstance(self.transport, type) and self.transport not in TRANSPORTS:
            raise ConfigError(f"transport={self.transport!r} is unknown. Use one of {', '.join(TRANSPORTS)}.")
        if self.transport == "peer_memory" and self.platform.is_accelerator:
            raise ConfigError(
                f"transport=peer_memory is for CPU ranks, and these are on {self.mesh.device_type}. "
                "Use transport=auto or process_group."
            )
