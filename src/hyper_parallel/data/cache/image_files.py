"""Whether the images that an entry of the cache refers to are still what they were."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from hyper_parallel.data.cache.sealed import Mapped
from hyper_parallel.data.documents import Stretch
from hyper_parallel.data.reading.files import file_identity

_DOCUMENTS_AT_ONCE = 4096
_THREADS = 8  # a network's file system answers slowly, but many at once


def changed_images(text: Mapped, ends: Mapped, has_changed: Callable[[Any], bool]) -> dict[str, Any]:
    """For each file of the images that are not, JSON of how it is now."""

    def changed_in(bounds: tuple[int, int]) -> list[Any]:
        text.check(*bounds)
        lines = text.array[slice(*bounds)].tobytes().splitlines()
        items = (Stretch(*each).item for line in lines for each in json.loads(line))
        return [item for item in items if has_changed(item)]

    ends.check(0, len(ends.array))
    bounds = pairwise(np.append(ends.array[::_DOCUMENTS_AT_ONCE], ends.array[-1]).tolist())
    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(state for items in pool.map(changed_in, bounds) for item in items for state in _states(item))


def _states(item: Any) -> Iterator[tuple[str, Any]]:
    for frame in (frame for reference in item["references"] for frame in reference["frames"]):
        state = None
        with suppress(KeyError, OSError):
            state = file_identity(Path(frame["file"]))
        yield frame.get("file") or frame["checksum"], state
