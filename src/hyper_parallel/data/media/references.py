"""From an image as a record gives it to a small reference, and from that back to its pixels."""

import base64
import binascii
import io
import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NotRequired, TypedDict
from urllib.parse import unquote, unquote_to_bytes

import xxhash
from PIL import Image, ImageOps

from hyper_parallel.config import DataConfig
from hyper_parallel.data.cache.folders import cache_root
from hyper_parallel.data.media import decoding
from hyper_parallel.data.media.copies import Copies
from hyper_parallel.data.media.download import download
from hyper_parallel.data.reading.again import Rereader
from hyper_parallel.data.reading.records import Origin, Record
from hyper_parallel.errors import DataError

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+)://", re.I)
_BASE64 = re.compile(r"[\w+/\r\n-]{32,}={0,2}\s*", re.ASCII)
_LONGEST_PATH = 1024
_EMBEDDED = "the embedded image"


class Frame(TypedDict):
    """An image, or one of a video's. With none of the optional keys it is among the `Copies`."""

    checksum: str
    """Of the bytes of its file, wherever they lie."""
    size: list[int]
    """Width and height, once it is upright."""
    file: NotRequired[str]
    status: NotRequired[list[int]]
    origin: NotRequired[list[Any]]
    length: NotRequired[int]
    """Of the value that holds it in the record at `origin`."""
    url: NotRequired[str]
    content: NotRequired[str]
    """In base64. Only a stream's have it, and those are never stored."""
    where: NotRequired[str]
    seed: NotRequired[int]


class Frames:
    """The messages of `refer` continue a sentence that starts with the record's place."""

    def __init__(self, data: DataConfig) -> None:
        self._fetches = data.fetch_urls
        self._copies = Copies(cache_root(data.cache_dir).absolute() / "images")
        self.records = Rereader(self._copies.made_once)

    def refer(self, value: Any, record: Record, is_streamed: bool) -> Frame:
        """It is read to its end, so a broken one is found here. Every rank reads all of a stream, so not there."""
        value = _plain(value)
        place: dict[str, Any]
        if isinstance(value, str) and value[:8].lower().startswith(("http://", "https://")):
            name, place = f"the image {value:.200}", {"url": value}
            content = self._fetched(value, name)
        elif isinstance(value, str) and (path := _path_of(value, record.folder)):
            name, place = f"the image {path}", {"file": str(path), "status": _status(path)}
            content = _read(path, name)
        else:
            name, place, content = _EMBEDDED, {}, _unwrapped(value)
        size, checksum = decoding.size_of(content, name, checks=not is_streamed), _checksum(content)
        if is_streamed and "file" not in place:
            place = {"content": base64.b64encode(content).decode(), "where": record.where}
        elif "url" in place:
            if not self._copies.path(value).exists():
                self._copies.keep(value, content)
        elif not place and record.origin and any(each == value for each in _leaves(record.fields)):
            kind, source, *at = record.origin
            source = source if kind == "dataset" else str(Path(source).absolute())
            place = {"origin": [kind, source, *at], "length": len(value), "where": record.where}
        elif not place:
            self._copies.keep(checksum, content)
        return {"checksum": checksum, "size": list(size), **place}  # type: ignore[typeddict-item]

    def image(self, frame: Frame) -> Image.Image:
        if "seed" in frame:
            return decoding.made_up(frame["seed"], (frame["size"][0], frame["size"][1]))
        name = f"The image {name_of(frame)}"
        for content in self._candidates(frame, name):
            if _checksum(content) == frame["checksum"]:
                return decoding.decode(content, name)
        if "url" in frame:
            raise DataError(f"{name} is not what it was when the data was prepared. Empty data.cache_dir.")
        raise DataError(f"{name} has changed since the data was prepared. Put it back, or start the run again.")

    def has_changed(self, frame: Frame) -> bool:
        """Whether the cache that holds this is out of date. A data file's change is known without asking here."""
        if "file" in frame:
            path = Path(frame["file"])
            with suppress(DataError):
                return _status(path) != frame["status"] and _checksum(_read(path, "")) != frame["checksum"]
            return True
        if "origin" in frame or "content" in frame or "seed" in frame:
            return False
        return not self._copies.path(frame.get("url", frame["checksum"])).exists()

    def _candidates(self, frame: Frame, name: str) -> Iterator[bytes]:
        if "file" in frame:
            yield _read(Path(frame["file"]), name)
        elif "content" in frame:
            yield base64.b64decode(frame["content"])
        elif "url" in frame:
            yield self._fetched(frame["url"], name)
        elif "origin" in frame:
            for value in _leaves(self.records.fields(Origin(*frame["origin"]))):
                if len(value) == frame["length"]:
                    with suppress(DataError):
                        yield _unwrapped(value)
        else:
            yield _read(self._copies.path(frame["checksum"]), name)

    def _fetched(self, url: str, name: str) -> bytes:
        if not self._fetches:
            raise DataError(f"{name} is a URL, which is not fetched unless you set data.fetch_urls=true.")
        kept = self._copies.path(url)
        return _read(kept, name) if kept.exists() else download(url, name)


def name_of(frame: Frame) -> str:
    return frame.get("file") or frame.get("url") or (f"in {frame['where']}" if "where" in frame else frame["checksum"])


def _plain(value: Any) -> str | bytes:
    if isinstance(value, Mapping):  # `datasets` keeps a file's name beside its bytes, and OpenAI a detail beside a URL
        value = next((value[key] for key in ("bytes", "path", "url") if value.get(key) is not None), value)
    if isinstance(value, Image.Image):
        ImageOps.exif_transpose(value).convert("RGB").save(file := io.BytesIO(), "PNG", exif=b"")
        return file.getvalue()
    if isinstance(value, str | bytes) and value:
        return value
    raise DataError(f"an image is a path, a URL, base64, bytes or a `datasets` Image, not {value!r:.60}.")


def _path_of(value: str, folder: str) -> Path | None:
    """None if the text is the image itself."""
    if value[:5].lower() == "data:":
        return None
    if scheme := _SCHEME.match(value):
        if scheme[1].lower() != "file":
            raise DataError(
                f"the image {value:.200} has an address that cannot be read. Download it, and give its path."
            )
        value = value[scheme.end() :].removeprefix("localhost")
        value = value if os.path.exists(Path(folder, value)) else unquote(value)  # noqa: PTH110
    elif len(value) > _LONGEST_PATH:
        return None
    path = Path(folder, os.path.expanduser(value)).absolute()  # noqa: PTH111  # Path's raises for an unknown user
    if not os.path.exists(path) and _BASE64.fullmatch(value):  # noqa: PTH110  # Path's raises for a name too long
        with suppress(DataError):
            decoding.size_of(_unwrapped(value), _EMBEDDED, checks=False)
            return None
        if len(value) > 255:
            return None
    return path


def _unwrapped(value: str | bytes) -> bytes:
    if isinstance(value, bytes):
        return value
    if value[:5].lower() == "data:":
        header, _, value = value.partition(",")
        if not header.lower().endswith(";base64"):
            return unquote_to_bytes(value)
    try:
        return base64.b64decode(value.replace("-", "+").replace("_", "/") + "==")
    except (binascii.Error, ValueError) as error:
        raise DataError(f"{_EMBEDDED} is not valid base64 ({error}). Was it cut short?") from None


def _leaves(value: Any) -> Iterator[str | bytes]:
    if isinstance(value, str | bytes):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)


def _status(path: Path) -> list[int]:
    with suppress(OSError, ValueError):  # reading says what is wrong
        status = path.stat()
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return []


def _read(path: Path, name: str) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # a pipe would never end
            raise DataError(f"{name} is not a file. Give the path of an image.")
        if status.st_size > decoding.MOST_BYTES:
            raise decoding.too_many_bytes(name)
        return path.read_bytes()
    except DataError:
        raise
    except FileNotFoundError:
        raise DataError(f"{name} does not exist. A relative path starts from the data file's folder.") from None
    except (OSError, ValueError) as error:
        raise DataError(f"{name} cannot be read: {getattr(error, 'strerror', error)}.") from None


def _checksum(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)
