"""The model's own processor, between references to images and their tokens and pixels."""

import copy
import json
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from hyper_parallel.batch.media import Media, PlacedMedia
from hyper_parallel.config import DataConfig, ModelConfig
from hyper_parallel.data.cache.folders import digest
from hyper_parallel.data.media import decoding
from hyper_parallel.data.media.calls import Caller, Kind, Outputs, Pixels
from hyper_parallel.data.media.items import (
    Item,
    ProcessedMedia,
    Reference,
    TokenLayout,
    are_independent,
    checksum_of,
    layout_of,
    tensors_of,
)
from hyper_parallel.data.media.marks import Marks, measure_marks, token_inputs_of
from hyper_parallel.data.media.references import Frames, name_of
from hyper_parallel.data.reading.records import Record
from hyper_parallel.data.tokenizer import Tokenizer
from hyper_parallel.errors import DataError, ModelError
from hyper_parallel.models.building.processor import (
    PROCESSOR_FILES,
    fetch_processor,
    processor_source,
    stored_processor,
)

MOST_FRAMES = 256
_BETWEEN = "\n~and~\n"  # between the marks of a call that measures them

_Shape = tuple[str, Kind, decoding.Size, int, float | None]
"""All of a reference but its content: the mark, the kind, the size, the number of frames and their rate."""


class Edit(NamedTuple):
    start: int
    end: int
    text: str


class Expansion(NamedTuple):
    text: str
    """With each mark replaced."""
    edits: list[Edit]
    """For each mark: its characters in the text that was given, and what replaces them."""
    items: list[Item]
    """One for each mark, or one for all if the processor treats them otherwise together than alone."""


def load_processor(model: ModelConfig, data: DataConfig, tokenizer: Tokenizer | None) -> "MediaProcessor | None":
    """None for a model without one. Nothing is loaded until there is an image."""
    source = None if tokenizer is None else processor_source(model)
    return None if source is None else MediaProcessor(source, model.trust_remote_code, data, tokenizer)


class MediaProcessor:
    """Messages about a record continue a sentence that starts with its place."""

    def __init__(self, source: str, trust_remote_code: bool, data: DataConfig, tokenizer: Tokenizer) -> None:
        self._source, self._trusts, self._data, self._tokenizer = source, trust_remote_code, data, tokenizer
        self._frames = Frames(data)
        self._marks: dict[Kind, Marks] = {}
        self._caller: Caller | None = None
        self._loading = threading.RLock()
        self._by_shapes = lru_cache(maxsize=1 << 14)(self._measure_shapes)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source, self._trusts, self._data, self._tokenizer), {"_frames": self._frames}

    @property
    def stock(self) -> Any:
        return self._call.stock

    @cached_property
    def identity(self) -> str:
        """A digest of its settings and `data.image_pixels`. It does not load the processor."""
        folder = fetch_processor(self._source, self._trusts)
        files = [folder / name for name in PROCESSOR_FILES if (folder / name).is_file()]
        return digest([[xxhash.xxh3_64_hexdigest(file.read_bytes()) for file in files], self._data.image_pixels])

    @property
    def chat_template(self) -> Any:
        """`data.chat_template`, or else the processor's, which may not be the tokenizer's."""
        own = None if self._data.chat_template else self.stock.chat_template
        return own or self._tokenizer.chat_template

    def mark(self, kind: Kind) -> str:
        """The token that the processor replaces. Templates write it, often between others."""
        return self._marks_of(kind).spellings[-1]

    def written(self, kind: Kind) -> str:
        """The mark with the tokens that the template writes around it."""
        return self._marks_of(kind).written

    def placeholder_ids(self, kind: Kind) -> frozenset[int]:
        return self._marks_of(kind).placeholder_ids

    def read_from(self, sources: Iterable[Any]) -> None:
        """Give it the open sources, for the images that data sets embed."""
        self._frames.records.add(sources)

    def image(self, value: Any, record: Record, is_streamed: bool = False) -> Reference:
        """`record` is as it was read. A stream's reference may hold the image's bytes, so it must not be stored."""
        return {"kind": "image", "frames": [self._frames.refer(value, record, is_streamed)]}

    def video(self, frames: Any, record: Record, fps: Any = None, is_streamed: bool = False) -> Reference:
        if not isinstance(frames, list) or not frames:
            raise DataError(
                f"a video is a list of its frames, not {frames!r:.80}. Video files are not decoded: save the frames "
                "as images, such as with `ffmpeg -i clip.mp4 -vf fps=2 clip-%03d.jpg`, and list those."
            )
        if len(frames) > MOST_FRAMES:
            raise DataError(f"a video has {len(frames):,} frames, and the limit is {MOST_FRAMES}. Keep fewer.")
        if fps is not None and (isinstance(fps, bool) or not isinstance(fps, int | float) or not 0 < fps < np.inf):
            raise DataError(f"a video's fps is its frames a second, such as 2, not {fps!r:.40}.")
        self._marks_of("video")
        video: Reference = {
            "kind": "video",
            "frames": [self._frames.refer(each, record, is_streamed) for each in frames],
        }
        if len(sizes := sorted({"{}x{}".format(*frame["size"]) for frame in video["frames"]})) > 1:
            raise DataError(f"a video has frames of {sizes[0]} and of {sizes[1]} pixels. Give them one size.")
        if fps is not None:
            video["fps"] = float(fps)
        return video

    def expand(self, text: str, references: Sequence[Reference]) -> Expansion:
        """`text` is a whole document's. The images take its image marks in turn, and the videos its video marks."""
        found = sorted(
            (
                each
                for kind in dict.fromkeys(each["kind"] for each in references)
                for each in self._find(text, references, kind)
            ),
            key=lambda each: each[0].start(),
        )
        if not found:
            return Expansion(text, [], [])
        marks, ordered = [match[0] for match, _ in found], [reference for _, reference in found]
        if all(self._marks_of(each["kind"]).follows_size for each in ordered):
            texts, layouts = self._by_shapes(tuple(map(self._shape, marks, ordered)))
        else:
            texts, layouts = self._measure(marks, list(map(self._pixels, ordered)))
        items: list[Item]
        if layouts:
            items = [
                {**each, "text": mark, "references": [own]}
                for each, mark, own in zip(layouts, marks, ordered, strict=True)
            ]
        else:
            covered = text[found[0][0].start() : found[-1][0].end()]
            layout = self._layout(self._outputs(covered, list(map(self._pixels, ordered))))
            items = [{**layout, "text": covered, "references": ordered}]
        edits = [Edit(*match.span(), each) for (match, _), each in zip(found, texts, strict=True)]
        for start, end, replacement in reversed(edits):
            text = text[:start] + replacement + text[end:]
        return Expansion(text, edits, items)

    def starts(self, tokens: Sequence[int] | NDArray[Any], items: Sequence[Item]) -> list[int]:
        """Where each item's span starts among the tokens of a whole expanded text."""
        tokens, starts, end = np.asarray(tokens), list[int](), 0
        kinds = {each["kind"] for item in items for each in item["references"]}
        ids = [each for kind in kinds for each in self.placeholder_ids(kind)]
        places = np.flatnonzero(np.isin(tokens, ids))
        for item in items:
            start = int(places[index]) if (index := np.searchsorted(places, end)) < len(places) else len(tokens)
            end = start + item["span"][1] - item["span"][0]
            if checksum_of(tokens[start:end]) != item["checksum"]:
                break
            starts.append(start)
        if len(starts) < len(items) or (places >= end).any():
            names = ", ".join(self.stock.tokenizer.convert_ids_to_tokens(sorted(set(ids))))
            raise DataError(
                f"the tokens for images ({names}) are not where the processor puts them. Remove them from the text, "
                "and check that the model's tokenizer has them."
            )
        return starts

    def media(self, item: Item) -> Media:
        """It neither reads pixels nor loads the processor."""
        content = [[each.get("fps"), *(frame["checksum"] for frame in each["frames"])] for each in item["references"]]
        key = xxhash.xxh3_128_hexdigest(json.dumps([item["text"], content, self._data.image_pixels]).encode())
        return ProcessedMedia(key, range(*item["span"]), partial(self._load, item), *tensors_of(item), item=item)

    def has_changed(self, item: Item) -> bool:
        """Whether an image's file is gone or has other content, so that the cache must be built again."""
        return any(self._frames.has_changed(frame) for each in item["references"] for frame in each["frames"])

    def made_up(self, sizes: Sequence[decoding.Size], seed: int = 0) -> tuple[list[int], list[PlacedMedia]]:
        """The tokens of a document's images, end to end, with their `Media`. Sizes are widths and heights."""
        references: list[Reference] = [
            {"kind": "image", "frames": [{"checksum": f"{own} {width}x{height}", "size": [width, height], "seed": own}]}
            for own, (width, height) in enumerate(sizes, start=seed)
        ]
        text, _, items = self.expand(self._marks_of("image").written * len(sizes), references)
        ids = self._call.ids_of(text)
        return ids, list(map(PlacedMedia, self.starts(ids, items), map(self.media, items)))

    def stock_inputs(self, input_ids: Tensor, placed: Sequence[PlacedMedia]) -> dict[str, Tensor]:
        """The model's inputs for a document of `[length]` tokens, from one call of the processor for all its images."""
        items = [media.item for _, media in placed]  # type: ignore[attr-defined]
        shown = [self._pixels(each) for item in items for each in item["references"]]
        outputs = self._outputs(_BETWEEN.join(item["text"] for item in items), shown)
        inputs = outputs.tensors | {"input_ids": input_ids[None]}
        for name, values in token_inputs_of(outputs).items():
            inputs[name] = torch.zeros(1, len(input_ids), dtype=values.dtype, device="cpu")
            for (start, media), own in zip(placed, self.starts(outputs.ids, items), strict=True):
                inputs[name][0, start : start + len(media)] = values[0, own : own + len(media)]
        return inputs

    @property
    def _call(self) -> Caller:
        with self._loading:
            if self._caller is None:
                # Processors change their tokenizer's padding, and some add tokens to it.
                self._caller = Caller(stored_processor(self._source, self._trusts, copy.deepcopy(self._tokenizer)))
            return self._caller

    def _marks_of(self, kind: Kind) -> Marks:
        with self._loading:
            if kind not in self._marks:
                self._refuse_if_lacking(kind)
                self._marks[kind] = measure_marks(self._call, kind, self.chat_template)
            return self._marks[kind]

    def _refuse_if_lacking(self, kind: Kind) -> None:
        if not hasattr(self.stock, f"{kind}_processor"):
            way_out = " Give the frames as images." if kind == "video" else ""
            raise DataError(f"the processor of {self._source} takes no {kind}s.{way_out}")
        if getattr(self.stock, f"{kind}_processor") is None:
            raise DataError("a video needs torchvision, which is missing. Install it, or give the frames as images.")

    def _find(self, text: str, references: Sequence[Reference], kind: Kind) -> list[tuple[re.Match[str], Reference]]:
        matches = list(re.finditer("|".join(map(re.escape, self._marks_of(kind).spellings)), text))
        if len(matches) != len(own := [each for each in references if each["kind"] == kind]):
            raise DataError(
                f"this record has {len(own)} {kind}(s), but its text has {len(matches)} {self.mark(kind)} once the "
                f"chat template has written it. Give each one mark, in a message whose {kind}s the template keeps."
            )
        return list(zip(matches, own, strict=True))

    def _size(self, reference: Reference) -> decoding.Size:
        width, height = reference["frames"][0]["size"]
        return decoding.limited((width, height), self._data.image_pixels)

    def _shape(self, mark: str, reference: Reference) -> _Shape:
        return mark, reference["kind"], self._size(reference), len(reference["frames"]), reference.get("fps")

    def _pixels(self, reference: Reference) -> Pixels:
        size, images = self._size(reference), map(self._frames.image, reference["frames"])
        frames = [each if each.size == size else each.resize(size) for each in images]
        return Pixels(reference["kind"], frames, reference.get("fps"))

    def _measure_shapes(self, shapes: tuple[_Shape, ...]) -> tuple[list[str], list[TokenLayout]]:
        shown = [
            Pixels(kind, [decoding.made_up(seed, size)] * count, fps)
            for seed, (_, kind, size, count, fps) in enumerate(shapes)
        ]
        return self._measure([mark for mark, *_ in shapes], shown)

    def _measure(self, marks: Sequence[str], shown: Sequence[Pixels]) -> tuple[list[str], list[TokenLayout]]:
        """What replaces each mark, and each one's layout. There are no layouts if they depend on each other."""
        alone = [self._outputs(mark, [each]) for mark, each in zip(marks, shown, strict=True)]
        texts = [each.text for each in alone]
        if len(shown) > 1:
            together = self._outputs(_BETWEEN.join(marks), shown)
            if len(joint := together.text.split(_BETWEEN)) != len(marks):
                raise ModelError(f"{type(self.stock).__name__} rewrites the text between images. Give a record one.")
            if joint != texts or not are_independent(together, alone):
                return joint, []
        return texts, list(map(self._layout, alone))

    def _outputs(self, text: str, shown: Sequence[Pixels]) -> Outputs:
        call = self._call
        try:
            return call(text, shown)
        except Exception as error:  # each processor raises what it likes
            sizes = ", ".join("{}x{}".format(*each.frames[0].size) for each in shown)
            raise DataError(f"{type(call.stock).__name__} does not take images of {sizes} pixels: {error}") from error

    def _layout(self, outputs: Outputs) -> TokenLayout:
        layout = layout_of(outputs, {each for marks in self._marks.values() for each in marks.placeholder_ids})
        if layout["span"] == [0, 0]:
            raise DataError(f"{type(self.stock).__name__} gives this image no tokens. Use a larger one.")
        return layout

    def _load(self, item: Item) -> Mapping[str, Tensor]:
        outputs = self._outputs(item["text"], list(map(self._pixels, item["references"])))
        sizes = tensors_of(item)[1]
        if checksum_of(outputs.ids[slice(*item["span"])]) != item["checksum"] or not all(
            name in outputs.tensors and torch.equal(outputs.tensors[name], each) for name, each in sizes.items()
        ):
            raise DataError(
                f"The processor gives the image {name_of(item['references'][0]['frames'][0])} other tokens than when "
                "the data was prepared, perhaps because transformers has changed. Empty data.cache_dir."
            )
        return outputs.tensors
