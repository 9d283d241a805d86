"""From an image file's bytes to the pixels that a processor gets."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from hyper_parallel.errors import DataError

MOST_PIXELS = 80_000_000
"""Decoded, that is 320 MB."""
MOST_BYTES = 256 << 20

Size = tuple[int, int]
"""Width and height."""

_TURNED = (5, 6, 7, 8)  # the EXIF orientations that swap the sides
_WAY_OUT = "Repair it, or remove the record."


def decode(content: bytes, name: str) -> Image.Image:
    """Upright and in RGB, as `transformers.image_utils.load_image` gives it."""
    with _opened(content, name) as image:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return image if image.mode == "RGB" else image.convert("RGB")


def size_of(content: bytes, name: str, checks: bool) -> Size:
    """That of `decode`. A JPEG is not decoded, or if it `checks`, at an eighth of its size, which reads all of it."""
    with _opened(content, name) as image:
        if image.format not in ("JPEG", "MPO"):
            return decode(content, name).size
        width, height = image.size
        if checks:
            image.draft(None, (1, 1))
            image.load()
        return (height, width) if image.getexif().get(ExifTags.Base.Orientation) in _TURNED else (width, height)


def limited(size: Size, most_pixels: int | None) -> Size:
    """With its shape kept, and its sides rounded down."""
    width, height = size
    if most_pixels is None or width * height <= most_pixels:
        return width, height
    factor = math.sqrt(most_pixels / (width * height))
    return max(1, min(int(width * factor), most_pixels)), max(1, min(int(height * factor), most_pixels))


def made_up(seed: int, size: Size) -> Image.Image:
    """Patches of colour that fade into each other."""
    colours = np.random.default_rng(seed).integers(0, 256, (16, 16, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.BILINEAR)


def too_many_bytes(name: str) -> DataError:
    return DataError(f"{name} has more than {MOST_BYTES:,} bytes, which is the limit. Save it smaller.")


@contextmanager
def _opened(content: bytes, name: str) -> Iterator[Image.Image]:
    try:
        image = Image.open(io.BytesIO(content))
        if image.format == "EPS":  # Pillow would have Ghostscript run it
            raise DataError(f"{name} is a PostScript program. Save it as PNG or JPEG.")
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        yield image
    except DataError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise DataError(f"{name} has more than {MOST_PIXELS:,} pixels, which is the limit. Scale it down.") from None
    except UnidentifiedImageError:
        if content.startswith(b"version https://git-lfs"):
            raise DataError(f"{name} is a Git LFS pointer. Fetch the file with `git lfs pull`.") from None
        what = f"it starts with {content[:24]!r}" if content else "it is empty"
        raise DataError(f"{name} is in no format that Pillow reads: {what}. {_WAY_OUT}") from None
    except Exception as error:  # each format's decoder raises what it likes
        raise DataError(f"{name} is broken ({error}). {_WAY_OUT}") from error
