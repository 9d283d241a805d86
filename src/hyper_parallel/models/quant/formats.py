"""How a matrix, or a stack of them, becomes codes and scales, and back."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor
from torch.nn import functional

from hyper_parallel.core.dtensor.split import Split
from hyper_parallel.core.kernels import small_floats
from hyper_parallel.core.kernels.twins import DEQUANTIZED_BLOCKS, TRITON_DEQUANTIZE
from hyper_parallel.models.quant.four_bits import BLOCK, dequantize_4bit, quantize_4bit

Part = Literal["codes", "scales"]
PARTS: tuple[Part, Part] = "codes", "scales"

SLAB = 128
"""In every format, a new block starts at each multiple of this many rows."""

_FP8 = torch.float8_e4m3fn
_E8M0_BIAS = 127


@dataclass(frozen=True, kw_only=True)
class WeightFormat(ABC):
    """Codes are bytes. They and the scales are laid out `[..., outputs, inputs]`, whichever way the weight is."""

    block: tuple[int, int]
    """The outputs and inputs that have one scale in memory, and so stay on one rank. It divides the weight's shape."""
    is_transposed: bool = False
    """Whether the weight is `[..., inputs, outputs]`."""

    name: ClassVar[str]
    values_in_byte: ClassVar[int]
    scale_dtype: ClassVar[torch.dtype] = torch.float32

    @abstractmethod
    def encode(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The codes and scales of whole rows of one matrix, from a multiple of `SLAB` on."""

    @abstractmethod
    def decode(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """`[..., outputs, inputs]`, of any whole blocks."""

    def fitted(self, outputs: int, inputs: int) -> Self:
        """With a block that divides these too. Scales are then repeated, and the values stay."""
        return replace(self, block=(math.gcd(self.block[0], outputs), math.gcd(self.block[1], inputs)))

    def oriented(self, tensor: Tensor) -> Tensor:
        """From the weight's order of dimensions to that of the codes, or back."""
        return tensor.mT if self.is_transposed else tensor

    def dtype_of(self, part: Part) -> torch.dtype:
        return torch.uint8 if part == "codes" else self.scale_dtype

    def shape_of(self, part: Part, shape: tuple[int, ...]) -> tuple[int, ...]:
        outputs, inputs = shape[:-3:-1] if self.is_transposed else shape[-2:]
        rows, columns = self.steps(part)
        return *shape[:-2], outputs // rows, inputs // columns

    def steps(self, part: Part) -> tuple[int, int]:
        """How many outputs and inputs one entry stands for."""
        return (1, self.values_in_byte) if part == "codes" else self.block

    def can_cut(self, split: Split, ndim: int) -> bool:
        _, step = self._place(split.dim, ndim, "scales")
        return not any(number % step for ranges in split.ranges for each in ranges for number in each)

    def split_of(self, part: Part, split: Split | None, ndim: int) -> Split | None:
        """What the weight's `split` is of its codes or scales."""
        if split is None:
            return None
        dim, step = self._place(split.dim, ndim, part)
        return Split(dim, tuple(tuple((at // step, size // step) for at, size in each) for each in split.ranges))

    def _place(self, dim: int, ndim: int, part: Part) -> tuple[int, int]:
        if dim < ndim - 2:
            return dim, 1
        is_inputs = (dim == ndim - 1) != self.is_transposed
        return ndim - 2 + is_inputs, self.steps(part)[is_inputs]


@dataclass(frozen=True, kw_only=True)
class Nf4(WeightFormat):
    """4-bit NormalFloat (Dettmers et al., 2023), by bitsandbytes. Its blocks run on from row to row."""

    block: tuple[int, int] = (1, BLOCK)
    name: ClassVar[str] = "nf4"
    values_in_byte: ClassVar[int] = 2

    def encode(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales = quantize_4bit(rows, self.name)
        repeated = scales.repeat_interleave(BLOCK // self.block[1])[: rows.numel() // self.block[1]]
        return codes.view(len(rows), -1), repeated.view(len(rows), -1)

    def decode(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        if self.block[1] >= BLOCK:
            return dequantize_4bit(codes, scales, self.block[1], self.name, dtype)
        ones = scales.new_ones(-(-2 * codes.numel() // BLOCK))  # its kernels take no smaller block
        return small_floats.scaled(dequantize_4bit(codes, ones, BLOCK, self.name, torch.float32), scales).to(dtype)


@dataclass(frozen=True, kw_only=True)
class Fp4(Nf4):
    """bitsandbytes' other table."""

    name: ClassVar[str] = "fp4"


@dataclass(frozen=True, kw_only=True)
class Fp8(WeightFormat):
    """E4M3 with a scale for each tile, as DeepSeek-V3 has it."""

    block: tuple[int, int] = (SLAB, SLAB)
    name: ClassVar[str] = "fp8"
    values_in_byte: ClassVar[int] = 1

    def encode(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        (outputs, inputs), most = rows.shape, torch.finfo(_FP8).max
        padded = functional.pad(rows.float(), (0, -inputs % SLAB, 0, -outputs % SLAB))
        tiles = padded.view(-1, SLAB, padded.size(1) // SLAB, SLAB)
        largest = tiles.abs().amax((1, 3), keepdim=True)
        factors = torch.where(largest > 0, most / largest, 1)
        codes = (tiles * factors).clamp(-most, most).view_as(padded)[:outputs, :inputs].to(_FP8)
        scales = (1 / factors).expand_as(tiles).reshape_as(padded)[: outputs : self.block[0], : inputs : self.block[1]]
        return codes.view(torch.uint8), scales.clone()

    def decode(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        return _decode(codes, scales, 8, dtype)


@dataclass(frozen=True, kw_only=True)
class Mxfp4(WeightFormat):
    """E2M1 with a power of two for each 32 inputs (the Open Compute Project's MX formats), as gpt-oss has it."""

    block: tuple[int, int] = (1, 32)
    name: ClassVar[str] = "mxfp4"
    values_in_byte: ClassVar[int] = 2
    scale_dtype: ClassVar[torch.dtype] = torch.uint8

    def encode(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        blocks, table = rows.float().unflatten(1, (-1, self.block[1])), small_floats.table_of(4, rows.device)
        exponents = (blocks.abs().amax(2, keepdim=True) / table.max()).log2().ceil().clamp(min=1 - _E8M0_BIAS)
        halves = ((blocks / exponents.exp2())[..., None] - table).abs().argmin(3).flatten(1).to(torch.uint8)
        return halves[:, ::2] | halves[:, 1::2] << 4, (exponents[..., 0] + _E8M0_BIAS).to(torch.uint8)

    def decode(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        return _decode(codes, scales, 4, dtype)


def powers_of_two(exponents: Tensor) -> Tensor:
    """From bytes in E8M0."""
    return (exponents.float() - _E8M0_BIAS).exp2()


@torch.library.custom_op("hyper_parallel::decode", mutates_args=())
def _decode(codes: Tensor, scales: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    scales = powers_of_two(scales) if scales.dtype == torch.uint8 else scales
    is_usual = (bits, codes.size(-1) * 8 // bits // scales.size(-1)) in DEQUANTIZED_BLOCKS
    if is_usual and dtype == torch.bfloat16 and TRITON_DEQUANTIZE.runs_on(codes.device):
        from hyper_parallel.core.kernels import dequantize

        return dequantize.decode(codes, scales, bits, dtype)
    return small_floats.decode(codes, scales, bits, dtype)


@_decode.register_fake
def _(codes: Tensor, scales: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    return codes.new_empty(*codes.shape[:-1], codes.size(-1) * 8 // bits, dtype=dtype)
