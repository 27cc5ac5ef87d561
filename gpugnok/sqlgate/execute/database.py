"""The DuckDB connection: its queries can be interrupted, and its errors have a position."""

import json
import re
import secrets
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import pyarrow as pa
from duckdb.func import FunctionNullHandling, PythonUDFType
from duckdb.sqltypes import DuckDBPyType

from gpugnok.data.sources import csv_files
from gpugnok.data.sql_text import literal
from gpugnok.errors import InputError
from gpugnok.sqlgate.parse.lexer import tokenize
from gpugnok.sqlgate.parse.positions import StatementError
from gpugnok.sqlgate.parse.statements import QUERY_VERBS, Forwarded, Span

T = TypeVar("T")

_INTERRUPT_EVERY_SECONDS = 0.05
_OUTPUT_ROWS = 1 << 16
_new_worker = partial(ThreadPoolExecutor, 1, "gpugnok-query")
_OWN = "SELECT database_name, path FROM duckdb_databases() WHERE database_name = current_database()"
_LOCK_CONFLICT = re.compile("Could not set lock on file|used by another process")


class Locked(InputError):
    """Another process has the database open."""


class Database:
    def __init__(self, path: Path | None, scratch: Path) -> None:
        self._functions: list[str] = []
        self._function_error: BaseException | None = None
        self.frames: dict[str, object] = {}
        with self._translated():
            self._connection = duckdb.connect(path or ":memory:")
            # The plain form of an error has no position that a program can read.
            self._connection.execute("SET errors_as_json = true")
            # Else `FROM name` would find this package's own Python variables.
            self._connection.execute("SET SESSION python_enable_replacements = false")
            # DuckDB draws its bar on standard output, among the results.
            self._connection.execute("SET enable_progress_bar = false")
            # The cache would keep what has been read, and grow with the files.
            self._connection.execute("SET enable_external_file_cache = false")
            ((self.name, own_file),) = self._connection.execute(_OWN).fetchall()
            if path is None:  # else it spills into the working directory
                spill = literal(str(scratch / f"duckdb-{id(self):x}"))
                self._connection.execute(f"SET temp_directory = {spill}")
            elif own_file is None:
                # DuckDB opens a file of rows as a view in memory, where new tables would be lost.
                self._connection.close()
                raise InputError(
                    f"{path} is a file of rows, not a database; name a database such as"
                    f" data.duckdb, or none, and read the file with FROM {literal(path.name)}"
                )
            self._functions.append(csv_files.install(self._connection, scratch))

    def close(self) -> None:
        # Functions belong to the database, which another connection may keep open.
        with suppress(duckdb.Error):
            self._connection.execute("ROLLBACK")
        with suppress(duckdb.Error):
            for name in self._functions:
                self._connection.remove_function(name)
        self._connection.close()

    def run(self, statement: Forwarded) -> pa.Table:
        with self._translated(statement):
            return self._interruptibly(lambda: _fetch(self._sql(statement)))

    def bind(self, query: Forwarded) -> duckdb.DuckDBPyRelation:
        """Resolve a query's columns without running it. What is not a query is refused."""
        with self._translated(query):
            (parsed,) = self._connection.extract_statements(query.text)
            # A PIVOT is MULTI: it first looks up the values that become its columns.
            kinds = (duckdb.StatementType.SELECT, duckdb.StatementType.MULTI)
            if query.verb not in QUERY_VERBS or parsed.type not in kinds:
                raise StatementError("expected a query, such as SELECT …", query.offset)
            return self._interruptibly(lambda: self._sql(query))

    def stream(self, statement: Forwarded) -> Generator[pa.Table, None, None]:
        with self._translated(statement):
            relation = self._interruptibly(lambda: self._sql(statement))
        yield from self.batches(relation, statement, _OUTPUT_ROWS)

    def batches(
        self, relation: duckdb.DuckDBPyRelation, query: Forwarded, rows: int
    ) -> Generator[pa.Table, None, None]:
        """In flat memory, and at least one. Until the last, the connection can run nothing else."""
        # One thread reads them all, since a new one for each batch slows the scan.
        with self._translated(query, OSError, pa.ArrowException), _new_worker() as worker:
            reader = self._interruptibly(lambda: relation.to_arrow_reader(rows), worker)
            with reader:
                read = partial(self._interruptibly, lambda: next(reader, None), worker)
                batch = read()
                yield pa.Table.from_batches([] if batch is None else [batch], reader.schema)
                while batch is not None and (batch := read()) is not None:
                    yield pa.Table.from_batches([batch])

    def interrupt(self) -> None:
        self._connection.interrupt()

    def execute(self, text: str, *parameters: object) -> list[Any]:
        """Run a short statement of the gate's own."""
        with self._translated():
            return self._connection.execute(text, parameters).fetchall()

    def resolve_type(self, name: Span) -> DuckDBPyType:
        try:
            return self._connection.sqltype(name.text)
        except duckdb.Error:
            raise StatementError(f"{name.text} is not a SQL type", name.offset) from None

    def register(self, name: str, frame: object) -> None:
        with self._translated():
            self._connection.register(name, frame)
        self.frames[name] = frame

    @contextmanager
    def registered(self, rows: object) -> Iterator[str]:
        """A name for the rows, while the block lasts."""
        with self._translated():
            self._connection.register(name := f"gpugnok_scored_{secrets.token_hex(4)}", rows)
        try:
            yield name
        finally:
            with suppress(duckdb.Error):  # a failed transaction drops it by its rollback
                self._connection.unregister(name)

    def add_function(self, name: str, function: Callable[..., pa.Array], returns: str) -> None:
        """Define a function of any Arrow arguments, NULLs included."""

        def call(*columns: pa.ChunkedArray) -> pa.Array:
            try:
                return function(*columns)
            except BaseException as error:
                self._function_error = error  # DuckDB passes on only its text
                raise

        self._connection.create_function(
            name,
            call,
            None,
            self._connection.sqltype(returns),
            type=PythonUDFType.ARROW,
            null_handling=FunctionNullHandling.SPECIAL,
        )
        self._functions.append(name)

    def _sql(self, statement: Forwarded) -> duckdb.DuckDBPyRelation:
        return self._connection.sql(csv_files.with_own_reader(statement.text))

    def _interruptibly(self, work: Callable[[], T], worker: Executor | None = None) -> T:
        """DuckDB can sit on a Ctrl-C until its query ends, so wait for it from another thread."""
        if threading.current_thread() is not threading.main_thread():
            return work()
        with nullcontext(worker) if worker else _new_worker() as runner:
            future = runner.submit(work)
            try:
                return future.result()
            finally:
                while not future.done():
                    self._connection.interrupt()
                    wait([future], _INTERRUPT_EVERY_SECONDS)
                del future  # else an error's traceback would hold the error

    @contextmanager
    def _translated(
        self, statement: Forwarded | None = None, *also: type[Exception]
    ) -> Iterator[None]:
        self._function_error = None
        caught: tuple[type[Exception], ...] = (duckdb.Error, *also)
        try:
            yield
        except caught as error:
            if self._function_error is not None:
                raise self._function_error from None
            cause, location = _read_error(error)
            if isinstance(error, duckdb.InterruptException):
                cause = self._failure_of_transaction() or cause
            if statement is None:
                raise (Locked if _LOCK_CONFLICT.search(cause) else InputError)(cause) from None
            if location is None and isinstance(
                error, duckdb.BinderException | duckdb.CatalogException
            ):
                location = self._binding_location(statement)
            raise StatementError(cause, _offset(statement, location)) from None

    def _failure_of_transaction(self) -> str | None:
        """In a failed transaction, DuckDB takes the binding of a table macro for interrupted."""
        try:
            self._connection.execute("SELECT 1").fetchall()
        except duckdb.Error as error:
            return _read_error(error)[0]
        return None

    def _binding_location(self, statement: Forwarded) -> tuple[int, int] | None:
        """A relation's binding errors have no location, but the same error from EXPLAIN has."""
        if statement.verb not in QUERY_VERBS:
            return None
        prefix = "EXPLAIN "
        try:
            self._connection.execute(prefix + csv_files.with_own_reader(statement.text)).fetchall()
        except duckdb.Error as error:
            _, location = _read_error(error)
            return location and (location[0] - len(prefix), location[1])
        return None


def _fetch(relation: duckdb.DuckDBPyRelation | None) -> pa.Table:
    table = None if relation is None else relation.to_arrow_table()
    return pa.Table.from_batches([], pa.schema([])) if table is None else table


def _read_error(error: Exception) -> tuple[str, tuple[int, int] | None]:
    """The message, and its place as a start and a length in UTF-8 bytes."""
    cause, location = str(error), None
    kind, _, body = cause.partition(": ")
    with suppress(ValueError, KeyError, TypeError):
        details = json.loads(body)
        cause = f"{kind}: {details['exception_message']}"
        start, length = json.loads(details["location"])
        location = (start, length)
    return cause.rstrip(), location


def _offset(statement: Forwarded, location: tuple[int, int] | None) -> int:
    """Where in the script a location lies; failing that, the statement's start."""
    if location is None or location[0] < 0:
        return statement.offset
    encoded = statement.text.encode()
    start, end = (
        len(encoded[:cut].decode(errors="ignore")) for cut in (location[0], sum(location))
    )
    # An error inside a view or macro is located in that definition, and misses these edges.
    edges = {edge for token in tokenize(statement.text) for edge in (token.start, token.end)}
    fits = sum(location) <= len(encoded) + 1 and {start, end} <= edges
    return statement.place(start if fits else 0)
