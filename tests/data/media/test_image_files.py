"""From an image as a record gives it to its pixels. The oracle is transformers' own loader."""

import base64
import io
import json
import os
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, quote_from_bytes

import pytest
from PIL import Image, ImageFile
from transformers.image_utils import load_image

from hyper_parallel.config import DataConfig
from hyper_parallel.data.media import decoding, download
from hyper_parallel.data.media.references import Frames, has_changed
from hyper_parallel.data.reading.records import Record
from hyper_parallel.errors import DataError
from tests.support.vision import picture


def encoded(image, kind="PNG", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def see_through(mode):
    image = picture(0, 40, 24).convert(mode)
    image.putalpha(picture(1, 40, 24).convert("L"))
    return image


PICTURE = picture(0, 40, 24)
PNG, JPEG = encoded(PICTURE), encoded(picture(0, 200, 120), "JPEG")
BASE64 = base64.b64encode(PNG).decode()
FILES = {
    **{f"jpeg turned {n}": encoded(PICTURE, "JPEG", n) for n in range(1, 9)},
    **{f"{kind} turned": encoded(PICTURE, kind, 6) for kind in ("PNG", "WEBP", "TIFF")},
    "two pictures turned": encoded(PICTURE, "MPO", 8, save_all=True, append_images=[picture(1, 40, 24)]),
    "progressive": encoded(PICTURE, "JPEG", progressive=True),
    "cmyk": encoded(PICTURE.convert("CMYK"), "JPEG", 6),
    "grey": encoded(PICTURE.convert("L"), "JPEG"),
    "one bit": encoded(PICTURE.convert("1")),
    "sixteen bits": encoded(PICTURE.convert("L").convert("I;16")),
    "palette": encoded(PICTURE.quantize(16)),
    "transparent palette": encoded(PICTURE.quantize(16), transparency=3),
    "alpha": encoded(see_through("RGB")),
    "grey alpha": encoded(see_through("L")),
    "animation": encoded(PICTURE, "GIF", save_all=True, append_images=[picture(1, 40, 24)]),
}


@pytest.fixture
def frames(tmp_path):
    return Frames(DataConfig(cache_dir=tmp_path / "cache", fetch_urls=True))


@pytest.fixture
def refer(frames, tmp_path):
    record = Record({}, "chats.jsonl, line 1", folder=str(tmp_path))
    return lambda value, is_streamed=False: json.loads(json.dumps(frames.refer(value, record, is_streamed)))


@pytest.mark.parametrize("name", FILES)
def test_pixels_are_the_stock_loaders(name, frames, refer, tmp_path):
    (tmp_path / "image").write_bytes(FILES[name])
    expected = load_image(str(tmp_path / "image"))
    for frame in (refer("image"), refer("image", is_streamed=True), refer(Image.open(tmp_path / "image"))):
        image = frames.image(frame)
        assert (image.mode, image.size, image.tobytes()) == ("RGB", expected.size, expected.tobytes())
        assert tuple(frame["size"]) == expected.size


@pytest.mark.parametrize("is_streamed", [False, True])
def test_every_form_of_an_image_has_one_checksum(frames, refer, tmp_path, is_streamed):
    (path := tmp_path / "my photos/a.png").parent.mkdir()
    path.write_bytes(PNG)
    forms = [
        *("my photos/a.png", str(path), f"file://{path}", f"file://{quote(str(path))}"),
        *(PNG, BASE64, base64.encodebytes(PNG).decode(), base64.urlsafe_b64encode(PNG).decode().rstrip("=")),
        *(f"data:image/png;base64,{BASE64}", f"data:image/png,{quote_from_bytes(PNG)}"),
        *({"bytes": PNG, "path": "gone.png"}, {"bytes": None, "path": str(path)}, {"url": "my photos/a.png"}),
    ]
    found = [refer(form, is_streamed) for form in forms]
    assert len({frame["checksum"] for frame in found}) == 1
    assert all(frames.image(frame).tobytes() == PICTURE.tobytes() for frame in found)
    assert (tmp_path / "cache").exists() != is_streamed


def test_short_base64_is_no_path(frames, refer):
    assert frames.image(refer(base64.b64encode(encoded(picture(0, 2, 1))).decode())).size == (2, 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"<html>Not found</html>", "no format that Pillow reads: it starts with b'<html>"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (PNG[: len(PNG) // 2], "is broken"),
        (JPEG[:-200], "is broken"),
        (encoded(PICTURE, "EPS"), "PostScript"),
    ],
    ids=["empty", "page", "pointer", "half a png", "most of a jpeg", "eps"],
)
def test_a_broken_file_is_named(refer, tmp_path, content, message):
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(DataError, match=f"the image {tmp_path}/a.jpg .*{message}"):
        refer("a.jpg")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("gone.png", "gone.png does not exist. A relative path starts from the data file's folder"),
        ("photos/of/the/summer/before/last/0001", "0001 does not exist"),
        (".", "is not a file"),
        ("a\0.png", "cannot be read"),
        ("s3://bucket/a.png", "Download it"),
        (BASE64[:2000], "the embedded image is broken"),
        (f"data:image/png;base64,{BASE64[:2001]}", "not valid base64"),
        *((each, "an image is a path") for each in ("", 7, None, {"bytes": None, "path": None})),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_what_is_no_image_is_refused(refer, value, message):
    with pytest.raises(DataError, match=message):
        refer(value)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_a_huge_image_is_refused_by_its_header(refer, monkeypatch, side):
    header = b"IHDR" + struct.pack(">II", side, side) + PNG[24:29]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("It was decoded."))
    with pytest.raises(DataError, match="more than 80,000,000 pixels"):
        refer(PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:])


def test_a_huge_file_is_refused_by_its_size(refer, tmp_path):
    with (tmp_path / "a.png").open("wb") as file:
        file.truncate(decoding.MOST_BYTES + 1)
    with pytest.raises(DataError, match="more than 268,435,456 bytes"):
        refer("a.png")


def test_a_file_that_changes_is_noticed(frames, refer, tmp_path):
    (path := tmp_path / "a.bmp").write_bytes(encoded(PICTURE, "BMP"))
    frame, before = refer("a.bmp"), path.stat()
    os.utime(path, (1, 1))
    assert not has_changed(frame)
    path.write_bytes(encoded(picture(1, 40, 24), "BMP"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    frame["status"][2] -= 1  # the clock may not have moved
    assert has_changed(frame)
    with pytest.raises(DataError, match=r"a\.bmp has changed since the data was prepared"):
        frames.image(frame)
    path.unlink()
    assert has_changed(frame)
    with pytest.raises(DataError, match=r"does not exist\. It was there"):
        frames.image(frame)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        status, content, length = self.server.answers.pop(0)
        if status is None:
            self.server.is_closing.wait(10)
            return
        self.send_response(status)
        if length is not None:
            self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """It gives its `answers` in turn: a status or None for silence, the content, and the length that it announces."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "PAUSE_S", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.answers, server.is_closing = [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/my cat.png"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.is_closing.set()
        server.shutdown()


def test_a_url_is_not_fetched_unless_asked(server, tmp_path):
    with pytest.raises(DataError, match=r"data\.fetch_urls=true"):
        Frames(DataConfig(cache_dir=tmp_path)).refer(server.url, Record({}, ""), False)
    assert not server.asked


def test_a_url_is_fetched_once_and_then_stays_the_same(server, frames, refer):
    server.answers = [(503, b"", 0), (200, PNG[:50], len(PNG)), (200, PNG, len(PNG)), (200, JPEG, len(JPEG))]
    frame = refer(server.url)
    assert refer(server.url) == frame
    assert frames.image(frame).tobytes() == PICTURE.tobytes()
    assert server.asked == ["/my%20cat.png"] * 3


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ([(404, b"", 0)], "cannot be fetched .*404"),
        ([(None, b"", 0)] * 3, "cannot be fetched .*timed out"),
        ([(200, b"", 1 << 40)], "more than 3,000 bytes"),
        ([(200, bytes(3001), None)], "more than 3,000 bytes"),
        ([(200, b"<html>", 6)], "no format"),
    ],
    ids=["missing", "silent", "announced as huge", "huge", "a page"],
)
def test_a_failed_download_is_named_and_not_kept(server, refer, monkeypatch, tmp_path, answers, message):
    if answers[0][0] is None:
        monkeypatch.setattr(download, "SILENCE_S", 0.1)
    monkeypatch.setattr(decoding, "MOST_BYTES", 3000)
    server.answers = list(answers)
    with pytest.raises(DataError, match=f"{server.url} .*{message}"):
        refer(server.url)
    assert not (tmp_path / "cache").exists()
