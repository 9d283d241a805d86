"""A forward runs as if it had only text. What its images change is put in at the language model and its blocks."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from hyper_parallel.batch import Batch
from hyper_parallel.batch.media import MediaTokens
from hyper_parallel.core.nested import with_first_tensor
from hyper_parallel.models.context import ForwardContext
from hyper_parallel.models.media.features import features_of
from hyper_parallel.models.media.wrapper import Wrapper
from hyper_parallel.models.mixers import by_document, split_rows
from hyper_parallel.platform import get_platform


class Merging:
    """For one forward of a batch that is `with_layout`.

    Args:
        own_tokens: From all tokens to this rank's, for the hidden states that `sp` splits.
    """

    def __init__(
        self, wrapper: Wrapper, batch: Batch, context: ForwardContext, own_tokens: Callable[[Tensor], Tensor]
    ) -> None:
        self._wrapper, self._batch, self._context, self._own_tokens = wrapper, batch, context, own_tokens
        self._blocks = range(len(wrapper.blocks)) if context.own_blocks is None else context.own_blocks
        self._features = context.features
        self._embedded: list[Tensor] = []
        self._hooks = ExitStack()

    @contextmanager
    def entered(self) -> Iterator[None]:
        wrapper = self._wrapper
        with self._hooks as hooks:
            hooks.enter_context(wrapper.embedding.register_forward_hook(lambda *call: self._embedded.append(call[-1])))
            hooks.enter_context(wrapper.decoder.register_forward_pre_hook(self._at_decoder, with_kwargs=True))
            hooks.callback(self._embedded.clear)
            yield

    @property
    def for_next_stage(self) -> Tensor | None:
        """The features that are still to be added."""
        if self._features is None or self._blocks.stop == len(self._wrapper.blocks):
            return None
        return self._features[len(self._blocks) :] if len(self._features) > len(self._blocks) else None

    def _at_decoder(self, _decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        media = self._batch.media
        changes = self._layout(media, kwargs) if media else {}
        if self._context.has_towers:
            changes |= self._embeddings(media if media and media.present else None, kwargs)
        if self._features is not None:
            self._add_between_blocks(self._features)
        return args, kwargs | changes

    def _layout(self, media: MediaTokens, given: dict[str, Any]) -> dict[str, Any]:
        batch, send = self._batch, get_platform().send
        changes: dict[str, Any] = {name: send(each) for name, each in media.decoder_inputs.items()}
        if (shifts := media.position_shifts) is not None:
            changes["position_ids"] = send(batch.positions + (shifts.movedim(-1, 0) if shifts.ndim > 2 else shifts))
        if media.ahead:
            of_text = given.get("attention_mask")
            masks = defaultdict(lambda: None, of_text) if isinstance(of_text, dict) else defaultdict(lambda: of_text)
            looking = split_rows.looking_ahead if self._context.split else partial(by_document.looking_ahead, batch)
            masks.update({kind: looking(masks[kind], kind) for kind in media.ahead})
            changes["attention_mask"] = masks
        return changes

    def _embeddings(self, media: MediaTokens | None, given: dict[str, Any]) -> dict[str, Any]:
        wrapper, embeddings = self._wrapper, given.get("inputs_embeds")
        if not media and ((embeddings is not None and embeddings.requires_grad) or not wrapper.trains_towers):
            return {}
        changes: dict[str, Any] = {}
        if embeddings is None:
            embeddings, changes["input_ids"] = wrapper.embedding(given["input_ids"]), None
        if media:
            of_text = [name for name, each in given.items() if each is not None]
            own, self._features = features_of(wrapper, media, self._embedded[0], of_text)
            merged = embeddings.flatten(0, 1).index_copy(0, get_platform().send(media.tokens), own.to(embeddings.dtype))
            embeddings = merged.view_as(embeddings)
        if not embeddings.requires_grad and wrapper.trains_towers:
            # Ranks with an image run backward through all blocks, and wait there for those without.
            embeddings = embeddings + embeddings.new_zeros((), requires_grad=True)
        return changes | {"inputs_embeds": embeddings}

    def _add_between_blocks(self, features: Tensor) -> None:
        blocks, own = list(self._wrapper.blocks.values()), self._blocks
        for number, added in enumerate(features.unbind(), own.start):
            add = partial(with_first_tensor, partial(self._added, added))
            if number in own:
                before = partial(_before, add)
                hook = blocks[number].register_forward_pre_hook(before, with_kwargs=True, prepend=True)
            elif number == own.stop == len(blocks):
                hook = blocks[-1].register_forward_hook(partial(_after, add))
            else:
                break
            self._hooks.enter_context(hook)

    def _added(self, features: Tensor, hidden: Tensor) -> Tensor:
        assert self._batch.media is not None
        shape, tokens = self._batch.input_ids.shape, get_platform().send(self._batch.media.tokens)
        if hidden.shape[:2] == shape:
            return hidden.flatten(0, 1).index_add(0, tokens, features.to(hidden.dtype)).view_as(hidden)
        whole = hidden.new_zeros(shape.numel(), hidden.size(-1)).index_copy(0, tokens, features.to(hidden.dtype))
        return hidden + self._own_tokens(whole.unflatten(0, shape))


def _before(change: Callable[[Any], Any], _block: nn.Module, args: Any, kwargs: Any) -> Any:
    return change((args, kwargs))


def _after(change: Callable[[Any], Any], _block: nn.Module, _args: Any, output: Any) -> Any:
    return change(output)
