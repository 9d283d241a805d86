"""What the commands print: tables for people, and JSON for programs."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from hyper_parallel.launch.messages import escaped


class _TableOfText(Table):
    """Its cells hold names from users' files, so they are neither markup nor control codes."""

    def add_row(self, *cells: Any, **options: Any) -> None:
        super().add_row(*(Text(escaped(str(cell))) for cell in cells), **options)


def figures(*headings: str, texts: int) -> Table:
    """The first `texts` columns hold words, and the others numbers."""
    table = _TableOfText(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for number, heading in enumerate(headings):
        table.add_column(Text(escaped(heading)), justify="left" if number < texts else "right")
    return table


def print_json(answer: Mapping[str, Any]) -> None:
    """JSON has no NaN or infinity, so those are null."""
    print(json.dumps(json.loads(json.dumps(answer), parse_constant=lambda _: None), indent=2))


@contextmanager
def stdout_kept_for_json(is_wanted: bool) -> Iterator[None]:
    """Send to standard error whatever libraries and ranks print meanwhile."""
    sys.stdout.flush()
    original = os.dup(1)
    if is_wanted:
        os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
