"""What the towers make of a forward's images. The model's own forward runs on each image alone."""

from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyper_parallel.batch.media import MediaTokens
from hyper_parallel.core.modules import callable_children, standing_in
from hyper_parallel.core.nested import map_tensors, tensors_in
from hyper_parallel.core.torch_private import version_of
from hyper_parallel.models.media.wrapper import DecoderInputs, Wrapper
from hyper_parallel.platform import get_platform


class Features(NamedTuple):
    """For the tokens that belong to an image, in their order."""

    embeddings: Tensor
    between_blocks: Tensor | None
    """`[blocks, tokens, features]`: what is added to the inputs of the first blocks, as by DeepStack. One more than
    there are blocks is for the last one's result."""


def features_of(
    wrapper: Wrapper,
    media: MediaTokens,
    embedded: Tensor,
    of_text: Collection[str],
    send: Callable[[Tensor], Tensor] | None = None,
) -> Features:
    """Only the images that have a token here are encoded.

    Args:
        embedded: The embedding's output for this forward. Another lookup would get a gradient of the table's size.
        of_text: The names of the inputs that the language model gets without any image.
        send: From the host to the model's device, if that is not the platform's.
    """
    send, items = send or get_platform().send, [media.items[number] for number in media.present]
    sizes = [item.inputs["input_ids"].numel() for item in items]
    # From a place among `media.items` to that among the tokens of all their own inputs.
    in_inputs, first = torch.zeros(int(media.bounds[-1]), dtype=torch.int64, device="cpu"), 0
    for number, item, size in zip(media.present, items, sizes, strict=True):
        in_inputs[media.bounds[number] : media.bounds[number + 1]] = torch.arange(len(item)) + first + item.span.start
        first += size
    own = in_inputs[media.places.flatten()[media.tokens]]
    sources = torch.zeros(first, dtype=torch.int64, device="cpu").index_put_((own,), media.tokens)
    looked_up = embedded.flatten(0, 1).index_select(0, send(sources)).split(sizes)

    def to_model(tensor: Tensor) -> Tensor:
        return send(tensor).to(embedded.dtype) if tensor.is_floating_point() else send(tensor)

    def look_up(input_ids: Tensor) -> Tensor:
        is_of_inputs = input_ids.numel() == len(rows)
        return rows.view(*input_ids.shape, -1).clone() if is_of_inputs else wrapper.embedding(input_ids)

    embeddings, additions = [], []
    lookups = {name: look_up for name, table in wrapper.tables.items() if table is wrapper.embedding}
    with wrapper.until_decoder(lookups, lambda **_: None) as decoder_inputs:
        for item, rows in zip(items, looked_up, strict=True):
            ids = item.inputs["input_ids"]
            text = {"attention_mask": torch.ones_like(ids), "position_ids": torch.arange(ids.size(1)).expand_as(ids)}
            given = decoder_inputs(map_tensors(to_model, {**text, **item.inputs}))
            extra = [
                each
                for each in tensors_in([given[name] for name in given.keys() - {*of_text, "inputs_embeds"}])
                if each.is_floating_point()
            ]
            if "inputs_embeds" not in given:
                raise wrapper.refusal("it does not put them among the embeddings of the text")
            if len(item) < ids.numel() and not (wrapper.keeps_to_span or embedded.is_meta):  # it waits for the device
                as_text = decoder_inputs(map_tensors(to_model, {**text, "input_ids": ids}))
                _check_span(wrapper, item.span, given["inputs_embeds"][0], as_text.get("inputs_embeds", rows))
            additions.append(_between_blocks(wrapper, given, extra) if extra else [])
            embeddings.append(given["inputs_embeds"].flatten(0, 1))
    own = send(own)
    if not (depth := max(map(len, additions))):
        return Features(torch.cat(embeddings).index_select(0, own), None)
    stacks = [
        torch.stack([*each, *[torch.zeros_like(like)] * (depth - len(each))])
        for each, like in zip(additions, embeddings, strict=True)
    ]
    return Features(torch.cat(embeddings).index_select(0, own), torch.cat(stacks, 1).index_select(1, own))


def _check_span(wrapper: Wrapper, span: range, embeddings: Tensor, as_text: Tensor) -> None:
    """The tokens before an image's first placeholder and after its last get the embeddings of text."""
    around = slice(span.start), slice(span.stop, None)
    if not all(embeddings[each].equal(as_text.view_as(embeddings)[each]) for each in around):
        raise wrapper.refusal("it changes the embeddings of the tokens around an image too")
    wrapper.keeps_to_span = True


def _between_blocks(wrapper: Wrapper, given: DecoderInputs, extra: Collection[Tensor]) -> list[Tensor]:
    """What the language model adds to zeros before each block and after the last, for as long as it adds anything."""
    handed = [torch.zeros_like(given["inputs_embeds"])]
    found: list[Tensor] = []
    depth = 0

    def block(*args: Any, **kwargs: Any) -> Tensor:
        nonlocal depth
        hidden, *others = tensors_in((args, kwargs))
        if any(each is other for each in extra for other in others):
            raise wrapper.refusal("its blocks read them apart from the text")
        if hidden.shape != handed[-1].shape:
            raise wrapper.refusal("it changes the shape of the hidden states between its blocks")
        found.append(hidden.flatten(0, 1))
        depth = len(found) if hidden is not handed[-1] or version_of(hidden) else depth
        handed.append(torch.zeros_like(hidden))
        return handed[-1]

    def after_last(_module: nn.Module, args: Any, kwargs: Any) -> None:
        if len(found) == len(wrapper.blocks):
            block(*args, **kwargs)
            raise _Done

    with ExitStack() as undo:
        for _, child in callable_children(wrapper.decoder):
            undo.enter_context(child.register_forward_pre_hook(after_last, with_kwargs=True))
        undo.enter_context(standing_in(wrapper.model, dict.fromkeys(wrapper.blocks, block)))
        undo.enter_context(suppress(_Done))
        type(wrapper.decoder).forward(wrapper.decoder, **given | {"inputs_embeds": handed[0]})
    return found[:depth]


class _Done(BaseException):
    pass
