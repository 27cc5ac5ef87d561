"""`predict('name', rows)` and `explain_predict`: rows pass through the model in batches.

A connection runs one query at a time, and no other can see its temporary tables or its open
transaction. So the rows are scored first, into a spool, which the statement then reads.
"""

import re
from collections.abc import Generator
from contextlib import ExitStack, closing
from contextvars import copy_context
from itertools import chain, count

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyRelation

from gpugnok.config import config_context
from gpugnok.data.spooling import spool
from gpugnok.data.sql_text import identifier, list_literal
from gpugnok.data.sql_types import as_trained, reading
from gpugnok.engine.progress import stop_if_cancelled
from gpugnok.errors import InputError, StatementWarning, warn, without_row_numbers
from gpugnok.estimators.shared.tasks import CLASSIFICATION, FORECASTING
from gpugnok.sqlgate.catalog.definition import Definition
from gpugnok.sqlgate.execute import expressions
from gpugnok.sqlgate.execute.database import Database
from gpugnok.sqlgate.execute.functions import forecasts_only
from gpugnok.sqlgate.execute.scoring import StoredModel, as_lists
from gpugnok.sqlgate.parse.lexer import fold
from gpugnok.sqlgate.parse.positions import suggestion
from gpugnok.sqlgate.parse.statements import Forwarded

_HELD_BYTES = 32 << 20  # of scored rows, past which they go to a file
# Arrow would lose some of their values, so they travel as text.
_NOT_IN_ARROW = re.compile(r"\b(U?HUGEINT|BIT|BIGNUM|ENUM|GEOMETRY|TIME WITH|INTERVAL)\b")


def predict(
    database: Database, model: StoredModel, function: str, query: Forwarded, cleanup: ExitStack
) -> str:
    """A query of the rows and their predictions, which holds until `cleanup` is closed."""
    definition, source = model.definition, database.bind(query)
    if definition.task == FORECASTING:
        raise InputError(forecasts_only(definition.name))
    added = expressions.predicted_columns(definition, "scored.value", "scored.list")
    if explains := function == "explain_predict":
        names = list_literal(model.explained_features(), "VARCHAR")
        added |= {"baseline": "scored.baseline", "contributions": f"map({names}, scored.shap)"}
    titles = _titles(definition, function, list(added), source.columns)
    types = list(map(str, source.types))
    passed = [
        f"CAST(#{at} AS VARCHAR)" if _NOT_IN_ARROW.search(sql_type) else f"#{at}"
        for at, sql_type in enumerate(types, 1)
    ]
    kept = [f"c{at}" for at in range(len(types))]
    read = _features(definition, source)
    relation = source.project(", ".join(f"{v} AS c{at}" for at, v in enumerate(passed + read)))

    batches = database.batches(relation, query, model.batch_rows(len(kept)))
    with closing(batches), without_row_numbers():
        # The model keeps the user's memory limit. Only the spool gets the small one.
        outside = copy_context()

        def score(rows: pa.Table) -> pa.Table:
            return outside.run(_scored, model, len(kept), rows, explains)

        first = score(next(batches))
        with config_context(memory_limit=_HELD_BYTES):
            scored = spool(first.schema, chain([first], map(score, batches)))
    selected = [
        *(
            f"CAST(scored.{column} AS {sql_type}) AS {identifier(title)}"
            for column, sql_type, title in zip(kept, types, source.columns, strict=True)
        ),
        *(f"{sql} AS {title}" for sql, title in zip(added.values(), titles, strict=True)),
    ]
    name = cleanup.enter_context(database.registered(scored))
    return f"SELECT {', '.join(selected)} FROM {name} AS scored"


def model_rows(
    database: Database, model: StoredModel, query: Forwarded, *, labelled: bool = True
) -> Generator[pa.Table, None, None]:
    """The columns that the model was trained on, under its names."""
    definition, source = model.definition, database.bind(query)
    if definition.task == FORECASTING:
        # Keys are matched by value, so they get the very types that they had.
        typed = definition.features | dict.fromkeys(model.series_columns().regressors, "DOUBLE")
        typed |= {definition.time: definition.time_type} if definition.time else {}
        read = {name: as_trained(_column(source, name), kind) for name, kind in typed.items()}
    else:
        read = dict(zip(definition.features, _features(definition, source), strict=True))
    if labelled and (label := definition.label) is not None:
        exact = definition.task == CLASSIFICATION
        read[label] = reading(_column(source, label), definition.label_type, exact=exact)
    if definition.weight is not None and fold(definition.weight) in map(fold, source.columns):
        read[definition.weight] = reading(_column(source, definition.weight), "DOUBLE")
    relation = source.project(", ".join(f"{sql} AS {identifier(n)}" for n, sql in read.items()))
    return database.batches(relation, query, model.batch_rows())


def _titles(definition: Definition, function: str, added: list[str], given: list[str]) -> list[str]:
    """The added columns' names. One that the model's own column has is numbered, as in DuckDB."""
    own = [*definition.features, *definition.arguments, definition.label or ""]
    taken, titles = set(map(fold, given)), []
    for name in added:
        if name in taken and name not in map(fold, own):
            raise InputError(f"the rows have a column {name!r}, which {function} adds; rename it")
        numbered = (f"{name}_{number}" for number in count(1))
        titles.append(next(title for title in chain([name], numbered) if title not in taken))
        if titles[-1] != name:
            warn(
                f"the rows keep their {name!r}; that of {function} is {titles[-1]!r}",
                StatementWarning,
            )
    return titles


def _scored(model: StoredModel, kept: int, rows: pa.Table, explains: bool) -> pa.Table:
    """The first `kept` columns, and the model's outputs for the features that follow them."""
    stop_if_cancelled()
    features = pa.table(rows.columns[kept:], model.features)
    value, values = model.outputs(features) if len(rows) else (np.empty(0), np.empty((0, 0)))
    added = {"value": pa.array(value), "list": as_lists(values)}
    if explains:
        baseline, shap = model.explain(features)
        added |= {"baseline": pa.array(baseline), "shap": as_lists(shap)}
    return pa.table([*rows.columns[:kept], *added.values()], [*rows.column_names[:kept], *added])


def _features(definition: Definition, source: DuckDBPyRelation) -> list[str]:
    pairs = zip(definition.features, definition.arguments, strict=True)
    return expressions.features(definition, [_column(source, *names) for names in pairs])


def _column(source: DuckDBPyRelation, *names: str) -> str:
    """SQL for the first of these that the rows have."""
    # Of a join's two columns of one name, the first keeps it in the result, and is scored.
    known = list(map(fold, source.columns))
    for name in names:
        if fold(name) in known:
            return f"#{known.index(fold(name)) + 1}"
    hint = suggestion(names[0], source.columns)
    raise InputError(f"the rows have no column {names[0]!r}{hint}, which the model needs")
