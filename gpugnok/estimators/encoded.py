"""Fitting on a table's columns as they come: with NULLs, and on unlike scales."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpugnok.arrays import Array
from gpugnok.data.dataset import select
from gpugnok.data.encoding import learn_encoding
from gpugnok.data.statistics import refuse_non_finite
from gpugnok.errors import InputError
from gpugnok.estimators.base import Estimator


def fit_encoded(
    estimator: Estimator,
    table: Any,
    *,
    features: Sequence[str],
    label: str | None = None,
    sample_weight: str | None,
    standardize: bool,
    dtype: str | None,
) -> int:
    """Learn an encoding from a frame, and fit through it. Gives the number of imputed cells.

    The estimator keeps the encoding and applies it to all later rows. It keeps neither a label
    for each training row nor the columns' moments, so that it stays small.
    """
    if dtype not in (None, "float32", "float64"):
        raise InputError(f"dtype must be 'float32' or 'float64', not {dtype!r}")
    rows, weights = select(table, label, features, sample_weight)

    def columns() -> Iterator[tuple[str, Array]]:
        for column in range(rows.width):
            values = rows.column(column)
            refuse_non_finite(rows.title(column), values, imputed=True)
            yield rows.title(column), values

    precision = rows.dtype if dtype is None else np.dtype(dtype)
    encoding, imputed = learn_encoding(columns(), weights, standardize, precision)
    y = None if label is None else table[label]
    estimator.fit(rows.encoded(encoding), y, sample_weight=weights)
    for bulky in ("labels_", "_summary"):
        estimator.__dict__.pop(bulky, None)
    return imputed
