"""Fetching an image that a record gives as a URL."""

import http.client
import time
import urllib.error
import urllib.request

from hyper_parallel.data.media import decoding
from hyper_parallel.errors import DataError

SILENCE_S = 20
PATIENCE_S = 120
_TRIES = 3
_PAUSE_S = 1


def download(url: str, name: str) -> bytes:
    """Passing failures are tried again."""
    for tries_left in reversed(range(_TRIES)):
        try:
            return _content(url, name)
        except DataError:
            raise
        except (OSError, ValueError, http.client.HTTPException) as error:
            is_final = isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code != 429
            if is_final or isinstance(error, ValueError) or not tries_left:
                raise DataError(f"{name} cannot be fetched ({error}). Try again, or remove the record.") from error
        time.sleep(_PAUSE_S)
    raise AssertionError


def _content(url: str, name: str) -> bytes:
    deadline, content = time.monotonic() + PATIENCE_S, bytearray()
    request = urllib.request.Request(url, headers={"User-Agent": "hyper-parallel"})
    with urllib.request.urlopen(request, timeout=SILENCE_S) as response:
        announced = int(response.headers.get("Content-Length") or 0)
        while max(announced, len(content)) <= decoding.MOST_BYTES:
            if not (part := response.read1(1 << 20)):
                if len(content) < announced:
                    raise OSError(f"it ended after {len(content):,} of {announced:,} bytes")
                return bytes(content)
            if time.monotonic() > deadline:
                raise TimeoutError(f"it took more than {PATIENCE_S} s")
            content += part
    raise decoding.too_many_bytes(name)
