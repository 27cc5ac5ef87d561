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
    sample_weight: str | None,
    standardize: bool,
    dtype: str | None,
) -> int:
    """Learn an encoding from a frame, and fit through it. Gives the number of imputed cells.

    The estimator keeps the encoding and applies it to all later rows. It does not keep a label for
    each training row, so that its size does not grow with the table.
    """
    if dtype not in (None, "float32", "float64"):
        raise InputError(f"dtype must be 'float32' or 'float64', not {dtype!r}")
    rows, weights = select(table, None, features, sample_weight)

    def columns() -> Iterator[tuple[str, Array]]:
        for column in range(rows.width):
            values = rows.column(column)
            refuse_non_finite(rows.title(column), values, imputed=True)
            yield rows.title(column), values

    precision = rows.dtype if dtype is None else np.dtype(dtype)
    encoding, imputed = learn_encoding(columns(), weights, standardize, precision)
    estimator.fit(rows.encoded(encoding), sample_weight=weights)
    estimator.__dict__.pop("labels_", None)
    return imputed
