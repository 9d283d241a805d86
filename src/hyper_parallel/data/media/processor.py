"""The model's own processor, between references to images and their tokens and pixels."""

import copy
import json
import math
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from hyper_parallel.batch.media import Media, PlacedMedia
from hyper_parallel.config import DataConfig, ModelConfig
from hyper_parallel.data.cache.folders import digest
from hyper_parallel.data.media import decoding
from hyper_parallel.data.media.calls import Kind, Pixels
from hyper_parallel.data.media.items import Item, ProcessedMedia, Reference, checksum_of, tensors_of
from hyper_parallel.data.media.measuring import BETWEEN, Measurer, Shape
from hyper_parallel.data.media.references import Frames, has_changed, name_of
from hyper_parallel.data.reading.records import Record
from hyper_parallel.data.tokenizer import Tokenizer
from hyper_parallel.errors import DataError
from hyper_parallel.models.building.hub import read_json_object
from hyper_parallel.models.building.processor import (
    PROCESSOR_FILES,
    fetch_processor,
    processor_source,
    stored_processor,
)

MOST_FRAMES = 256
_LARGEST_TRIED = 4_000_000  # pixels


class MarkEdit(NamedTuple):
    start: int
    end: int
    text: str


class Expansion(NamedTuple):
    text: str
    """With each mark replaced."""
    edits: list[MarkEdit]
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
        self._measurer: Measurer | None = None
        self._loading = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source, self._trusts, self._data, self._tokenizer), {"_frames": self._frames}

    @property
    def stock(self) -> Any:
        return self._loaded.call.stock

    @cached_property
    def identity(self) -> str:
        """A digest of its settings and `data.image_pixels`. It does not load the processor."""
        folder = fetch_processor(self._source, self._trusts)
        files = [folder / name for name in PROCESSOR_FILES if (folder / name).is_file()]
        return digest([list(map(read_json_object, files)), self._data.image_pixels])

    @property
    def chat_template(self) -> Any:
        """`data.chat_template`, or else the processor's, which may not be the tokenizer's."""
        return self._template_of(self.stock)

    def mark(self, kind: Kind) -> str:
        """The token that the processor replaces. Templates write it, often between others."""
        return self._loaded.marks(kind).spellings[-1]

    def written(self, kind: Kind) -> str:
        """The mark with the tokens that the template writes around it."""
        return self._loaded.marks(kind).written

    def placeholder_ids(self, kind: Kind) -> frozenset[int]:
        return self._loaded.marks(kind).roles.placeholder_ids

    def notes(self) -> list[str]:
        """For the user of data that has images."""
        if (limit := self._data.image_pixels) is None or limit > _LARGEST_TRIED:
            return []
        side = math.isqrt(limit)
        with suppress(DataError):  # a record's own image says so better
            shapes = (Shape(self.mark("image"), "image", (each, each)) for each in (side, 2 * side))
            at_limit, larger = (len(self._loaded.call.ids_of(self._loaded.of_shapes((s,)).texts[0])) for s in shapes)
            if at_limit >= larger:
                return [
                    f"data.image_pixels={limit} saves no tokens: {type(self.stock).__name__} brings images to a size "
                    f"of its own, and gives one at the limit {at_limit:,} tokens, as it does a larger one. For fewer, "
                    "lower that size in a copy of the model's processor files, if the model allows it."
                ]
        return []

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
        self._loaded.marks("video")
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
        kinds = dict.fromkeys(each["kind"] for each in references)
        found = [pair for kind in kinds for pair in self._find(text, references, kind)]
        if not found:
            return Expansion(text, [], [])
        matches, ordered = zip(*sorted(found, key=lambda pair: pair[0].start()), strict=True)
        marks, measurer = [match[0] for match in matches], self._loaded
        if all(measurer.marks(kind).follows_size for kind in kinds):
            texts, layouts = measurer.of_shapes(tuple(map(self._shape, marks, ordered)))
        else:
            texts, layouts = measurer.of_pixels(marks, list(map(self._pixels, ordered)))
        items: list[Item]
        if layouts:
            items = [{**each, "text": marks[n], "references": [ordered[n]]} for n, each in enumerate(layouts)]
        else:
            covered, shown = text[matches[0].start() : matches[-1].end()], list(map(self._pixels, ordered))
            layout = measurer.layout(measurer.outputs(covered, shown), shown)
            items = [{**layout, "text": covered, "references": list(ordered)}]
        edits = [MarkEdit(match.start(), match.end(), each) for match, each in zip(matches, texts, strict=True)]
        for start, end, replacement in reversed(edits):
            text = text[:start] + replacement + text[end:]
        return Expansion(text, edits, items)

    def starts(self, tokens: Sequence[int] | NDArray[Any], items: Sequence[Item]) -> list[int]:
        """Where each item's span starts among the tokens of a whole expanded text."""
        rest, starts, end, all_ids = np.array(tokens), list[int](), 0, set[int]()
        for item in items:
            all_ids |= (ids := self._loaded.roles(each["kind"] for each in item["references"]).placeholder_ids)
            start = end + int(next(iter(np.flatnonzero(np.isin(rest[end:], list(ids)))), 0))
            end = start + item["span"][1] - item["span"][0]
            if checksum_of(rest[start:end]) == item["checksum"]:
                starts.append(start)
                rest[start:end] = -1
        if len(starts) < len(items) or np.isin(rest, list(all_ids)).any():
            names = ", ".join(self.stock.tokenizer.convert_ids_to_tokens(sorted(all_ids)))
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
        return any(has_changed(frame) for each in item["references"] for frame in each["frames"])

    def made_up(self, sizes: Sequence[decoding.Size], seed: int = 0) -> tuple[list[int], list[PlacedMedia]]:
        """The tokens of a document's images, end to end, with their `Media`. Sizes are widths and heights."""
        references: list[Reference] = [
            {"kind": "image", "frames": [{"checksum": f"{own} {width}x{height}", "size": [width, height], "seed": own}]}
            for own, (width, height) in enumerate(sizes, start=seed)
        ]
        text, _, items = self.expand(self.written("image") * len(sizes), references)
        ids = self._loaded.call.ids_of(text)
        return ids, list(map(PlacedMedia, self.starts(ids, items), map(self.media, items)))

    def stock_inputs(self, input_ids: Tensor, placed: Sequence[PlacedMedia]) -> dict[str, Tensor]:
        """The model's inputs for a document of `[length]` tokens, from one call of the processor for all its images."""
        items = [media.item for _, media in placed]  # type: ignore[attr-defined]
        shown = [self._pixels(each) for item in items for each in item["references"]]
        outputs = self._loaded.outputs(BETWEEN.join(item["text"] for item in items), shown)
        inputs, starts = outputs.tensors | {"input_ids": input_ids[None]}, self.starts(outputs.ids, items)
        for name in self._loaded.roles(each.kind for each in shown).token_inputs:
            values = outputs.tensors[name]
            inputs[name] = values.new_zeros(1, len(input_ids))
            for (start, media), own in zip(placed, starts, strict=True):
                inputs[name][0, start : start + len(media)] = values[0, own : own + len(media)]
        return inputs

    @property
    def _loaded(self) -> Measurer:
        with self._loading:
            if self._measurer is None:
                # Processors change their tokenizer's padding, and some add tokens to it.
                stock = stored_processor(self._source, self._trusts, copy.deepcopy(self._tokenizer))
                self._measurer = Measurer(stock, self._template_of(stock))
            return self._measurer

    def _template_of(self, stock: Any) -> Any:
        return (None if self._data.chat_template else stock.chat_template) or self._tokenizer.chat_template

    def _find(self, text: str, references: Sequence[Reference], kind: Kind) -> list[tuple[re.Match[str], Reference]]:
        matches = list(re.finditer("|".join(map(re.escape, self._loaded.marks(kind).spellings)), text))
        if len(matches) != len(own := [each for each in references if each["kind"] == kind]):
            raise DataError(
                f"this record has {len(own)} {kind}(s), but its text has {len(matches)} {self.mark(kind)} once the "
                f"chat template has written it. Give each one mark, in a message whose {kind}s the template keeps."
            )
        return list(zip(matches, own, strict=True))

    def _size(self, reference: Reference) -> decoding.Size:
        width, height = reference["frames"][0]["size"]
        return decoding.limited((width, height), self._data.image_pixels)

    def _shape(self, mark: str, reference: Reference) -> Shape:
        return Shape(mark, reference["kind"], self._size(reference), len(reference["frames"]), reference.get("fps"))

    def _pixels(self, reference: Reference) -> Pixels:
        size, images = self._size(reference), map(self._frames.image, reference["frames"])
        frames = [each if each.size == size else each.resize(size) for each in images]
        return Pixels(reference["kind"], frames, reference.get("fps"))

    def _load(self, item: Item) -> Mapping[str, Tensor]:
        shown = list(map(self._pixels, item["references"]))
        outputs = self._loaded.outputs(item["text"], shown)
        if not self._loaded.layout(outputs, shown).items() <= item.items():
            raise DataError(
                f"The processor gives the image {name_of(item['references'][0]['frames'][0])} other tokens than when "
                "the data was prepared, perhaps because transformers has changed. Empty data.cache_dir."
            )
        return outputs.tensors
