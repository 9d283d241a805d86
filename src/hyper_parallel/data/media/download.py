"""Fetching an image that a record gives as a URL."""

import http.client
import string
import time
import urllib.error
import urllib.parse
import urllib.request

from hyper_parallel.data.media import decoding
from hyper_parallel.errors import DataError

SILENCE_S = 20
PATIENCE_S = 120
PAUSE_S = 1


def download(url: str, name: str, tries: int = 3) -> bytes:
    """Passing failures are tried again."""
    try:
        return _content(url, name)
    except DataError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        is_refusal = isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code != 429
        if is_refusal or isinstance(error, ValueError) or tries == 1:
            raise DataError(f"{name} cannot be fetched ({error}). Try again, or remove the record.") from error
    time.sleep(PAUSE_S)
    return download(url, name, tries - 1)


def _content(url: str, name: str) -> bytes:
    deadline, content = time.monotonic() + PATIENCE_S, bytearray()
    request = urllib.request.Request(
        urllib.parse.quote(url, string.punctuation), headers={"User-Agent": "hyper-parallel"}
    )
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
