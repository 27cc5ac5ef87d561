"""Reading through DuckDB: connections of our own, and results as streams that Ctrl-C stops."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import duckdb
import pyarrow as pa

from gpugnok.config import current_config
from gpugnok.data.sources.scan import Pieces, piece_rows, prefetched
from gpugnok.data.sources.spool import Scratch
from gpugnok.data.sql_text import literal
from gpugnok.errors import InputError

Connection = duckdb.DuckDBPyConnection

# A batch is sized before its Arrow types are known.
_CELL_BYTES = 8
_MOST_BATCH_ROWS = 1 << 17


def connect(scratch: Scratch, database: str | None = None) -> Connection:
    """A file is opened for reading only, unless this process has it open for writing."""
    with translated():
        if database is None:
            connection = duckdb.connect()
            connection.execute(f"SET temp_directory = {literal(str(scratch.path / 'duckdb'))}")
            connection.execute(f"SET threads = {current_config().thread_count}")
            # Left alone, it reads ahead of a slow consumer as far as its own memory limit allows.
            connection.execute(f"SET read_ahead_depth = {current_config().thread_count}")
            # The cache would keep what has been read, and grow with the files.
            connection.execute("SET enable_external_file_cache = false")
        else:
            try:
                connection = duckdb.connect(database, read_only=True)
            except duckdb.ConnectionException:
                connection = duckdb.connect(database)
        # Else `FROM name` would find this package's own Python variables.
        connection.execute("SET SESSION python_enable_replacements = false")
        connection.execute("SET enable_progress_bar = false")
    return connection


def result(connection: Connection, sql: str) -> Pieces:
    """A query's batches, after one of no rows that has its schema."""

    def batches() -> Pieces:
        with translated():
            relation = connection.sql(sql)
            rows = min(piece_rows(_CELL_BYTES * len(relation.columns)), _MOST_BATCH_ROWS)
            with closing(relation.to_arrow_reader(rows)) as reader:
                yield pa.RecordBatch.from_pylist([], reader.schema)
                yield from reader

    return prefetched([batches()], 1, connection.interrupt)


@contextmanager
def translated() -> Iterator[None]:
    """An error in mid-stream comes through Arrow, as an OSError with no number."""
    try:
        yield
    except (duckdb.Error, pa.ArrowInvalid, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise InputError(str(error).removeprefix("Invalid Input Error: ").rstrip()) from None
