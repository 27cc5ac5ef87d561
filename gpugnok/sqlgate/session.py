"""Runs a script, statement by statement, against one database and its catalog.

DuckDB and the estimators are imported only by the statements that need them.
"""

import os
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gpugnok.engine.devices import parse_device
from gpugnok.errors import InputError, StatementWarning, warn
from gpugnok.sqlgate.catalog import listings, runs
from gpugnok.sqlgate.catalog.listings import NOTHING, Rows
from gpugnok.sqlgate.catalog.store import SUFFIX, Catalog, Version
from gpugnok.sqlgate.parse import statements as ast
from gpugnok.sqlgate.parse.lexer import called_names, fold
from gpugnok.sqlgate.parse.parser import parse
from gpugnok.sqlgate.parse.positions import StatementError, locate, placed
from gpugnok.sqlgate.parse.statements import QUERY_VERBS, Forwarded, Span, Statement

if TYPE_CHECKING:
    from gpugnok.data.sources.spool import Scratch
    from gpugnok.sqlgate.execute.workspace import QueryContext

# They change no database, so they lose nothing by running apart from it.
_READING_VERBS = (*QUERY_VERBS, "COPY", "DESCRIBE", "SUMMARIZE", "EXPLAIN")


class StatementResult(NamedTuple):
    rows: Rows
    is_status: bool = False  # only "done", or a count of changed rows
    is_continued: bool = False  # more rows of the result before it


class Session:
    """Safe to share between threads. Those that need DuckDB take turns."""

    def __init__(
        self, database: str | os.PathLike[str] | None, device: str, *, progress: bool = False
    ) -> None:
        parse_device(device)
        self._device = device
        self._progress = progress
        self._path = _resolve(database)
        self.catalog = Catalog(self._path)
        self._turn = threading.RLock()
        self._closed = False
        self._frames: dict[str, object] = {}
        self._main: QueryContext | None = None
        self._scratch: Scratch | None = None

    def check_open(self) -> None:
        if self._closed:
            raise InputError("the connection is closed")

    def close(self) -> None:
        with self._turn, closing(self.catalog):
            main, self._main, self._closed = self._main, None, True
            if main is not None:
                main.close()
            if self._scratch is not None:
                self._scratch.remove()

    def run(self, script: str, *, in_parts: bool = False) -> Generator[StatementResult, None, None]:
        """Each statement's result, as it ends. The first error stops the script."""
        offset = 0
        try:
            for statement in parse(script):
                offset = statement.offset
                if isinstance(statement, Forwarded):
                    yield from self._forward(statement, in_parts)
                else:
                    rows = self._execute(statement)
                    yield StatementResult(rows, is_status=rows is NOTHING)
        except InputError as error:
            raise locate(error, script, offset) from None

    def register(self, name: str, frame: object) -> None:
        with self._workspace(anywhere=True, quiet=True) as workspace:
            workspace.database.register(name, frame)
            if workspace is not self._main:
                self._frames[name] = frame

    def model(self, name: str) -> Any:
        version = self.catalog.require(name)
        from gpugnok.sqlgate.execute.transfer import load

        return load(self.catalog, version, self._device).estimator

    def look_up(self, query: str) -> list[str]:
        """The names that a query of DuckDB's own catalog gives."""
        with self._workspace(anywhere=True, quiet=True) as workspace:
            return [name for (name,) in workspace.database.execute(query)]

    def _execute(self, statement: Statement) -> Rows:
        match statement:
            case ast.CreateModel():
                return self._put_in_use(self._create, statement)
            case ast.ImportModel():
                return self._put_in_use(self._import, statement)
            case ast.RestoreVersion():
                return self._put_in_use(self._restore, statement)
            case ast.ShowModels():
                return listings.shown(self.catalog.current())
            case ast.DescribeModel(name=name):
                return listings.described(self._require(name), self.catalog.numbers(name.text))
            case ast.CancelTraining(name=name):
                with placed(name.offset):
                    return runs.cancel(self.catalog, name.text)
            case ast.RenameModel(name=name, other=other):
                self._require(name)
                with self._workspace(anywhere=True, quiet=True) as workspace, placed(other.offset):
                    workspace.functions.check_name_is_free(other)
                    self.catalog.rename(name.text, other.text)
                    if callers := workspace.functions.callers(name.text):
                        warn(f"{name.text!r} is still called by {callers}", StatementWarning)
            case ast.ExportModel(name=name, path=path, as_onnx=as_onnx):
                version = self._require(name)
                from gpugnok.sqlgate.execute.transfer import export

                with placed(path.offset):
                    export(self.catalog, version, _file(path), as_onnx=as_onnx)
            case ast.TransferDatabase():
                self._transfer_database(statement)
            case ast.DropModel(name=name, if_exists=if_exists):
                if not if_exists or self.catalog.find(name.text):
                    self._require(name)
                    self.catalog.drop(name.text)
        return NOTHING

    def _forward(self, statement: Forwarded, in_parts: bool) -> Iterator[StatementResult]:
        if (runs_alone := self._listed_apart(statement)) is not None:
            yield StatementResult(runs_alone)
            return
        with self._workspace(anywhere=statement.verb in _READING_VERBS) as workspace:
            for number, table in enumerate(workspace.run(statement, in_parts=in_parts)):
                is_query = statement.verb in (*QUERY_VERBS, "EXECUTE")
                is_status = table.column_names in ([], ["Count"], ["Success"]) and not is_query
                yield StatementResult(table, is_status, is_continued=number > 0)

    def _listed_apart(self, statement: Forwarded) -> "Rows | None":
        """A query of `training_runs()` that needs no table need not wait for a run's end."""
        if statement.verb not in QUERY_VERBS or "training_runs" not in called_names(statement.text):
            return None
        if self._main is not None and self._turn.acquire(blocking=False):
            self._turn.release()
            return None
        with suppress(InputError), closing(self._open(None, {})) as apart:
            (table,) = apart.run(statement)
            return table
        return None

    def _put_in_use(self, act: Callable[[Any], Version], statement: ast.OfModel) -> Rows:
        before = self.catalog.find(statement.name.text)
        version = act(statement)
        if before and before.definition.arguments != version.definition.arguments:
            with self._workspace(anywhere=True, quiet=True) as workspace:
                workspace.functions.warn_of_new_arguments(before.definition, version.definition)
        return listings.created(version)

    def _restore(self, statement: ast.RestoreVersion) -> Version:
        self._require(statement.name)
        number: Any = statement.number
        if isinstance(number, Forwarded):
            with self._workspace(anywhere=True) as workspace:
                (rows,) = workspace.run(number.spliced("SELECT ", slice(None), at=0, verb="SELECT"))
            if rows.shape != (1, 1) or (number := rows[0][0].as_py()) is None:
                raise InputError("the query must give one version's number")
        return self.catalog.restore(statement.name.text, number)

    def _create(self, statement: ast.CreateModel) -> Version:
        name = statement.name
        if (statement.or_replace or self.catalog.find(name.text) is None) and (
            version := self._train(statement)
        ):
            return version
        if statement.if_not_exists:
            return self._require(name)
        cause = f"model {name.text!r} exists; CREATE OR REPLACE MODEL stores a new version of it"
        raise StatementError(cause, name.offset)

    def _train(self, statement: ast.CreateModel) -> Version | None:
        with self._workspace(anywhere=True) as workspace:
            database = workspace.database
            workspace.functions.check_name_is_free(statement.name)
            run = runs.TrainingRun(self.catalog, statement.name.text, statement.type.text.lower())
            with run.recorded(database.interrupt), workspace.resolved(statement.query) as query:
                from gpugnok.sqlgate.execute.training import train

                settings = {"run_id": run.id, "device": self._device}
                trained = train(database, statement, query, progress=self._progress, **settings)
                # The model is written once, after all else, so a failure costs nothing stored.
                return self.catalog.add(*trained, replace=statement.or_replace, also=run.succeed)

    def _import(self, statement: ast.ImportModel) -> Version:
        from gpugnok.sqlgate.execute.transfer import imported

        with self._workspace(anywhere=True, quiet=True) as workspace:
            workspace.functions.check_name_is_free(statement.name)
        with placed(statement.path.offset):
            entry = imported(statement.name.text, _file(statement.path))
        version = self.catalog.add(*entry, replace=True)
        assert version is not None
        return version

    def _transfer_database(self, statement: ast.TransferDatabase) -> None:
        from gpugnok.sqlgate.execute.transfer import with_models

        models = with_models(self.catalog, statement.whole.verb, _file(statement.folder))
        with self._workspace(anywhere=False) as workspace:
            own = workspace.database.name  # an attached database has no models
            with models if fold(statement.database or own) == fold(own) else nullcontext():
                list(workspace.run(statement.whole))

    def _require(self, name: Span) -> Version:
        with placed(name.offset):
            return self.catalog.require(name.text)

    @contextmanager
    def _workspace(self, *, anywhere: bool, quiet: bool = False) -> Iterator["QueryContext"]:
        """The database; or, while another process has it, an empty one for work done `anywhere`."""
        from gpugnok.sqlgate.execute.database import Locked

        with self._turn:
            self.check_open()
            try:
                self._main = self._main or self._open(self._path, self._frames)
            except Locked:
                if not anywhere:
                    raise
            if self._main is not None:
                yield self._main
                return
            if not quiet:
                cause = f"another process holds the lock on {self._path}"
                warn(
                    f"{cause}: this statement sees files and models, but no tables",
                    StatementWarning,
                )
            with closing(self._open(None, self._frames)) as apart:
                yield apart

    def _open(self, path: Path | None, frames: Mapping[str, object]) -> "QueryContext":
        from gpugnok.data.sources.spool import Scratch
        from gpugnok.sqlgate.execute.workspace import QueryContext

        self._scratch = self._scratch or Scratch()
        workspace = QueryContext(path, self._scratch, self.catalog, self._device)
        for name, frame in frames.items():
            workspace.database.register(name, frame)
        return workspace


def _file(path: Span) -> Path:
    return Path(os.path.expanduser(path.text))  # noqa: PTH111  (it leaves an unknown user be)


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
    if path.suffix == SUFFIX and path.with_suffix("").is_file():
        raise InputError(f"{text} holds the models of {path.stem}; name that database instead")
    if not path.parent.is_dir():
        raise InputError(f"cannot open {text}: there is no folder {path.parent}")
    return path
