"""Training runs: their record in the catalog, their progress, and their cancelling.

A run holds a lock on a file of its own, which the system frees however the process ends. So any
process can tell a run that is alive from one that was killed, with no clock and no process id.
"""

import json
import secrets
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gpugnok.engine.interrupts import keeping_interrupts
from gpugnok.engine.progress import Callback, Progress, with_callback
from gpugnok.errors import InputError, TrainingCancelled
from gpugnok.locks import holding, is_held
from gpugnok.sqlgate.catalog.definition import now
from gpugnok.sqlgate.catalog.listings import Listing
from gpugnok.sqlgate.catalog.store import Catalog
from gpugnok.sqlgate.parse.lexer import fold

_POLL_SECONDS = 0.1
_LIVE = "status IN ('running', 'cancelling')"
_ABANDONED = {"error": "its process was killed, or could not write to the catalog"}
_COLUMNS = {
    **dict.fromkeys(("run_id", "model", "type", "status"), "VARCHAR"),
    **{"iteration": "BIGINT", "max_iterations": "BIGINT", "progress": "DOUBLE", "loss": "DOUBLE"},
    **{"started": "TIMESTAMPTZ", "seconds": "DOUBLE", "version": "BIGINT", "error": "VARCHAR"},
}


class TrainingRun:
    def __init__(self, catalog: Catalog, name: str, model_type: str) -> None:
        self.id = secrets.token_hex(6)
        self.callback = Callback(self._on_iteration)
        self._catalog = catalog
        self._name = name
        self._began = time.monotonic()
        self._facts: dict[str, Any] = {"model": name, "type": model_type, "started": now()}
        self._facts |= {"iteration": 0, "progress": 0.0}

    @contextmanager
    def recorded(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """Record the block as this run. `interrupt` stops a query, once the run is cancelled."""
        with holding(_lock_file(self._catalog, self.id)):
            try:
                with self._catalog.writing() as connection:
                    connection.execute(
                        "INSERT INTO runs VALUES (?, ?, 'running', ?)",
                        (self.id, fold(self._name), json.dumps(self._facts)),
                    )
                with keeping_interrupts(), self._monitored(interrupt), with_callback(self.callback):
                    yield
                self._end("failed", "another run stored a model of this name first")
            except BaseException as error:
                if isinstance(error, Exception) and self.callback.cancel.is_set():
                    self._end("cancelled", None)
                    raise TrainingCancelled(f"training of {self._name!r} was cancelled") from None
                stopped = isinstance(error, KeyboardInterrupt | TrainingCancelled)
                self._end(*(("cancelled", None) if stopped else ("failed", str(error))))
                raise

    def succeed(self, connection: sqlite3.Connection, version: int) -> None:
        """In the transaction that stores the model, so that no accepted cancel comes too late."""
        if not self._write(
            connection, "succeeded", "status = 'running'", version=version, progress=1.0
        ):
            self.callback.cancel.set()
            raise TrainingCancelled

    def _on_iteration(self, progress: Progress) -> None:
        self._facts = self._facts | {
            "iteration": progress.iteration,
            "max_iterations": progress.max_iterations,
            "progress": progress.iteration / progress.max_iterations,
            "loss": progress.loss,
        }
        self._look_for_cancel()

    def _look_for_cancel(self) -> None:
        query = "SELECT 1 FROM runs WHERE run_id = ? AND status = 'cancelling'"
        if self._catalog.read(query, self.id):
            self.callback.cancel.set()

    @contextmanager
    def _monitored(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """A thread reports progress, and stops a run that is between iterations or in its query."""
        over = threading.Event()

        def monitor() -> None:
            written = self._facts
            while not over.wait(_POLL_SECONDS):
                with suppress(InputError):  # a catalog that cannot be used fails the run at its end
                    self._look_for_cancel()
                    if self._facts is not written:
                        written = self._facts
                        with self._catalog.writing() as connection:
                            self._write(connection, None, _LIVE)
                if self.callback.cancel.is_set():
                    interrupt()

        thread = threading.Thread(target=monitor, name="gpugnok-run", daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def _end(self, status: str, error: str | None) -> None:
        # If this cannot be written, the freed lock still tells every reader that the run is over.
        with suppress(InputError), self._catalog.writing() as connection:
            self._write(connection, status, _LIVE, error=error)

    def _write(
        self, connection: sqlite3.Connection, status: str | None, condition: str, **more: Any
    ) -> bool:
        facts = self._facts | {"seconds": round(time.monotonic() - self._began, 3)} | more
        changed = connection.execute(
            "UPDATE runs SET status = coalesce(?, status), facts = ?"
            f" WHERE run_id = ? AND {condition}",
            (status, json.dumps(facts), self.id),
        )
        return changed.rowcount > 0


def listed(catalog: Catalog) -> Listing:
    """Every run, the oldest first."""
    abandoned = _abandoned(catalog)
    query = "SELECT run_id, status, facts FROM runs ORDER BY rowid"
    records = [
        json.loads(facts) | {"run_id": run_id, "status": status}
        for run_id, status, facts in catalog.read(query)
    ]
    for record in records:
        if record["run_id"] in abandoned and record["status"] in ("running", "cancelling"):
            record |= _ABANDONED | {"status": "failed"}
    return Listing.of(_COLUMNS, records)


def cancel(catalog: Catalog, name: str) -> Listing:
    """Ask every run of a model to stop. None of them will store a version."""
    abandoned = _abandoned(catalog)
    live = f"model_key = ? AND {_LIVE}"
    found = []
    if catalog.read(f"SELECT 1 FROM runs WHERE {live}", fold(name)):
        with catalog.writing() as connection:
            update = f"UPDATE runs SET status = 'cancelling' WHERE {live} RETURNING run_id"
            found = connection.execute(update, (fold(name),)).fetchall()
    rows = [(run_id, name, "cancelling") for (run_id,) in found if run_id not in abandoned]
    if not rows:
        raise InputError(f"model {name!r} is not training; FROM training_runs() lists the runs")
    return Listing(tuple((column, "VARCHAR") for column in ("run_id", "model", "status")), rows)


def _abandoned(catalog: Catalog) -> set[str]:
    """The runs that held no lock while on record as live. They have ended, or else were killed."""
    locks = {
        run_id: _lock_file(catalog, run_id)
        for (run_id,) in catalog.read(f"SELECT run_id FROM runs WHERE {_LIVE}")
    }
    freed = {run_id: path for run_id, path in locks.items() if path and not is_held(path)}
    for path in freed.values():
        with suppress(OSError):
            path.unlink()
    return set(freed)


def _lock_file(catalog: Catalog, run_id: str) -> Path | None:
    if catalog.path is None or not run_id.isalnum():
        return None
    return catalog.path.with_name(f"{catalog.path.name}-run-{run_id}")
