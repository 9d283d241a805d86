"""What the cache keeps of a `Media`, and what it takes to find one among a document's tokens."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from hyper_parallel.batch.media import Media
from hyper_parallel.data.media.calls import Kind, Processed
from hyper_parallel.data.media.marks import Roles
from hyper_parallel.data.media.references import Frame


class Reference(TypedDict):
    kind: Kind
    frames: list[Frame]
    fps: NotRequired[float]


class TokenLayout(TypedDict):
    span: list[int]
    checksum: str
    """Of the tokens in the span."""
    token_inputs: dict[str, list[Any]]
    """A type, and then runs: each a value and a count."""
    sizes: dict[str, list[Any]]
    """A type, and the values."""


class Item(TokenLayout):
    """Plain JSON."""

    text: str
    """The mark, or several with the text between them."""
    references: list[Reference]


@dataclass(frozen=True, eq=False)
class ProcessedMedia(Media):
    item: Item = field(kw_only=True, repr=False)


def layout_of(outputs: Processed, roles: Roles) -> TokenLayout:
    ids = outputs.tensors["input_ids"][0].numpy()
    places = np.flatnonzero(np.isin(ids, list(roles.placeholder_ids)))
    start, stop = (int(places[0]), int(places[-1]) + 1) if len(places) else (0, 0)
    token_inputs, sizes = {}, {}
    for name, each in outputs.tensors.items():
        if name in roles.token_inputs:
            runs = itertools.groupby(each[0, start:stop].tolist())
            token_inputs[name] = [_type_of(each), [[value, len(list(run))] for value, run in runs]]
        elif name in roles.sizes:
            sizes[name] = [_type_of(each), each.tolist()]
    return {
        "span": [start, stop],
        "checksum": checksum_of(ids[start:stop]),
        "token_inputs": token_inputs,
        "sizes": sizes,
    }


def tensors_of(layout: TokenLayout) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """A `Media`'s `token_inputs` and `sizes`."""
    token_inputs = {
        name: torch.from_numpy(np.repeat(np.array([value for value, _ in runs], kind), [count for _, count in runs]))
        for name, (kind, runs) in layout["token_inputs"].items()
    }
    sizes = {name: torch.from_numpy(np.array(values, kind)) for name, (kind, values) in layout["sizes"].items()}
    return token_inputs, sizes


def checksum_of(ids: Sequence[int] | NDArray[Any]) -> str:
    return xxhash.xxh3_64_hexdigest(np.asarray(ids, dtype="<i4").tobytes())


def are_independent(together: Processed, alone: Sequence[Processed], roles: Roles) -> bool:
    """Whether each output of one call is those of the calls for each alone, end to end.

    Padding to a common shape is allowed where some other output can tell the model of it.
    """
    joint, own = _pixel_outputs(together, roles), [_pixel_outputs(each, roles) for each in alone]
    if joint.keys() != {name for each in own for name in each}:
        return False
    may_pad = all(len(each) > 1 for each in own)
    return all(
        any(_is_joined(whole, [each[name] for each in own if name in each], dim, may_pad) for dim in (0, 1))
        for name, whole in joint.items()
    )


def _pixel_outputs(outputs: Processed, roles: Roles) -> Mapping[str, Tensor]:
    of_tokens = {"input_ids", *roles.token_inputs}
    return {name: each for name, each in outputs.tensors.items() if name not in of_tokens}


def _is_joined(whole: Tensor, parts: Sequence[Tensor], dim: int, may_pad: bool) -> bool:
    if whole.ndim <= dim or any(part.ndim != whole.ndim for part in parts):
        return False
    if sum(counts := [part.shape[dim] for part in parts]) != whole.shape[dim]:
        return False
    return all(
        torch.equal(piece[tuple(map(slice, part.shape))] if may_pad else piece, part)
        for piece, part in zip(whole.split(counts, dim), parts, strict=True)
    )


def _type_of(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
