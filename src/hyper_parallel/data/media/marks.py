"""Finding, by trying, what stands for an image or a video in a text, before and after the processor."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple, Self

from PIL import Image

from hyper_parallel.data.media.calls import Kind, Pixels, Processed, ProcessorCall
from hyper_parallel.data.media.decoding import made_up
from hyper_parallel.errors import ModelError

_SIZE = 336, 224
_MOST_SIZES = 64
_BEFORE, _AFTER = "Look ", " at it."


class Roles(NamedTuple):
    """What the processor's tokens and outputs are to a model."""

    placeholder_ids: frozenset[int]
    """The tokens of a replacement that it reads pixels in."""
    token_inputs: frozenset[str]
    sizes: frozenset[str]

    @classmethod
    def of(cls, all_marks: "Iterable[Marks]") -> Self:
        return cls(*(frozenset().union(*each) for each in zip(*(marks.roles for marks in all_marks), strict=True)))


class Marks(NamedTuple):
    spellings: tuple[str, ...]
    """What the processor replaces, longest first."""
    written: str
    """The mark with the tokens that the template writes around it."""
    roles: Roles
    follows_size: bool
    """Whether images of one size get the same tokens."""


def measure_marks(call: ProcessorCall, kind: Kind, template: Any) -> Marks:
    frames = [made_up(seed, _SIZE) for seed in range(1 if kind == "image" else 2)]
    shown, written = [Pixels(kind, frames)], _written_for(call, kind, template)
    whole, declared = (
        "".join(written),
        [getattr(call.stock, f"{kind}{end}_token", None) for end in ("", "_placeholder")],
    )
    opening = getattr(call.stock, "boi_token", None) if kind == "image" else None
    candidates = dict.fromkeys(str(each) for each in (*declared, *written, whole, opening) if each)
    failure = "it names no token for one"
    for number, mark in enumerate(candidates):
        try:
            alone = call(mark, shown)
            if not (found := _objection(call, mark, shown, alone)):
                break
        except Exception as error:  # each processor raises what it likes
            found = f"{type(error).__name__}: {error}"
        failure = failure if number else found
    else:
        raise ModelError(f"{type(call.stock).__name__} cannot put {kind}s in a text: {failure.rstrip('.')}.")
    roles, blank = _roles(call, alone), call(mark, [Pixels(kind, [Image.new("RGB", _SIZE, "white")] * len(frames))])
    follows_size = blank.text == alone.text and all(
        blank.tensors[each].equal(alone.tensors[each]) for each in roles.sizes
    )
    # Some take the tokens around a mark with it.
    at = written.index(mark) if mark in written else 0
    wrapped = "".join(written[at - 1 : at + 2]) if 0 < at < len(written) - 1 else mark
    is_taken = wrapped != mark and call(wrapped, shown).text != wrapped.replace(mark, alone.text)
    spellings = (wrapped, mark) if is_taken else (mark,)
    return Marks(spellings, whole if whole.count(mark) == 1 else mark, roles, follows_size)


def _objection(call: ProcessorCall, mark: str, shown: list[Pixels], alone: Processed) -> str | None:
    if alone.ids != call.ids_of(alone.text):
        return "it adds tokens of its own to those of the text"
    if alone.text == mark:
        return f"it leaves {mark} as it is, so the model must insert the tokens itself"
    if call(_BEFORE + mark + _AFTER, shown).text != _BEFORE + alone.text + _AFTER:
        return f"it changes the text around {mark} too"
    return None


def _written_for(call: ProcessorCall, kind: Kind, template: Any) -> list[str]:
    """The added tokens that the template writes for such a part."""
    with suppress(Exception):  # it may have no such parts, and rendering records says what else is wrong with it
        parts = [{"type": "text", "text": _BEFORE}, {"type": kind}, {"type": "text", "text": _AFTER}]
        texts = [
            call.tokenizer.apply_chat_template(
                [{"role": "user", "content": each}], chat_template=template, tokenize=False
            )
            for each in (parts, parts[::2])
        ]
        added = {number: str(token) for number, token in call.tokenizer.added_tokens_decoder.items()}
        written, usual = ([added[each] for each in call.ids_of(text) if each in added] for text in texts)
        return [token for token in written if token not in usual]
    return []


def _roles(call: ProcessorCall, alone: Processed) -> Roles:
    others, added = dict(alone.tensors), call.tokenizer.added_tokens_decoder
    ids = others.pop("input_ids")
    token_inputs = {name for name, each in others.items() if each.shape == ids.shape}
    small = ((name, each) for name, each in others.items() if each.numel() <= _MOST_SIZES and "mask" not in name)
    sizes = {name for name, each in small if each.ndim <= (1 if each.is_floating_point() else 2)} - token_inputs
    found = {each for each, _ in Counter(each for each in alone.ids if each in added).most_common(1)}
    for name in token_inputs:
        found |= set(ids[others[name] != 0].tolist())
    for name in ("image_token_ids", "video_token_ids"):
        found |= set(getattr(call.stock, name, None) or ()) & set(alone.ids)
    return Roles(frozenset(found), frozenset(token_inputs), frozenset(sizes))
