"""Finding, by trying, what stands for an image or a video in a text, before and after the processor."""

import re
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

from PIL import Image

from hyper_parallel.data.media.calls import Caller, Kind, Outputs, Pixels
from hyper_parallel.data.media.decoding import made_up
from hyper_parallel.errors import ModelError

_SIZE = 336, 224
_BEFORE, _AFTER = "Look ", " at it."


class Marks(NamedTuple):
    spellings: tuple[str, ...]
    """What the processor replaces, longest first. The last is the token alone."""
    written: str
    """The mark with the tokens that the template writes around it."""
    placeholder_ids: frozenset[int]
    """The tokens of a replacement that the model reads pixels in."""
    follows_size: bool
    """Whether images of one size get the same tokens."""


def measure_marks(call: Caller, kind: Kind, template: Any) -> Marks:
    frames = [made_up(seed, _SIZE) for seed in range(1 if kind == "image" else 2)]
    shown, written = [Pixels(kind, frames)], _written_for(call, kind, template)
    declared = [getattr(call.stock, name, None) for name in (f"{kind}_token", "boi_token")]
    candidates = dict.fromkeys(str(each) for each in (declared[0], *written, *declared[1:]) if each)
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
    blank = call(mark, [Pixels(kind, [Image.new("RGB", _SIZE, "white")] * len(frames))])
    follows_size = blank.text == alone.text and _as_lists(sizes_of(blank)) == _as_lists(sizes_of(alone))
    # Some take the tokens around a mark with it.
    at = written.index(mark) if mark in written else 0
    wrapped = "".join(written[at - 1 : at + 2]) if 0 < at < len(written) - 1 else mark
    is_taken = wrapped != mark and call(wrapped, shown).text != wrapped.replace(mark, alone.text)
    whole = "".join(written) if written.count(mark) == 1 else mark
    return Marks((wrapped, mark) if is_taken else (mark,), whole, _placeholders(call, alone), follows_size)


def token_inputs_of(outputs: Outputs) -> dict[str, Any]:
    shape = outputs.tensors["input_ids"].shape
    named = ((name, each) for name, each in outputs.tensors.items() if name != "input_ids")
    # A few sizes may be as many as the tokens, but are never called so.
    return {name: each for name, each in named if each.shape == shape and not re.search("size|grid|shape", name)}


def sizes_of(outputs: Outputs) -> dict[str, Any]:
    others = outputs.tensors.keys() - {"input_ids", *token_inputs_of(outputs)}
    whole = ((name, each) for name, each in outputs.tensors.items() if name in others and not each.is_floating_point())
    return {name: each for name, each in whole if each.ndim < 2 or (each.ndim == 2 and each.shape[1] <= 4)}


def _as_lists(tensors: dict[str, Any]) -> dict[str, Any]:
    return {name: each.tolist() for name, each in tensors.items()}


def _objection(call: Caller, mark: str, shown: list[Pixels], alone: Outputs) -> str | None:
    if alone.ids != call.ids_of(alone.text):
        return "it adds tokens of its own to those of the text"
    if alone.text == mark:
        return f"it leaves {mark} as it is, so the model must insert the tokens itself"
    if call(_BEFORE + mark + _AFTER, shown).text != _BEFORE + alone.text + _AFTER:
        return f"it changes the text around {mark} too"
    return None


def _written_for(call: Caller, kind: Kind, template: Any) -> list[str]:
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


def _placeholders(call: Caller, alone: Outputs) -> frozenset[int]:
    ids, added = alone.tensors["input_ids"], call.tokenizer.added_tokens_decoder
    found = {each for each, _ in Counter(each for each in alone.ids if each in added).most_common(1)}
    for values in token_inputs_of(alone).values():
        found |= set(ids[values != 0].tolist())
    for name in ("image_token_ids", "video_token_ids"):
        found |= set(getattr(call.stock, name, None) or ()) & set(alone.ids)
    return frozenset(found)
