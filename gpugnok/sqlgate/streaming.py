"""`predict('name', rows)` and `evaluate('name', rows)`: rows pass through the model in batches.

A connection runs one query at a time, and no other can see its temporary tables or its open
transaction. So the rows are scored first, into a file, and the statement then reads that file.
"""

import re
import secrets
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import pyarrow as pa
from duckdb import DuckDBPyRelation

from gpugnok.engine.progress import stop_if_cancelled
from gpugnok.errors import InputError
from gpugnok.sqlgate import expressions, series
from gpugnok.sqlgate.calls import Call
from gpugnok.sqlgate.database import Database
from gpugnok.sqlgate.definition import Definition
from gpugnok.sqlgate.functions import forecasts_only
from gpugnok.sqlgate.lexer import fold, quote_name
from gpugnok.sqlgate.listings import METRICS, Listing
from gpugnok.sqlgate.model_types import CLASSIFICATION, FORECASTING
from gpugnok.sqlgate.positions import suggestion
from gpugnok.sqlgate.scoring import Model, as_lists, metric_rows, without_row_numbers

# Arrow would lose some of their values, so they travel as text.
_NOT_IN_ARROW = re.compile(r"\b(U?HUGEINT|BIT|BIGNUM|ENUM|GEOMETRY|TIME WITH|INTERVAL)\b")


def predict(database: Database, model: Model, call: Call, cleanup: ExitStack) -> str:
    """A query of the rows and their predictions, which holds until `cleanup` is closed."""
    definition, source = model.definition, database.bind(call.rows)
    if definition.task == FORECASTING:
        raise InputError(forecasts_only(definition.name))
    added = expressions.predicted_columns(definition, "scored.value", "scored.list")
    for name in source.columns:
        if fold(name) in added:
            raise InputError(f"the rows have a column {name!r}, which predict adds; rename it")
    types = list(map(str, source.types))
    passed = [
        f"CAST(#{at} AS VARCHAR)" if _NOT_IN_ARROW.search(sql_type) else f"#{at}"
        for at, sql_type in enumerate(types, 1)
    ]
    kept = [f"c{at}" for at in range(len(types))]
    read = _features(definition, source)
    relation = source.project(", ".join(f"{v} AS c{at}" for at, v in enumerate(passed + read)))

    schema = database.fetch(relation.limit(0), call.rows).select(kept).schema
    schema = pa.schema([*schema, ("value", pa.float64()), ("list", pa.list_(pa.float64()))])
    name = f"gpugnok_scored_{secrets.token_hex(4)}"
    spool = _Spool(database.scratch / f"{name}.arrows")
    cleanup.callback(spool.path.unlink, missing_ok=True)
    batches = database.batches(relation, call.rows, model.batch_rows(len(kept)))
    with spool.writer(schema) as writer, closing(batches), without_row_numbers():
        for rows in batches:
            stop_if_cancelled()
            value, values = model.outputs(
                pa.table(rows.columns[len(kept) :], [*definition.features])
            )
            columns = [*rows.columns[: len(kept)], pa.array(value), as_lists(values)]
            writer.write_table(pa.Table.from_arrays(columns, schema=schema))
    database.register(name, spool)
    cleanup.callback(database.unregister, name)
    selected = [
        *(
            f"CAST(scored.{column} AS {sql_type}) AS {quote_name(title)}"
            for column, sql_type, title in zip(kept, types, source.columns, strict=True)
        ),
        *(f"{sql} AS {title}" for title, sql in added.items()),
    ]
    return f"SELECT {', '.join(selected)} FROM {name} AS scored"


def evaluate(database: Database, model: Model, call: Call) -> str:
    definition, source = model.definition, database.bind(call.rows)
    if definition.task == FORECASTING:
        # Keys are matched by value, so they get the very types that they had.
        typed = definition.features | (
            {definition.time: definition.time_type} if definition.time else {}
        )
        read = {
            name: expressions.as_trained(_column(source, name), kind)
            for name, kind in typed.items()
        }
    else:
        read = dict(zip(definition.features, _features(definition, source), strict=True))
    if (label := definition.label) is not None:
        exact = definition.task == CLASSIFICATION
        read[label] = expressions.reading(
            _column(source, label), definition.label_type, exact=exact
        )
    if definition.weight is not None and fold(definition.weight) in map(fold, source.columns):
        read[definition.weight] = expressions.reading(_column(source, definition.weight), "DOUBLE")
    relation = source.project(", ".join(f"{sql} AS {quote_name(n)}" for n, sql in read.items()))
    if definition.task == FORECASTING:
        judged = series.evaluate(model, database.fetch(relation, call.rows))
    else:
        batches = database.batches(relation, call.rows, model.batch_rows())
        with closing(batches), without_row_numbers():
            judged = model.evaluate(batches)
    return Listing(METRICS, metric_rows(*judged, "given rows")).to_sql()


def _features(definition: Definition, source: DuckDBPyRelation) -> list[str]:
    pairs = zip(definition.features, definition.arguments, strict=True)
    return expressions.features(definition, [_column(source, *names) for names in pairs])


def _column(source: DuckDBPyRelation, *names: str) -> str:
    """SQL for the first of these that the rows have."""
    places = {fold(name): at for at, name in enumerate(source.columns, 1)}
    for name in names:
        if fold(name) in places:
            return f"#{places[fold(name)]}"
    hint = suggestion(names[0], source.columns)
    raise InputError(f"the rows have no column {names[0]!r}{hint}, which the model needs")


class _Spool:
    """A file of Arrow batches, which DuckDB may scan any number of times."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def writer(self, schema: pa.Schema) -> Any:
        return pa.ipc.new_stream(str(self.path), schema)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.ipc.open_stream(pa.OSFile(str(self.path))).__arrow_c_stream__()
