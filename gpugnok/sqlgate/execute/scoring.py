"""A stored model, and its outputs and metrics as SQL takes them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from gpugnok.algos.metrics.evaluation import Evaluation
from gpugnok.arrays import Array
from gpugnok.errors import InputError
from gpugnok.estimators.shared import forecasting
from gpugnok.estimators.shared.table_model import TableModel
from gpugnok.estimators.shared.tasks import FORECASTING
from gpugnok.sqlgate.catalog.definition import Definition

_STORED_POINTS = 200  # of a ROC curve


class StoredModel(TableModel):
    def __init__(self, definition: Definition, estimator: Any) -> None:
        columns = list(definition.features), definition.label, definition.weight
        super().__init__(
            estimator, definition.task, *columns, definition.prior, definition.positive
        )
        self.definition = definition

    def evaluate(self, batches: Iterable[pa.Table]) -> Evaluation:
        if self.task != FORECASTING:
            return super().evaluate(batches)
        rows, definition = pa.concat_tables(batches), self.definition
        if forecasting.time_axis(self.estimator) is None:
            cause = f"model {definition.name!r} was fitted in Python, and has no time stamps"
            raise InputError(cause)
        return forecasting.evaluate(self.estimator, rows, self.series_columns())

    def series_columns(self) -> forecasting.SeriesColumns:
        named = self.features, self.label, self.definition.time, self.estimator.regressor_names_
        return forecasting.SeriesColumns(*named)


def measured(evaluation: Evaluation, evaluated_on: str) -> dict[str, Any]:
    """The part of a definition that holds an evaluation."""
    own, naive, count, confusion, curve = evaluation
    points = curve.thinned(_STORED_POINTS) if curve else ()

    def defined(value: float) -> float | None:
        return value if np.isfinite(value) else None

    return {
        "metrics": [
            [name, defined(value), defined(naive.get(name, np.nan)), evaluated_on, count]
            for name, value in own.items()
        ],
        "confusion_matrix": [part.tolist() for part in confusion or ()],
        "roc_curve": [list(map(defined, part.tolist())) for part in points],
    }


def as_lists(values: Array) -> pa.Array:
    offsets = np.arange(len(values) + 1, dtype=np.int32) * np.int32(values.shape[1])
    return pa.ListArray.from_arrays(offsets, values.reshape(-1))
