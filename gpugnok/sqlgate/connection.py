"""The SQL gate as Python users see it."""

import os
import weakref
from typing import TYPE_CHECKING, Any, Self

from gpugnok.errors import InputError
from gpugnok.sqlgate.catalog.listings import NOTHING, Listing, Rows
from gpugnok.sqlgate.session import Session

if TYPE_CHECKING:
    import pyarrow as pa


class Connection:
    """A DuckDB database and its models. Make one with `connect`.

    Threads may share a connection; their calls take turns. Statements about the catalog alone,
    such as `ALTER MODEL … CANCEL TRAINING` and queries of `training_runs()`, do not wait.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        # DuckDB holds the session's functions, so a forgotten session would lock its file for good.
        self._close = weakref.finalize(self, session.close)

    def sql(self, text: str) -> "pa.Table":
        """Run the statements in `text`, and return the last one's result.

        The first error stops the script, as an `InputError` that gives its line and column.
        """
        rows: Rows = NOTHING
        for result in self._open("text", text).run(text):
            rows = result.rows
        return rows.to_arrow() if isinstance(rows, Listing) else rows

    def register(self, name: str, frame: object) -> None:
        """Let this connection's queries read a pandas, Polars or Arrow frame as table `name`."""
        self._open("name", name).register(name, frame)

    def model(self, name: str) -> Any:
        """A stored model as a fitted estimator, which encodes columns as it does in SQL."""
        return self._open("name", name).model(name)

    def close(self) -> None:
        """Release the database file. An open transaction is rolled back."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self, parameter: str, value: object) -> Session:
        if not isinstance(value, str):
            raise InputError(f"{parameter} must be a string, not {type(value).__name__}")
        self._session.check_open()
        return self._session


def connect(database: str | os.PathLike[str] | None = None, device: str = "auto") -> Connection:
    """Open the SQL gate on a DuckDB file, or in memory when `database` is None.

    Models are kept beside the file, in `<database>.models`. They train on `device`.
    """
    return Connection(Session(database, device))
