"""Quantised tensors that are read, decoded and encoded only where they are indexed."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product
from math import gcd
from typing import NamedTuple, Self

import torch
from torch import Tensor

from hyper_parallel.checkpoint.huggingface.lazy import LazyTensor
from hyper_parallel.core.dtensor.layout import Region
from hyper_parallel.errors import ModelError
from hyper_parallel.models.building.quantisation import ONE_SCALE_BLOCK
from hyper_parallel.models.quant.formats import PARTS, SLAB, Fp4, Fp8, Mxfp4, Nf4, Part, WeightFormat, powers_of_two
from hyper_parallel.models.quant.four_bits import stored_scales
from hyper_parallel.platform import get_platform

_ENCODED_AT_ONCE = 2**24
_FOUR_BIT_STATE = re.compile(r"(.*)\.quant_state\.bitsandbytes__(nf4|fp4)")
_FOUR_BIT_TENSORS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


@dataclass(frozen=True)
class QuantisedTensor:
    format: WeightFormat
    codes: LazyTensor
    scales: LazyTensor

    @classmethod
    def of(cls, values: LazyTensor, format: WeightFormat, dtype: torch.dtype) -> Self:
        """Of `values` as a model in `dtype` has them. Blocks are those of the whole matrix, whatever part is read."""
        shapes, rows = {part: format.shape_of(part, values.shape) for part in PARTS}, _turned(values, format)
        read = partial(_read_encoded, rows, format, dtype)
        return cls(format, *(LazyTensor(shapes[part], format.dtype_of(part), partial(read, part)) for part in PARTS))

    def decoded(self, dtype: torch.dtype) -> LazyTensor:
        """`dtype` is the type to export it in. Reading gives fp32, so that nothing is rounded twice."""
        *stack, outputs, width = self.codes.shape
        shape = *stack, outputs, width * self.format.values_in_byte
        return _turned(LazyTensor(shape, dtype, self._decode), self.format)

    def _decode(self, region: Region) -> Tensor:
        steps = self.format.block
        around = [slice(own.start // n * n, -(-own.stop // n) * n) for own, n in zip(region[-2:], steps, strict=True)]
        codes, scales = (
            lazy[*region[:-2], *map(_divided, around, self.format.steps(part))].contiguous()
            for part, lazy in zip(PARTS, (self.codes, self.scales), strict=True)
        )
        rows, columns = (
            slice(own.start - at.start, own.stop - at.start) for own, at in zip(region[-2:], around, strict=True)
        )
        return self.format.decode(codes, scales, torch.float32)[..., rows, columns]


class StoredWeight(NamedTuple):
    key: str
    """That it would have, were it not quantised."""
    tensor: QuantisedTensor
    keys: list[str]
    """That it has."""


def stored_weights(
    stored: Mapping[str, LazyTensor], fp8_block: tuple[int, ...] | None, are_transposed: bool
) -> Iterator[StoredWeight]:
    """The quantised ones. bitsandbytes stores `[outputs, inputs]`, also for layers that `are_transposed`."""
    for key, tensor in stored.items():
        if tensor.dtype == torch.float8_e4m3fn and tensor.ndim > 1 and (scales := f"{key}_scale_inv") in stored:
            for_inputs = f"{key.removesuffix('weight')}activation_scale", f"{key}_activation_scale"
            keys = [key, scales, *(each for each in for_inputs if each in stored)]
            yield StoredWeight(key, _fp8(key, tensor, stored[scales], fp8_block), keys)
        elif (own := key.removesuffix("_blocks")) != key and tensor.ndim == 4 and f"{own}_scales" in stored:
            yield StoredWeight(own, _mxfp4(tensor, stored[f"{own}_scales"]), [key, f"{own}_scales"])
        elif (found := _FOUR_BIT_STATE.fullmatch(key)) and (own := found[1]) in stored:
            keys = [key, *(each for name in _FOUR_BIT_TENSORS if (each := f"{own}.{name}") in stored)]
            state = {each: stored[each] for each in keys}
            yield StoredWeight(own, _four_bits(stored[own], state, key, are_transposed), [own, *keys])


def _fp8(key: str, codes: LazyTensor, scales: LazyTensor, block: tuple[int, ...] | None) -> QuantisedTensor:
    *stack, outputs, inputs = codes.shape
    is_one = scales.shape.numel() == torch.Size(stack).numel()
    grid = (1, 1) if is_one else scales.shape[-2:]
    if is_one or block is None:
        block = (outputs // grid[0], inputs // grid[-1])
        steps = [
            wanted if count == 1 else size for count, size, wanted in zip(grid, block, ONE_SCALE_BLOCK, strict=False)
        ]
    else:
        steps = list(block)
    if grid != (-(-outputs // block[0]), -(-inputs // block[1])):
        raise ModelError(
            f"{key} has shape {list(codes.shape)}, and its scales {list(scales.shape)}, which are not of blocks of "
            f"{block[0]} x {block[1]}. Check quantization_config.weight_block_size, or download the model again."
        )
    format = Fp8(block=(gcd(steps[0], outputs), gcd(steps[1], inputs)))

    def read(region: Region) -> Tensor:
        whole = scales.whole()
        whole = (powers_of_two(whole) if whole.dtype == torch.uint8 else whole.float()).reshape(*stack, *grid)
        rows, columns = (
            torch.arange(own.start, own.stop, device="cpu") * step // size
            for own, step, size in zip(region[-2:], format.block, block, strict=True)
        )
        return whole[region[:-2]][..., rows[:, None], columns]

    as_bytes = LazyTensor(codes.shape, torch.uint8, lambda region: codes[region].view(torch.uint8))
    return QuantisedTensor(format, as_bytes, LazyTensor(format.shape_of("scales", codes.shape), torch.float32, read))


def _mxfp4(blocks: LazyTensor, scales: LazyTensor) -> QuantisedTensor:
    *outer, count, width = blocks.shape

    def read(region: Region) -> Tensor:
        return blocks[*region[:2], slice(0, count), slice(0, width)].flatten(2)[..., region[2]]

    return QuantisedTensor(Mxfp4(is_transposed=True), LazyTensor((*outer, count * width), torch.uint8, read), scales)


def _four_bits(flat: LazyTensor, state: Mapping[str, LazyTensor], key: str, is_transposed: bool) -> QuantisedTensor:
    fields = json.loads(state[key].whole().numpy().tobytes())
    (outputs, inputs), size, width = fields["shape"], fields["blocksize"], flat.dtype.itemsize
    kind = Nf4 if fields["quant_type"] == "nf4" else Fp4
    format = kind(block=(1, gcd(size, inputs)), is_transposed=is_transposed)

    def read_codes(region: Region) -> Tensor:
        start, stop = (row * inputs // 2 for row in (region[0].start, region[0].stop))
        own = flat[slice(start // width, -(-stop // width)), slice(0, 1)].flatten().view(torch.uint8)
        return own[start % width :][: stop - start].view(-1, inputs // 2)[:, region[1]]

    def read_scales(region: Region) -> Tensor:
        scales = stored_scales({name: each.whole() for name, each in state.items()})
        repeated = scales.repeat_interleave(size // format.block[1])[: outputs * inputs // format.block[1]]
        return repeated.view(outputs, -1)[region]

    codes = LazyTensor((outputs, inputs // 2), torch.uint8, read_codes)
    return QuantisedTensor(format, codes, LazyTensor((outputs, inputs // format.block[1]), torch.float32, read_scales))


def _read_encoded(values: LazyTensor, format: WeightFormat, dtype: torch.dtype, part: Part, region: Region) -> Tensor:
    *stack, rows, columns = region
    step = format.steps(part)[0]
    first, last = rows.start * step // SLAB * SLAB, min(-(-rows.stop * step // SLAB) * SLAB, values.shape[-2])
    matrices = tuple(range(each.start, each.stop) for each in stack)
    encoded = _encoded(values, format, dtype, matrices, first, last)[PARTS.index(part)]
    return encoded[..., rows.start - first // step : rows.stop - first // step, columns]


@lru_cache(maxsize=1)  # a rank reads its codes, and then their scales
def _encoded(
    values: LazyTensor, format: WeightFormat, dtype: torch.dtype, matrices: tuple[range, ...], first: int, last: int
) -> list[Tensor]:
    device, columns = get_platform().device, slice(0, values.shape[-1])
    at_once, slabs = max(_ENCODED_AT_ONCE // columns.stop // SLAB, 1) * SLAB, []
    for *matrix, start in product(*matrices, range(first, last, at_once)):
        rows = values[*(slice(each, each + 1) for each in matrix), slice(start, min(start + at_once, last)), columns]
        slabs.append([each.cpu() for each in format.encode(rows.flatten(0, -2).to(device, dtype))])
    return [torch.cat(each).view(*map(len, matrices), -1, each[0].size(1)) for each in zip(*slabs, strict=True)]


def _turned(tensor: LazyTensor, format: WeightFormat) -> LazyTensor:
    return tensor.transpose(-1, -2) if format.is_transposed else tensor


def _divided(own: slice, step: int) -> slice:
    return slice(own.start // step, own.stop // step)
