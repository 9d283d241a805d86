"""What a processor writes for images of given sizes, alone and together."""

import sys
import threading
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from hyper_parallel.data.media.calls import Kind, Pixels, Processed, ProcessorCall
from hyper_parallel.data.media.decoding import Size, made_up
from hyper_parallel.data.media.items import TokenLayout, are_independent, layout_of
from hyper_parallel.data.media.marks import Marks, Roles, measure_marks
from hyper_parallel.errors import DataError
from hyper_parallel.models.building.processor import NoVideoProcessor

BETWEEN = "\n~and~\n"
"""Between the marks of a call that has no other text."""


class Shape(NamedTuple):
    """All of an image or a video but its content."""

    mark: str
    kind: Kind
    size: Size
    frames: int = 1
    fps: float | None = None


class Measured(NamedTuple):
    texts: list[str]
    """What replaces each mark."""
    layouts: list[TokenLayout] | None
    """None if they depend on each other."""


class Measurer:
    def __init__(self, stock: Any, template: Any) -> None:
        self.call, self._template, self._name = ProcessorCall(stock), template, type(stock).__name__
        self._marks: dict[Kind, Marks] = {}
        self._turn = threading.Lock()
        self.of_shapes = lru_cache(maxsize=1 << 14)(self._of_shapes)

    def marks(self, kind: Kind) -> Marks:
        with self._turn:
            if kind not in self._marks:
                part = getattr(self.call.stock, f"{kind}_processor", None)
                way_out = " Give the frames as images." if kind == "video" else ""
                if part is None or isinstance(part, NoVideoProcessor):
                    raise DataError(f"{self._name} takes no {kind}s{f': {part.why}' if part else ''}.{way_out}")
                self._marks[kind] = measure_marks(self.call, kind, self._template)
            return self._marks[kind]

    def roles(self, kinds: Iterable[Kind]) -> Roles:
        return Roles.of(map(self.marks, set(kinds)))

    def of_pixels(self, marks: Sequence[str], shown: Sequence[Pixels]) -> Measured:
        alone = [self.outputs(mark, [each]) for mark, each in zip(marks, shown, strict=True)]
        texts = [sys.intern(each.text) for each in alone]  # many sizes give one text
        if len(shown) > 1:
            together = self.outputs(BETWEEN.join(marks), shown)
            if len(joint := list(map(sys.intern, together.text.split(BETWEEN)))) != len(marks):
                raise DataError(f"{self._name} rewrites the text between images. Give a record only one.")
            if joint == texts and _values(together) < sum(map(_values, alone)):
                raise DataError(
                    f"{self._name} loses the pixels of some of this record's images or videos when it gets them "
                    "together. Give a record only one kind, or give the frames as images."
                )
            if joint != texts or not are_independent(together, alone, self.roles(each.kind for each in shown)):
                return Measured(joint, None)
        return Measured(texts, [self.layout(outputs, [each]) for outputs, each in zip(alone, shown, strict=True)])

    def outputs(self, text: str, shown: Sequence[Pixels]) -> Processed:
        try:
            return self.call(text, shown)
        except Exception as error:  # each processor raises what it likes
            what = " with ".join("{} of {}x{}".format(each.kind, *each.frames[0].size) for each in shown)
            raise DataError(f"{self._name} refuses the {what} pixels: {error}") from error

    def layout(self, outputs: Processed, shown: Sequence[Pixels]) -> TokenLayout:
        layout = layout_of(outputs, self.roles(each.kind for each in shown))
        if layout["span"] == [0, 0]:
            raise DataError(f"{self._name} gives this {shown[0].kind} no tokens. Use a larger one.")
        return layout

    def _of_shapes(self, shapes: tuple[Shape, ...]) -> Measured:
        shown = [Pixels(s.kind, [made_up(seed, s.size)] * s.frames, s.fps) for seed, s in enumerate(shapes)]
        return self.of_pixels([each.mark for each in shapes], shown)


def _values(outputs: Processed) -> int:
    return sum(each.numel() for each in outputs.tensors.values() if each.is_floating_point())
