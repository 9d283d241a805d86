"""Calling a stock processor from any thread, and seeing the text that it writes in place of the marks."""

import threading
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from PIL import Image
from torch import Tensor

Kind = Literal["image", "video"]


class Pixels(NamedTuple):
    kind: Kind
    frames: Sequence[Image.Image]
    fps: float | None = None


class Processed(NamedTuple):
    text: str
    """What the processor gave its tokenizer."""
    tensors: dict[str, Tensor]

    @property
    def ids(self) -> list[int]:
        return self.tensors["input_ids"][0].tolist()


class _Watched:
    """A tokenizer that notes each thread's last text. A call sets its padding, so they take turns."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.last, self._turn = tokenizer, threading.local(), threading.Lock()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tokenizer, name)

    def __call__(self, text: Any = None, *args: Any, **options: Any) -> Any:
        self.last.text = text if isinstance(text, str) else text[0]
        with self._turn:
            return self.tokenizer(text, *args, **options)


class ProcessorCall:
    def __init__(self, stock: Any) -> None:
        """The tokenizer of `stock` must be its alone."""
        self.stock = stock
        self.tokenizer = stock.tokenizer = _Watched(stock.tokenizer)

    def __call__(self, text: str, shown: Sequence[Pixels]) -> Processed:
        """As `apply_chat_template` calls it for one chat. A video keeps all its frames."""
        options: dict[str, Any] = {}
        if images := [each.frames[0] for each in shown if each.kind == "image"]:
            options["images"] = [images]
        if videos := [each for each in shown if each.kind == "video"]:
            options |= {"videos": [[list(each.frames) for each in videos]], "do_sample_frames": False}
            if any(each.fps for each in videos):
                options["video_metadata"] = list(map(_metadata, videos))
        self.tokenizer.last.text = ""
        with torch.device("cpu"):
            given = self.stock(text=[text], add_special_tokens=False, return_tensors="pt", **options)
        tensors = {name: each for name, each in given.items() if isinstance(each, Tensor) and name != "attention_mask"}
        return Processed(self.tokenizer.last.text, tensors)

    def ids_of(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]


def _metadata(video: Pixels) -> dict[str, Any]:
    count, (width, height) = len(video.frames), video.frames[0].size
    timing = {"fps": video.fps, "duration": count / video.fps if video.fps else None}
    return {"total_num_frames": count, "frames_indices": list(range(count)), "width": width, "height": height, **timing}
