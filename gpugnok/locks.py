"""Locks between processes, by way of SQLite. The system frees them however a process ends."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from gpugnok.errors import InputError


@contextmanager
def holding(path: Path | None) -> Iterator[None]:
    """SQLite's own lock, on an empty file: it works on every system, and between threads too."""
    with ExitStack() as stack:
        if path is not None:
            try:
                lock = sqlite3.connect(path, isolation_level=None)
                stack.callback(path.unlink, missing_ok=True)
                stack.callback(lock.close)
                lock.execute("PRAGMA journal_mode = OFF")
                lock.execute("BEGIN EXCLUSIVE")
            except sqlite3.Error as error:
                raise InputError(f"cannot record the run in {path.parent}: {error}") from None
        yield


def is_held(path: Path) -> bool:
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", timeout=0, uri=True)) as probe:
            probe.execute("PRAGMA schema_version")
    except sqlite3.Error as error:
        return error.sqlite_errorcode == sqlite3.SQLITE_BUSY
    return False


def enter_wal_mode(connection: sqlite3.Connection, seconds: float) -> None:
    # SQLite's own timeout does not cover two processes that switch the mode at once.
    deadline = time.monotonic() + seconds
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
        else:
            return
