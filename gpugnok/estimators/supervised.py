"""What the linear and logistic estimators share."""

from typing import Any

import numpy as np

from gpugnok.arrays import Array
from gpugnok.data.dataset import Dataset
from gpugnok.data.inputs import as_host_array
from gpugnok.data.table import Table
from gpugnok.engine.partitions import Partitions
from gpugnok.errors import InputError
from gpugnok.ops.base import Field
from gpugnok.ops.scores import Score


def linear_scores(model: Any, rows: Partitions, table: Table, flat: bool) -> Field:
    """Leave X·coef_ + intercept_ in a field. It is computed about the training rows' mean."""
    slopes = np.atleast_2d(np.asarray(model.coef_, np.float64))
    at_origin = model.intercept_ + (slopes * model._origin).sum(axis=1)
    op = Score(model._scorers(table, model._origin, slopes, at_origin), flat)
    rows.reduce(op).fetch()
    return op.output


def truth_and_weights(X: Any, y: Any, sample_weight: Any) -> tuple[Any, Array | None]:
    if isinstance(X, Dataset):
        y = X._y if y is None else y
        sample_weight = X._placement.weights if sample_weight is None else sample_weight
    if y is None:
        raise InputError("score requires y to be passed, but the target y is None")
    return y, None if sample_weight is None else as_host_array(sample_weight, "sample_weight")


def check_shapes(model: Any) -> None:
    width, shape = model.n_features_in_, np.shape(model.coef_)
    if shape[-1:] != (width,) or shape[:-1] != np.shape(model.intercept_) or len(shape) > 2:
        raise ValueError(f"coef_ has shape {shape}")
    if model._origin.shape != (width,):
        raise ValueError(f"the origin has shape {model._origin.shape}")
