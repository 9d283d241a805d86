"""AdamW with 8-bit blockwise moments (Dettmers et al., 2022), by bitsandbytes' kernels on the local shards."""

from collections.abc import Collection, Iterator, Mapping
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ReduceOp
from torch.nn import functional

from hyper_parallel.core.communication.collectives import reduce_over
from hyper_parallel.core.dtensor.layout import layout_of
from hyper_parallel.core.hub_kernels import bitsandbytes_functions
from hyper_parallel.core.optimizer.base import Optimizer, Update
from hyper_parallel.core.optimizer.blocks import BLOCK, SCALES, Blocks
from hyper_parallel.core.torch_private import local_of
from hyper_parallel.errors import ConfigError

LEAST_VALUES = 4096
"""A stock tensor with fewer keeps 32-bit moments, as in bitsandbytes."""

_MOMENTS = ("exp_avg", "exp_avg_sq")
# Values at once. These bound the fp32 temporaries; the fused CUDA kernels have none, but count in 32 bits.
_ON_HOST, _UNFUSED, _FUSED = 2**18, 2**22, 2**30
_TEMPORARIES = 6


class AdamW8bit(Optimizer):
    """The same update on every layout. All ranks make it together.

    Args:
        in_32_bits: The names of parameters whose moments are not to be quantised, such as embeddings.
    """

    def __init__(
        self,
        params: Mapping[str, nn.Parameter],
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        offload: bool = False,
        in_32_bits: Collection[str] = (),
    ) -> None:
        super().__init__(params, weight_decay, offload)
        self.betas, self.eps, self._kernels = betas, eps, _bitsandbytes()
        large = (name for name, param in params.items() if torch.Size(layout_of(param).shape).numel() >= LEAST_VALUES)
        self._blocks = {name: Blocks(layout_of(params[name])) for name in large if name not in in_32_bits}
        self._with_cut_blocks = self._agree_on_cut_blocks()

    def _agree_on_cut_blocks(self) -> set[str]:
        """The parameters of which any rank has only a part of a block."""
        by_groups: dict[Any, list[str]] = {}
        for name in self._blocks:
            by_groups.setdefault(layout_of(self.params[name]).split_over, []).append(name)
        found = set()
        for groups, names in by_groups.items():
            own = torch.tensor([not self._blocks[name].are_whole for name in names], dtype=torch.int32, device="cpu")
            is_cut = reduce_over(own, groups, ReduceOp.MAX).tolist()
            found |= {name for name, anywhere in zip(names, is_cut, strict=True) if anywhere}
        return found

    def _initial_state(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        dtype = torch.uint8 if name in self._blocks else torch.float32
        state = {key: self._zeros_like(weight, dtype) for key in _MOMENTS}
        if name in self._blocks:
            state[SCALES] = self._zeros_like(weight.new_empty(2, len(self._blocks[name].own())), torch.float32)
        return state | {"step": torch.zeros((), dtype=torch.float32, device="cpu")}

    def _update(self, update: Update) -> None:
        for name, weight in update.weights.items():
            state = update.states[name]
            flat = [weight.view(-1), update.gradients[name].reshape(-1), *(state[key].view(-1) for key in _MOMENTS)]
            settings = {"beta1": self.betas[0], "beta2": self.betas[1], "eps": self.eps, "lr": update.lr}
            settings |= {"step": int(state["step"].add_(1)), "weight_decay": self.weight_decay}
            settings["gnorm_scale"] = update.scale
            if name in self._with_cut_blocks:
                self._update_cut_blocks(flat, state[SCALES], self._blocks[name], settings)
            elif name in self._blocks:
                self._update_whole_blocks(flat, state[SCALES], settings)
            else:
                for _, (values, gradient, first, second) in _pieces(flat, BLOCK, _FUSED):
                    self._update_in_32_bits(values, gradient, first, second, settings)

    def _update_in_32_bits(
        self, weight: Tensor, gradient: Tensor, first: Tensor, second: Tensor, settings: dict[str, Any]
    ) -> None:
        self._kernels.optimizer_update_32bit("adam", gradient, weight, first, state2=second, **settings)

    def _update_whole_blocks(self, flat: list[Tensor], scales: Tensor, settings: dict[str, Any]) -> None:
        signed, unsigned = self._tables
        for own, (weight, gradient, *codes) in _pieces(flat, BLOCK, _FUSED):
            quantisation = {"qmap1": signed, "qmap2": unsigned, "absmax1": scales[0, own], "absmax2": scales[1, own]}
            self._kernels.optimizer_update_8bit_blockwise(
                "adam", gradient, weight, *codes, beta3=0.0, alpha=0.0, **quantisation, **settings
            )

    def _update_cut_blocks(self, flat: list[Tensor], scales: Tensor, blocks: Blocks, settings: dict[str, Any]) -> None:
        """The fused kernel's work in two passes, with an all-reduce of the new scales between them.

        The second pass computes the moments again, so that they are never all in fp32.
        """
        numbers = blocks.of_runs(scales.device)
        slots = blocks.slots_of(numbers)
        pieces, largest = list(_pieces(flat, blocks.run, _UNFUSED)), scales.new_empty(2, len(numbers))

        def updated_moments(runs: slice, weight: Tensor, gradient: Tensor, *codes: Tensor) -> Tensor:
            values = torch.stack([table[each.int()] for table, each in zip(self._tables, codes, strict=True)])
            values = values.view(2, -1, blocks.run).mul_(scales[:, slots[runs], None])
            self._update_in_32_bits(weight, gradient, values[0].view(-1), values[1].view(-1), settings)
            return values

        for runs, (weight, *others) in pieces:
            largest[:, runs] = updated_moments(runs, weight.clone(), *others).abs_().amax(2)
        largest = blocks.largest_over_ranks(largest, numbers)[:, numbers]
        for runs, (weight, gradient, *codes) in pieces:
            scale = largest[:, runs, None]
            normalised = updated_moments(runs, weight, gradient, *codes).mul_(scale.reciprocal()).nan_to_num_(0, 0, 0)
            for into, values, is_zero, table in zip(codes, normalised, scale == 0, self._tables, strict=True):
                into.copy_(self._quantised(values.view(-1), table))
                into.view(-1, blocks.run).masked_fill_(is_zero, 0)  # as the fused kernel leaves a block of zeros
        scales[:, slots] = largest

    def _quantised(self, normalised: Tensor, table: Tensor) -> Tensor:
        """The kernel finds each block's scale itself, so each gets a 1 as its last value."""
        rows = functional.pad(normalised, (0, -len(normalised) % (BLOCK - 1))).view(-1, BLOCK - 1)
        codes, _ = torch.ops.bitsandbytes.quantize_blockwise(functional.pad(rows, (0, 1), value=1.0), table, BLOCK)
        return codes[:, :-1].flatten()[: len(normalised)]

    @cached_property
    def _tables(self) -> tuple[Tensor, Tensor]:
        return _tables_on(local_of(next(iter(self.params.values()))).device)


def state_sizes(own_values: int, stock_values: int, in_32_bits: bool) -> list[int]:
    """The bytes of each tensor of a rank's state. Blocks that ranks share add a few scales."""
    if in_32_bits or stock_values < LEAST_VALUES:
        return [4 * own_values] * 2
    return [own_values, own_values, 8 * -(-own_values // BLOCK)]


def workspace_bytes(own_values: int, is_on_host: bool) -> int:
    """The fp32 temporaries of the update of one tensor, at most."""
    return _TEMPORARIES * 4 * min(own_values, _ON_HOST if is_on_host else _UNFUSED)


def check_kernels_run(device: torch.device) -> None:
    """So that a run fails before it loads a model, and not in its first update."""
    weight = nn.Parameter(torch.zeros(LEAST_VALUES, device=device))
    weight.grad = torch.ones_like(weight)
    optimizer = AdamW8bit({"weight": weight})
    try:
        optimizer.step(0.0)
    except Exception as error:  # it raises many kinds for a device or a CUDA version that it was not built for
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"optimizer.name=adamw_8bit needs bitsandbytes' kernels, which do not run on this {device.type} device "
            f"({reason}). `python -m bitsandbytes` says more. Install a build for it, or use optimizer.name=adamw."
        ) from error


def _bitsandbytes() -> Any:
    return bitsandbytes_functions("optimizer.name=adamw_8bit")


@cache
def _tables_on(device: torch.device) -> tuple[Tensor, Tensor]:
    """What each code of the first and the second moment stands for."""
    signed, unsigned = (_bitsandbytes().create_dynamic_map(signed=each).to(device) for each in (True, False))
    return signed, unsigned


def _pieces(flat: list[Tensor], unit: int, on_device: int) -> Iterator[tuple[slice, list[Tensor]]]:
    """The same piece of each tensor, and its place in `unit`s of values."""
    size = _ON_HOST if flat[0].is_cpu else on_device
    for start in range(0, len(flat[0]), size):
        yield slice(start // unit, (start + size) // unit), [each[start : start + size] for each in flat]
