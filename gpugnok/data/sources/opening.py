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
    """Open Parquet, CSV or JSON files as one lazy table. No rows are read yet.

    The files are read in order of their names, and must not change while the source is in use.
    Folders named like `year=2024` become columns.

    Parameters
    ----------
    path_or_glob : str, path-like or list of them
        A file, a folder, or a pattern such as ``trips/**/*.parquet``. All files need one format.

    Returns
    -------
    Source
        The files' rows.

    Raises
    ------
    InputError
        If no file matches, or the files differ in format.

    Examples
    --------
    >>> import gpugnok as gg
    >>> trips = gg.read("trips/*.parquet")  # doctest: +SKIP
    >>> model = gg.KMeans(8).fit(trips.select(["distance", "fare"]))  # doctest: +SKIP
    """
    files = list_files(path_or_glob)
    return Source(file_scan(files, format_of(files)))


def query(sql: str, database: Any = None) -> Source:
    """Open the result of a DuckDB query as a lazy table.

    The query runs once, when its rows or columns are first needed. The result is kept for later
    passes, on disk if it outgrows `memory_limit`.

    Parameters
    ----------
    sql : str
        One query, such as a SELECT.
    database : str, path-like or duckdb.DuckDBPyConnection, default=None
        A DuckDB file or an open connection. By default there is none, and the query reads files.

    Returns
    -------
    Source
        The query's rows.

    Raises
    ------
    InputError
        If `sql` is not one query, or the database file does not exist.

    Examples
    --------
    >>> import gpugnok as gg
    >>> gg.query("SELECT 42 AS answer").to_arrow().to_pylist()
    [{'answer': 42}]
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
