"""Fitting on a table's columns as they come: of any type, with NULLs, and on unlike scales."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from gpugnok.data.binding import listed
from gpugnok.data.coded_table import through
from gpugnok.data.dataset import select
from gpugnok.data.frames import Frame, as_frame
from gpugnok.data.learning import Recipe, learn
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
    categorical: Sequence[str] = (),
) -> int:
    """Learn an encoding from a frame or a Source, and fit through it. Gives the number of missing
    cells, which are imputed or, by a native estimator, routed.

    The estimator keeps the encoding and applies it to all later rows. It keeps neither a label
    for each training row nor the columns' moments, so that it stays small.
    """
    if dtype not in (None, "float32", "float64"):
        raise InputError(f"dtype must be 'float32' or 'float64', not {dtype!r}")
    declared = [*listed(categorical), *listed(getattr(estimator, "categorical_features", None))]
    rows, weights = select(table, label, features, sample_weight, declared)
    precision = None if dtype is None else np.dtype(dtype)
    centre = bool(getattr(estimator, "fit_intercept", True))
    recipe = Recipe(estimator._layout(), True, standardize, precision, centre)
    encoding, missing = learn(rows, weights, recipe)
    y = None if label is None else cast(Frame, as_frame(table)).column(label)
    estimator.fit(through(rows, encoding), y, sample_weight=weights)
    estimator.__dict__.pop("labels_", None)
    return missing
