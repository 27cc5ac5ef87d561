"""One DuckDB connection with the gate's functions in it: where queries run and models train."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa

from gpugnok.data.sources.spool import Scratch
from gpugnok.sqlgate.catalog.store import Catalog
from gpugnok.sqlgate.execute.database import Database
from gpugnok.sqlgate.execute.functions import ModelFunctions
from gpugnok.sqlgate.parse.calls import first_call
from gpugnok.sqlgate.parse.positions import placed
from gpugnok.sqlgate.parse.statements import QUERY_VERBS, Forwarded


class QueryContext:
    def __init__(
        self,
        path: Path | None,
        scratch: Scratch,
        catalog: Catalog,
        device: str,
        frames: Mapping[str, object],
    ) -> None:
        self._catalog, self._device = catalog, device
        self._scratch = scratch  # its folder goes when nothing refers to it
        self.database = Database(path, scratch.path)
        self.functions = ModelFunctions(self.database, catalog)
        for name, frame in frames.items():
            self.database.register(name, frame)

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
        with ExitStack() as cleanup:
            while call := first_call(statement, self.functions.is_users):
                from gpugnok.sqlgate.execute import series, streaming, transfer

                with placed(call.model.offset):
                    version = self._catalog.require(call.model.text)
                model = transfer.load(self._catalog, version, self._device)
                with placed(statement.place(call.start)):
                    if call.function == "predict":
                        query = streaming.predict(self.database, model, call, cleanup)
                    elif call.function == "evaluate":
                        query = streaming.evaluate(self.database, model, call)
                    else:
                        query = series.query(self.database, model, call)
                parts = slice(call.start), f"({query})", slice(call.end, None)
                statement = statement.spliced(*parts, at=call.start)
            yield statement
