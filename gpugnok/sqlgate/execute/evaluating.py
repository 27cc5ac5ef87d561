"""`evaluate`, `confusion_matrix` and `roc_curve`: of given rows, or as measured in training."""

import math
from contextlib import ExitStack, closing
from dataclasses import replace

import pyarrow as pa

from gpugnok.algos.metrics.curves import RocCurve
from gpugnok.data.sql_text import select
from gpugnok.errors import InputError, without_row_numbers
from gpugnok.estimators.shared.tasks import CLASSIFICATION
from gpugnok.sqlgate.catalog.definition import Definition
from gpugnok.sqlgate.catalog.listings import METRICS, Listing
from gpugnok.sqlgate.execute.database import Database
from gpugnok.sqlgate.execute.scoring import StoredModel, measured
from gpugnok.sqlgate.execute.streaming import model_rows
from gpugnok.sqlgate.parse.statements import Forwarded

FUNCTIONS = ("evaluate", "confusion_matrix", "roc_curve")


def of_rows(
    database: Database, model: StoredModel, function: str, rows: Forwarded, cleanup: ExitStack
) -> str:
    _check_task(model.definition, function)
    with closing(model_rows(database, model, rows)) as batches, without_row_numbers():
        evaluation = model.evaluate(batches)
    if function == "roc_curve" and (curve := evaluation.roc_curve):  # it may be long
        points = pa.table([pa.array(part, from_pandas=True) for part in curve], curve._fields)
        return f"FROM {cleanup.enter_context(database.registered(points))}"
    return stored(replace(model.definition, **measured(evaluation, "given rows")), function)


def stored(definition: Definition, function: str) -> str:
    _check_task(definition, function)
    if not (definition.metrics if function == "evaluate" else definition.confusion_matrix):
        origin = "by an earlier release" if definition.metrics else "in Python"
        raise InputError(
            f"model {definition.name!r} was fitted {origin}, so it has no stored"
            f" metrics for this; give it rows, as in {function}('name', rows)"
        )
    if function == "evaluate":
        return Listing(METRICS, definition.metrics).to_sql()
    if function == "roc_curve":
        thresholds, *rates = definition.roc_curve  # in JSON, which has no infinity
        points = zip(RocCurve._fields, [[math.inf, *thresholds[1:]], *rates], strict=True)
        return select([(name, "DOUBLE", values) for name, values in points])
    labels, kind = [*definition.classes, None], definition.label_type
    actual, predicted, counts = definition.confusion_matrix
    columns = (("actual", actual), ("predicted", predicted))
    named = [(name, kind, [labels[at] for at in indices]) for name, indices in columns]
    return select([*named, ("rows", "BIGINT", counts)])


def _check_task(definition: Definition, function: str) -> None:
    if function != "evaluate" and definition.task != CLASSIFICATION:
        cause = f"model {definition.name!r} does {definition.task}"
        raise InputError(f"{function} is for classifiers, and {cause}")
    if function == "roc_curve" and (count := len(definition.classes)) != 2:
        raise InputError(f"roc_curve is for two classes, and model {definition.name!r} has {count}")
