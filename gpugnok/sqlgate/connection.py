"""The SQL gate as Python users see it."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import pyarrow as pa

from gpugnok.errors import InputError
from gpugnok.sqlgate.listings import nothing
from gpugnok.sqlgate.session import Session


class Connection:
    """A DuckDB database and its models. Make one with `connect`.

    Threads may share a connection; their calls take turns.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._lock = threading.RLock()
        # DuckDB holds the session's functions, so a forgotten session would lock its file for good.
        self._close = weakref.finalize(self, session.close)

    def sql(self, text: str) -> pa.Table:
        """Run the statements in `text`, and return the last one's result.

        The first error stops the script, as an `InputError` that gives its line and column.
        """
        table = nothing()
        with self._turn("text", text) as session:
            for result in session.run(text):
                table = result.table
        return table

    def register(self, name: str, frame: object) -> None:
        """Let this connection's queries read a pandas, Polars or Arrow frame as table `name`."""
        with self._turn("name", name) as session:
            session.register(name, frame)

    def model(self, name: str) -> Any:
        """A stored model as a fitted estimator, which imputes and scales as it does in SQL."""
        with self._turn("name", name) as session:
            return session.model(name)

    def close(self) -> None:
        """Release the database file. An open transaction is rolled back."""
        with self._lock:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _turn(self, parameter: str, value: object) -> Iterator[Session]:
        if not isinstance(value, str):
            raise InputError(f"{parameter} must be a string, not {type(value).__name__}")
        with self._lock:
            if not self._close.alive:
                raise InputError("the connection is closed")
            yield self._session


def connect(database: str | os.PathLike[str] | None = None, device: str = "auto") -> Connection:
    """Open the SQL gate on a DuckDB file, or in memory when `database` is None.

    Models are kept beside the file, in `<database>.models`. They train on `device`.
    """
    return Connection(Session(database, device))
