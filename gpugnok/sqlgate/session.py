"""Runs a script, statement by statement, against one database and its catalog.

DuckDB and the estimators are imported only by the statements that need them.
"""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from gpugnok.engine.devices import parse_device
from gpugnok.errors import InputError
from gpugnok.sqlgate import listings
from gpugnok.sqlgate.catalog import Catalog, Version
from gpugnok.sqlgate.parser import parse
from gpugnok.sqlgate.positions import StatementError, locate
from gpugnok.sqlgate.statements import (
    CreateModel,
    DescribeModel,
    DropModel,
    Forwarded,
    ShowModels,
    Span,
    Statement,
)

if TYPE_CHECKING:
    from gpugnok.sqlgate.database import Database
    from gpugnok.sqlgate.functions import ModelFunctions

_TRANSACTION_ENDS = ("COMMIT", "END", "ROLLBACK", "ABORT")
_QUERIES = ("SELECT", "FROM", "WITH", "(", "TABLE", "EXECUTE")


class Result(NamedTuple):
    table: pa.Table
    is_status: bool  # only "done", or a count of changed rows


class Session:
    def __init__(
        self, database: str | os.PathLike[str] | None, device: str, *, progress: bool = False
    ) -> None:
        parse_device(device)
        self._device = device
        self._progress = progress
        self._path = _resolve(database)
        self._catalog = Catalog(self._path)

    def close(self) -> None:
        try:
            if "_duckdb" in vars(self):
                vars(self).pop("_duckdb")[0].close()
        finally:
            self._catalog.close()

    def run(self, script: str) -> Iterator[Result]:
        """Each statement's result, as it ends. The first error stops the script."""
        offset = 0
        try:
            for statement in parse(script):
                offset = statement.offset
                yield self._execute(statement)
        except InputError as error:
            raise locate(error, script, offset) from None

    def register(self, name: str, frame: object) -> None:
        self._duckdb[0].register(name, frame)

    def model(self, name: str) -> Any:
        content = self._catalog.model_file(self._catalog.require(name))
        from gpugnok.estimators.loading import from_bytes

        return from_bytes(content, self._device)

    @cached_property
    def _duckdb(self) -> "tuple[Database, ModelFunctions]":
        from gpugnok.sqlgate.database import Database
        from gpugnok.sqlgate.functions import ModelFunctions

        database = Database(self._path)
        return database, ModelFunctions(database, self._catalog)

    def _execute(self, statement: Statement) -> Result:
        match statement:
            case Forwarded():
                return self._forward(statement)
            case CreateModel():
                return Result(listings.created(self._create(statement)), is_status=False)
            case ShowModels():
                return Result(listings.shown(self._catalog.current()), is_status=False)
            case DescribeModel(name=name):
                return Result(listings.described(self._require(name)), is_status=False)
            case DropModel(name=name, if_exists=if_exists):
                if not if_exists or self._catalog.find(name.text):
                    self._require(name)
                    self._catalog.drop(name.text)
                return Result(listings.nothing(), is_status=True)
        raise AssertionError(statement)

    def _forward(self, statement: Forwarded) -> Result:
        database, functions = self._duckdb
        if statement.verb in _TRANSACTION_ENDS:
            # No refresh here: a failed transaction accepts nothing but its end.
            functions.transaction_ended()
        else:
            functions.refresh()
        table = database.run(statement)
        looks_like_status = table.column_names in ([], ["Count"], ["Success"])
        return Result(table, looks_like_status and statement.verb not in _QUERIES)

    def _create(self, statement: CreateModel) -> Version:
        name = statement.name
        if statement.or_replace or self._catalog.find(name.text) is None:
            from gpugnok.sqlgate.training import train

            database, functions = self._duckdb
            functions.refresh()
            functions.check_name_is_free(name)
            self._catalog.check_writable()
            trained = train(database, statement, device=self._device, progress=self._progress)
            # The catalog is written once, after all else, so a failure above costs nothing stored.
            if version := self._catalog.add(*trained, replace=statement.or_replace):
                return version
        if statement.if_not_exists:
            return self._require(name)
        cause = f"model {name.text!r} exists; CREATE OR REPLACE MODEL stores a new version of it"
        raise StatementError(cause, name.offset)

    def _require(self, name: Span) -> Version:
        try:
            return self._catalog.require(name.text)
        except InputError as error:
            raise StatementError(str(error), name.offset) from None


def _resolve(database: str | os.PathLike[str] | None) -> Path | None:
    """The database's file, None in memory. Fixed now, since the working directory may change."""
    if database is None:
        return None
    if not isinstance(database, str | os.PathLike):
        raise InputError(f"database must be a path or None, not {type(database).__name__}")
    text = os.fspath(database)
    if text == "" or text.startswith(":memory:"):
        return None
    path = Path(text).expanduser().resolve()
    if path.is_dir():
        raise InputError(f"{text} is a folder; name a database file, such as data.duckdb")
    if not path.parent.is_dir():
        raise InputError(f"cannot open {text}: there is no folder {path.parent}")
    return path
