"""Writing users' text into SQL, where it stays text; and finding the files that a path means."""

import glob
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gpugnok.errors import InputError

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Column = tuple[str, str, list[Any]]  # a name, a SQL type and the values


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


def select(columns: list[Column]) -> str:
    """A query that gives these columns. NaN becomes NULL."""
    return "SELECT " + ", ".join(
        f"unnest({list_literal([v if v == v else None for v in values], sql_type)})"
        f" AS {identifier(name)}"
        for name, sql_type, values in columns
    )


def list_literal(values: list[Any], sql_type: str) -> str:
    """As one string, so that no value is ever read as SQL."""
    text = literal(json.dumps(values, default=str))
    if sql_type.startswith(("TIME", "DATE")):  # from text, DuckDB reads every spelling of these
        return f"CAST(CAST({text}::JSON AS VARCHAR[]) AS {sql_type}[])"
    return f"CAST({text}::JSON AS {sql_type}[])"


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
