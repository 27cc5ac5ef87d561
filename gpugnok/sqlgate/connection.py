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
    """A DuckDB database and its models. Make one with `gpugnok.connect`.

    Threads may share a connection; their calls take turns. Statements about the catalog alone,
    such as `ALTER MODEL … CANCEL TRAINING` and queries of `training_runs()`, do not wait.
    A `with` block closes the connection at its end.

    Examples
    --------
    >>> import pyarrow as pa
    >>> import gpugnok as gg
    >>> with gg.connect(device="cpu") as db:
    ...     db.register("points", pa.table({"x": [0, 1, 2, 3], "label": [1, 3, 5, 7]}))
    ...     _ = db.sql("CREATE MODEL line TYPE 'linear_regression' AS SELECT * FROM points")
    ...     db.sql("SELECT round(line(10), 6) AS y").to_pylist()
    [{'y': 21.0}]
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        # DuckDB holds the session's functions, so a forgotten session would lock its file for good.
        self._close = weakref.finalize(self, session.close)

    def sql(self, text: str) -> "pa.Table":
        """Run SQL statements, which may train, manage and call models.

        Parameters
        ----------
        text : str
            One statement, or several separated by semicolons.

        Returns
        -------
        pyarrow.Table
            The last statement's result.

        Raises
        ------
        InputError
            At the first error, with its line and column. Later statements do not run.
        """
        rows: Rows = NOTHING
        for result in self._open("text", text).run(text):
            rows = result.rows
        return rows.to_arrow() if isinstance(rows, Listing) else rows

    def register(self, name: str, frame: object) -> None:
        """Let this connection's queries read a data frame as a table.

        Parameters
        ----------
        name : str
            The table's name in SQL.
        frame : pandas.DataFrame, polars.DataFrame or pyarrow.Table
            The rows. They are not stored in the database.
        """
        self._open("name", name).register(name, frame)

    def model(self, name: str) -> Any:
        """Load the current version of a stored model.

        Parameters
        ----------
        name : str
            The model's name in SQL.

        Returns
        -------
        estimator
            The fitted estimator. It encodes columns as the model does in SQL.

        Raises
        ------
        InputError
            If there is no such model.
        """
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
    """Open a DuckDB database in which SQL can train and call models.

    Parameters
    ----------
    database : str or path-like, default=None
        A DuckDB file, which is created if need be. Its models are kept beside it, in
        ``<database>.models``. With None, tables and models stay in memory.
    device : str, default="auto"
        Where models train: "auto", "cpu", "cuda", some GPUs as in "cuda:0,2", or "emulated".

    Returns
    -------
    Connection
        The open connection.

    Examples
    --------
    >>> import gpugnok as gg
    >>> with gg.connect() as db:
    ...     db.sql("SHOW MODELS").num_rows
    0
    """
    return Connection(Session(database, device))
