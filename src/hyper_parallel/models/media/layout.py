"""The positions and the attention that a model gives a document with images. Finding them takes no pixels or device."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import causal_mask_function

from hyper_parallel.batch import Batch, Media, PlacedMedia
from hyper_parallel.batch.media import MediaTokens
from hyper_parallel.core.attention.masks import MaskFunction, first_keys, keys_ahead
from hyper_parallel.core.nested import map_tensors, tensors_in
from hyper_parallel.errors import DataError
from hyper_parallel.models.media.wrapper import DecoderInputs, Wrapper
from hyper_parallel.models.old_releases import refuse_images_beside_layer_embeddings

_OF_ALL_TEXT = ("input_ids", "attention_mask", "position_ids")


@dataclass(frozen=True)
class _MaskRule:
    function: MaskFunction


Asked = Callable[[Mapping[str, Any]], DecoderInputs]
Document = tuple[Tensor, DecoderInputs]
"""Its places in the batch, and what the language model gets for it alone."""


def with_layout(wrapper: Wrapper, batch: Batch) -> Batch:
    """`batch` has whole documents. The model is asked about each alone."""
    return batch if batch.media is None else _laid_out(wrapper, batch, partial(_each_alone, batch))


def with_extras_as_media(wrapper: Wrapper, batch: Batch) -> Batch:
    """For a processor's outputs for a whole micro-batch. Only the model can tell its images apart: they are one."""
    inputs = {"input_ids": batch.input_ids, "attention_mask": batch.is_real.long(), **batch.extras}
    whole = Media("", range(batch.input_ids.numel()), lambda: inputs)
    places = torch.arange(len(whole), device="cpu").view_as(batch.input_ids).masked_fill(~batch.is_real, -1)
    cuttable = replace(batch, extras={}, media=MediaTokens([whole], places))
    without_pixels = {name: map_tensors(Tensor.cpu, each) for name, each in inputs.items() if not are_pixels(each)}
    return _laid_out(wrapper, cuttable, partial(_all_at_once, batch, without_pixels))


def are_pixels(value: Any) -> bool:
    return any(each.is_floating_point() and each.ndim > 1 for each in tensors_in(value))


def _laid_out(wrapper: Wrapper, batch: Batch, documents: Callable[[Asked], Iterator[Document]]) -> Batch:
    assert batch.media is not None
    refuse_images_beside_layer_embeddings(wrapper.stock)
    shifts, ahead, others = (dict[str, Tensor]() for _ in range(3))

    def write(found: dict[str, Tensor], places: Tensor, values: Mapping[str, Tensor]) -> None:
        for name, own in values.items():
            if name not in found:
                found[name] = own.new_zeros(*batch.input_ids.shape, *own.shape[1:])
            found[name].flatten(0, 1)[places] = own

    lookups = {name: partial(_zeros, table) for name, table in wrapper.tables.items()}
    with torch.no_grad(), wrapper.until_decoder(lookups, _keep_function) as ask:
        for places, given in documents(ask):
            write(shifts, places, _position_shifts(given, len(places)))
            write(ahead, places, _ahead(wrapper, given, partial(ask, _text_at(batch, places)), len(places)))
            write(others, places, _by_token(given, len(places)))
    laid_out = replace(batch.media, position_shifts=shifts.get("position_ids"), ahead=ahead, decoder_inputs=others)
    return replace(batch, media=laid_out)


def _each_alone(batch: Batch, ask: Asked) -> Iterator[Document]:
    assert batch.media is not None
    for places in batch.places_by_document():
        if not batch.media.are_whole_in(places):
            raise DataError("A document ends inside an image. Keep each image's tokens in one document.")
        if placed := batch.media.placed(places):
            yield places, ask(_text_at(batch, places) | _without_pixels(placed, len(places)))


def _all_at_once(batch: Batch, inputs: Mapping[str, Any], ask: Asked) -> Iterator[Document]:
    given, length = ask(inputs), batch.input_ids.size(1)
    for places in batch.places_by_document():
        row, start = divmod(int(places[0]), length)
        own = {
            name: each[row, None, places % length]
            if isinstance(each, Tensor) and each.shape[:2] == batch.is_real.shape
            else each
            for name, each in given.items()
            if name != "position_ids"
        }
        if isinstance(masks := own.get("attention_mask"), dict):
            own["attention_mask"] = {kind: _within(each, row, start) for kind, each in masks.items()}
        if (positions := given.get("position_ids")) is not None:
            positions = positions.expand(*positions.shape[:-2], *batch.is_real.shape)[..., row, None, places % length]
            own["position_ids"] = positions - positions[..., :1]
        yield places, own


def _within(mask: Any, row: int, start: int) -> Any:
    if not isinstance(mask, _MaskRule):
        return mask
    return _MaskRule(lambda zero, head, query, key: mask.function(zero + row, head, query + start, key + start))


def _text_at(batch: Batch, places: Tensor) -> dict[str, Tensor]:
    input_ids = batch.input_ids.flatten()[places][None]
    return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}


def _zeros(table: nn.Module, input_ids: Tensor) -> Tensor:
    width = next(each.embedding_dim for each in table.modules() if isinstance(each, nn.Embedding))
    return torch.zeros((), device="cpu").expand(*input_ids.shape, width)


def _keep_function(mask_function: MaskFunction = causal_mask_function, **_: Any) -> _MaskRule:
    return _MaskRule(mask_function)


def _without_pixels(placed: Sequence[PlacedMedia], length: int) -> dict[str, Tensor]:
    inputs, sizes = dict[str, Tensor](), defaultdict[str, list[Tensor]](list)
    for start, media in placed:
        for name, values in media.token_inputs.items():
            inputs.setdefault(name, values.new_zeros(1, length))[0, start : start + len(media)] = values
        for name, values in media.sizes.items():
            sizes[name].append(values)
    # Those of unlike shapes, such as lists of tiles, are for the tower.
    return inputs | {name: torch.cat(of) for name, of in sizes.items() if len({each.shape[1:] for each in of}) == 1}


def _position_shifts(given: DecoderInputs, length: int) -> dict[str, Tensor]:
    if "position_ids" not in given:
        return {}
    shifts = given["position_ids"].cpu()[..., 0, :] - torch.arange(length, device="cpu")
    return {"position_ids": shifts.movedim(-1, 0)} if shifts.any() else {}


def _ahead(
    wrapper: Wrapper, given: DecoderInputs, as_text: Callable[[], DecoderInputs], length: int
) -> dict[str, Tensor]:
    masks = given.get("attention_mask")
    if not isinstance(masks, dict):
        is_dense = isinstance(masks, Tensor) and masks.ndim > 2
        if is_dense or (isinstance(masks, _MaskRule) and keys_ahead(masks.function, length).any()):
            raise wrapper.refusal("it makes an attention mask of its own for them")
        return {}
    functions = {kind: each.function for kind, each in masks.items() if isinstance(each, _MaskRule)}
    found = {kind: keys_ahead(each, length) for kind, each in functions.items() if each is not causal_mask_function}
    found = {kind: counts for kind, counts in found.items() if counts.any()}
    plain, starts = as_text()["attention_mask"] if found else {}, torch.zeros(length, dtype=torch.int64, device="cpu")
    for kind in found:
        mask = plain.get(kind) if isinstance(plain, dict) else plain
        if mask and not first_keys(functions[kind], starts).equal(first_keys(mask.function, starts)):
            raise wrapper.refusal("an image is longer than its sliding window, and its tokens see beyond that")
    return found


def _by_token(given: DecoderInputs, length: int) -> dict[str, Tensor]:
    return {
        name: each[0].cpu()
        for name, each in given.items()
        if isinstance(each, Tensor) and name not in _OF_ALL_TEXT
        if each.shape[:2] == (1, length) and not each.is_floating_point()
    }
