"""The columns that a fitted model reads, with the SQL types that suit them."""

from typing import Any

import numpy as np

from gpugnok.estimators.interface import binding, feature_transform, model_columns, offset_column
from gpugnok.estimators.shared import forecasting
from gpugnok.estimators.shared.tasks import FORECASTING

_SQL_TYPES = {"b": "BOOLEAN", "i": "BIGINT", "u": "UBIGINT", "f": "DOUBLE"}


def column_types(estimator: Any, task: str) -> tuple[dict[str, str], list[str]]:
    """Each column's type, and the features that are categories. A forecast's are its keys."""
    if task == FORECASTING:
        pairs = zip(
            forecasting.columns_of(estimator)[0], forecasting.series_keys(estimator)[0], strict=True
        )
        return {name: type_of(np.array([value])) for name, value in pairs}, []
    names = list(dict.fromkeys(name for name, _ in model_columns(estimator)))
    types, categorical = dict.fromkeys(names, "DOUBLE"), []
    if (encoding := binding(estimator).encoding) is not None:
        types |= {names[at]: "TIMESTAMP" for at in encoding.times}
        types |= {names[c.column]: type_of(np.array(c.levels[:1])) for c in encoding.categories}
        categorical = [names[category.column] for category in encoding.categories]
    if (offset := offset_column(estimator)) is not None:
        types[offset] = "DOUBLE"
    transform = feature_transform(estimator)
    return transform.inputs if transform else types, categorical


def type_of(values: Any) -> str:
    return _SQL_TYPES.get(np.array(values[:1].tolist()).dtype.kind, "VARCHAR")
