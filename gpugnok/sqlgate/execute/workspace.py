"""One DuckDB connection with the gate's functions in it: where queries run and models train."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa

from gpugnok.data.sources.spool import Scratch
from gpugnok.errors import InputError
from gpugnok.sqlgate.catalog.store import Catalog
from gpugnok.sqlgate.execute.database import Database
from gpugnok.sqlgate.execute.functions import ModelFunctions
from gpugnok.sqlgate.parse.calls import Call, first_call, with_listings
from gpugnok.sqlgate.parse.misuse import hinting
from gpugnok.sqlgate.parse.positions import placed
from gpugnok.sqlgate.parse.statements import QUERY_VERBS, Forwarded


class QueryContext:
    def __init__(self, path: Path | None, scratch: Scratch, catalog: Catalog, device: str) -> None:
        self._catalog, self._device = catalog, device
        self._scratch = scratch  # its folder goes when nothing refers to it
        self.database = Database(path, scratch.path)
        self.functions = ModelFunctions(self.database, catalog)

    def close(self) -> None:
        self.database.close()

    def run(self, statement: Forwarded, *, in_parts: bool = False) -> Iterator[pa.Table]:
        """The result whole, or a query's `in_parts` that need never be in memory together."""
        with self.resolved(statement) as plain:
            if in_parts and statement.verb in QUERY_VERBS:
                yield from self.database.stream(plain)
            else:
                yield self.database.run(plain)

    @contextmanager
    def resolved(self, statement: Forwarded) -> Iterator[Forwarded]:
        """The statement as DuckDB can run it, while the block lasts."""
        self.functions.prepare(statement)
        statement = with_listings(statement, self.functions.is_users)
        with hinting(statement), ExitStack() as cleanup:
            while call := first_call(statement, self.functions.is_users):
                with placed(statement.place(call.start)):
                    query = self._result(call, cleanup)
                parts = slice(call.start), f"({query})", slice(call.end, None)
                statement = statement.spliced(*parts, at=call.start)
            yield statement

    def _result(self, call: Call, cleanup: ExitStack) -> str:
        """A query of what a call gives, which holds until `cleanup` is closed."""
        from gpugnok.sqlgate.execute import evaluating, series, streaming, transfer

        database, function, rows = self.database, call.function, call.rows
        given = {name: database.run(query)[0][0].as_py() for name, query in call.arguments.items()}
        with placed(call.model.offset):
            version = self._catalog.require(call.model.text)
        if "version" in given:
            version = self._catalog.version(call.model.text, given.pop("version"))
        if rows is None and "threshold" in given:
            raise InputError(
                f"threshold needs rows to score: {function}('name', rows, threshold := p)"
            )
        if rows is None and function not in evaluating.FUNCTIONS:
            return self.functions.query(function, version, **given)
        if rows is None:
            return evaluating.stored(version.definition, function)
        model = transfer.load(self._catalog, version, self._device)
        if "threshold" in given:
            model.set_threshold(given.pop("threshold"))
        if function in ("forecast", "backtest"):
            return series.query(database, model, function, rows, given)
        if function in evaluating.FUNCTIONS:
            return evaluating.of_rows(database, model, function, rows, cleanup)
        return streaming.predict(database, model, function, rows, cleanup)
