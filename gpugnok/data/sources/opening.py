"""Making a `Source`: of files, of a query, or of a stream."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from gpugnok.data.sources.listing import format_of, list_files
from gpugnok.data.sources.scan import Pieces
from gpugnok.data.sources.source import Source, file_scan, reopened
from gpugnok.data.sources.streams import StreamScan
from gpugnok.data.sql_text import Paths
from gpugnok.errors import InputError

# Sources pickled by release 0.1.0 look for `reopened` here.
__all__ = ["query", "read", "reopened", "spooled"]


def read(path_or_glob: Paths) -> Source:
    """The rows of Parquet, CSV or JSON files, in order of their names. Nothing is read yet.

    It takes a file, a folder, a pattern such as `trips/**/*.parquet`, or a list of them. Folders
    named like `year=2024` become columns. The files must not change while the source is in use.
    """
    files = list_files(path_or_glob)
    return Source(file_scan(files, format_of(files)))


def query(sql: str, database: Any = None) -> Source:
    """The result of a DuckDB query. It runs once, when its rows or columns are first needed.

    `database` is a DuckDB file or an open DuckDB connection; by default there is none, and the
    query reads files. The result is kept for later passes, on disk if it outgrows `memory_limit`.
    """
    from gpugnok.data.sources import duck, queries

    if not isinstance(sql, str):
        raise InputError(f"sql must be text, not {type(sql).__name__}")
    queries.check_query(sql)
    if isinstance(database, str | os.PathLike):
        path = Path(database).expanduser().absolute()
        if os.fspath(database) != ":memory:" and not path.is_file():
            raise InputError(f"there is no database file {os.fspath(database)!r}")
        database = None if os.fspath(database) == ":memory:" else str(path)
    elif database is not None and not isinstance(database, duck.Connection):
        raise InputError(
            f"database must be a path or a DuckDB connection, not {type(database).__name__}"
        )
    # A connection takes no other statement while a result is open, and this one is not ours.
    at_once = isinstance(database, duck.Connection)
    return Source(StreamScan(partial(queries.run, sql, database), at_once))


def spooled(reader: pa.RecordBatchReader) -> Source:
    """Read a stream to its end, here and now. Its errors pass through as they are."""

    def pieces() -> Pieces:
        yield pa.RecordBatch.from_pylist([], reader.schema)
        yield from reader

    scan = StreamScan(pieces, at_once=True)
    scan.count  # noqa: B018
    return Source(scan)
