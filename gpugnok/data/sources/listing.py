"""The files behind a source: which they are, their format, and whether they have changed."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Self

from gpugnok.data.sql_text import Paths, matching_files, patterns_of
from gpugnok.errors import InputError

Format = Literal["parquet", "csv", "json"]

_COMPRESSED = (".gz", ".zst")
_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".parquet", ".parq", ".pq"), "parquet"),
    **dict.fromkeys((".csv", ".tsv", ".txt"), "csv"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
}


class File(NamedTuple):
    path: str
    size: int
    modified: int

    @classmethod
    def at(cls, path: Path) -> Self:
        status = path.stat()
        return cls(str(path.absolute()), status.st_size, status.st_mtime_ns)


def check_unchanged(files: Iterable[File]) -> None:
    """Columns are read at different times, and their rows must still belong together."""
    for file in files:
        try:
            same = File.at(Path(file.path)) == file
        except FileNotFoundError:
            raise InputError(f"{file.path!r} was opened as a source, but is not there") from None
        if not same:
            raise InputError(f"{file.path!r} has changed since it was opened; read it anew")


def list_files(paths: Paths) -> list[File]:
    found: list[Path] = []
    for pattern in patterns_of(paths):
        if "://" in pattern:
            raise InputError(f"{pattern!r} is not a local file; read it through gpugnok.query")
        folder = Path(os.path.expanduser(pattern))  # noqa: PTH111
        found += _inside(folder) if pattern and folder.is_dir() else matching_files(pattern)
    if not found:
        raise InputError("the list of files is empty")
    for path in found:
        if not path.is_file():
            raise InputError(f"{str(path)!r} is not a regular file, so it cannot be read twice")
    return [File.at(path) for path in found]


def _inside(folder: Path) -> list[Path]:
    """Names that start with a dot or an underscore are the markers that Spark and Hive leave."""
    found = [
        path
        for path in folder.rglob("*")
        if not path.is_dir() and not any(p[0] in "._" for p in path.relative_to(folder).parts)
    ]
    if not found:
        raise InputError(f"the folder {str(folder)!r} has no files")
    return sorted(found, key=str)


def format_of(files: Sequence[File]) -> Format:
    first = _format(Path(files[0].path))
    for file in files[1:]:
        if (other := _format(Path(file.path))) != first:
            raise InputError(
                f"{files[0].path!r} is {first}, but {file.path!r} is {other}; "
                "give a pattern that matches one format"
            )
    return first


def _format(path: Path) -> Format:
    plain = path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path
    if known := _FORMATS.get(plain.suffix.lower()):
        return known
    with path.open("rb") as file:
        return "parquet" if file.read(4) == b"PAR1" else "csv"
