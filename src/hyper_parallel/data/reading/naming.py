"""What to call sources and their files in messages and metrics."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from hyper_parallel.data.reading.sources import LocalFiles, OpenSource

_MOST_LISTED_FILES = 20


def notes_on_files(source: OpenSource) -> Iterator[str]:
    """What a folder or a glob gave."""
    if not isinstance(source, LocalFiles) or source.files == [Path(source.source.path)]:
        return
    for verb, files in (
        ("reading", source.files),
        ("leaving out, as backups or lock files,", source.left_out),
        (
            "these are named like copies of other files, but their bytes differ, so they are read too:",
            source.named_as_copies,
        ),
    ):
        names = [str(file).removeprefix(f"{Path(source.source.path)}/") for file in files[:_MOST_LISTED_FILES]]
        more = f" and {len(files) - len(names):,} more" if len(files) > len(names) else ""
        if files:
            yield f"{source.source.path}: {verb} {', '.join(names)}{more}."


def by_name(sources: Sequence[OpenSource]) -> dict[str, OpenSource]:
    """By the shortest names that tell them apart."""
    long = [":".join(filter(None, (each.source.path, each.source.name, each.source.split))) for each in sources]
    short = [name if "*" in name else Path(name).name or name for name in long]
    numbered = [f"{name}#{number}" for number, name in enumerate(long, start=1)]
    names = next(names for names in (short, long, numbered) if len(set(names)) == len(names))
    return dict(zip(names, sources, strict=True))
