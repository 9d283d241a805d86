"""The tape of one image's pass through the towers, by the step's own code and on the processor's real outputs."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.auto_parallel.sapp_nd.terms import Term
from hyper_parallel.auto_parallel.sapp_nd.tracing.kernels import Kernels
from hyper_parallel.auto_parallel.sapp_nd.tracing.passes import End, refusing, run_backward
from hyper_parallel.auto_parallel.sapp_nd.tracing.tape import Buffer, Tape
from hyper_parallel.auto_parallel.sapp_nd.tracing.trace import Conditions
from hyper_parallel.auto_parallel.sapp_nd.tracing.values import ListsFromHost, ValueRecorder
from hyper_parallel.batch import Media, PlacedMedia
from hyper_parallel.batch.media import MediaTokens
from hyper_parallel.core.wrap import Order, wrap
from hyper_parallel.models.media.features import features_of
from hyper_parallel.models.media.wrapper import Wrapper


@dataclass(frozen=True, eq=False)
class TracedImage:
    tape: Tape
    blocks: tuple[str, ...]
    """The modules of the tape that are recomputed."""
    pixel_bytes: int
    """As the host holds them."""
    token_bytes: int
    """Of the features of one token, at one place in the language model."""
    between_blocks: int
    """How many such places there are after the embedding."""


def trace_image(wrapper: Wrapper, media: Media, conditions: Conditions) -> TracedImage:
    weights = [*wrapper.model.parameters(), *wrapper.model.buffers()]
    recorder, tape, sent = ValueRecorder(), Tape(weights), list[Buffer]()
    blocks = {str(number): block for number, block in enumerate(wrapper.trained_tower_blocks())}
    tokens = MediaTokens.of([[PlacedMedia(0, media)]], torch.ones(1, len(media), dtype=torch.bool))
    assert tokens is not None
    pixel_bytes = sum(each.nbytes for each in media.inputs.values())

    def send(tensor: Tensor) -> Tensor:
        sent.append(tape.buffer_of(there := tensor.to("meta")))
        return there

    def within(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with tape.within(name, Term.TOWERS):
            return forward(*args, **kwargs)

    def run() -> tuple[list[Tensor], int, int]:
        embeddings, between = features_of(wrapper, tokens, embedded, of_text, send)
        ends = [End.apply(tape, each) for each in (embeddings, between) if each is not None]
        return ends, embeddings[0].nbytes, 0 if between is None else len(between)

    kernels = Kernels(recorder, conditions.device_type != "cpu", conditions.autocasts)
    with refusing(f"The image tower of {type(wrapper.stock).__name__}"), ExitStack() as modes:
        for mode in (torch.inference_mode(False), torch.enable_grad(), recorder, kernels, ListsFromHost()):
            modes.enter_context(mode)
        for name, block in blocks.items():
            modes.enter_context(wrap(block, partial(within, name), Order.STEP))
        input_ids = torch.zeros(1, len(media), dtype=torch.int64).to("meta")
        with wrapper.until_decoder({}, lambda **_: None) as decoder_inputs:
            of_text = list(decoder_inputs({"input_ids": input_ids}))
        embedded = wrapper.embedding(input_ids).detach()
        with recorder.writing_to(tape):
            ends, token_bytes, between_blocks = run()
            run_backward(tape, weights, [each for each in ends if each.requires_grad] or ends)
    for buffer in (each for each in tape.buffers if each.term is not Term.WHOLE_GRADIENTS):
        buffer.term = Term.TOWERS
    for buffer in sent:  # a CPU reads them where they are
        buffer.term, buffer.nbytes = Term.PIXELS, buffer.nbytes * (conditions.device_type != "cpu")
    return TracedImage(tape, tuple(blocks), pixel_bytes, token_bytes, between_blocks)
