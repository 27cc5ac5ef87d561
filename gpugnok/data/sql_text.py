"""Writing users' text into SQL, where it stays text; and finding the files that a path means."""

import glob
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from gpugnok.errors import InputError

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(value: object) -> str:
    if isinstance(value, bool | int | float):
        return str(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(literal, value)) + "]"
    return "'" + str(value).replace("'", "''").replace("\0", "\\0") + "'"


def file_list(files: Iterable[Path]) -> str:
    """DuckDB takes every path as a pattern, so these are escaped."""
    return literal([glob.escape(str(file.absolute())) for file in files])


def patterns_of(paths: Paths) -> list[str]:
    try:
        return [os.fspath(p) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    except TypeError:
        raise InputError(f"a path, a pattern or a list of them is needed, not {paths!r}") from None


def matching_files(paths: Paths) -> list[Path]:
    """In order of name, for each pattern. A path that exists is never taken as a pattern."""
    files: list[Path] = []
    for pattern in patterns_of(paths):
        path = Path(os.path.expanduser(pattern))  # noqa: PTH111  (it leaves an unknown user be)
        found = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
        if not (found := sorted(name for name in found if not Path(name).is_dir())):
            raise InputError(f"no file matches {pattern!r}")
        files += map(Path, found)
    return files
