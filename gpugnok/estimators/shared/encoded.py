"""Fitting on a table's columns as they come: of any type, with NULLs, and on unlike scales."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.data.binding import listed
from gpugnok.data.dataset import select
from gpugnok.data.encoding.learning import CategoryEncoding, Recipe, encoded_statistics, learn
from gpugnok.data.encoding.profile import profile_columns
from gpugnok.data.frames import Frame, as_frame
from gpugnok.data.tables.base import Table
from gpugnok.data.tables.coded import through
from gpugnok.engine.shared_cache import SharedCache
from gpugnok.errors import InputError
from gpugnok.estimators.shared.base import Estimator


class Uncoded:
    """A frame's features. How they are encoded depends on the model, and a search has many."""

    def __init__(
        self, frame: Any, rows: Table, weights: Array | None, standardize: bool, dtype: DType | None
    ) -> None:
        self.frame, self._rows, self._weights = frame, rows, weights
        self._standardize, self._dtype, self._made = standardize, dtype, SharedCache()
        #: The number of missing cells, once an encoding has been learnt.
        self.missing = 0

    def table_for(self, model: Estimator) -> Table:
        """The same table for all models that lead to the same encoding."""
        wishes = model._layout(), bool(getattr(model, "fit_intercept", True))
        return self._made.once(wishes, lambda: self._encoded(*wishes))

    def _encoded(self, layout: CategoryEncoding, centre: bool) -> Table:
        recipe = Recipe(layout, True, self._standardize, self._dtype, centre)
        seen = self._made.once("survey", lambda: profile_columns(self._rows, self._weights))
        encoding, self.missing = learn(self._rows, self._weights, recipe, seen)
        table = self._made.once(encoding and encoding.key, lambda: through(self._rows, encoding))
        if self._weights is None and layout != "codes":
            table.surveyed = encoded_statistics(table, seen)
        return table


def fit_encoded(
    estimator: Any,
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
    for each training row nor the columns' moments, so that it stays small. It may be a search.
    """
    if dtype not in (None, "float32", "float64"):
        raise InputError(f"dtype must be 'float32' or 'float64', not {dtype!r}")
    model = getattr(estimator, "estimator", estimator)
    if "categorical_features" in getattr(estimator, "param_grid", ()):
        raise InputError("categorical_features cannot vary here, as the columns are read once")
    declared = [*listed(categorical), *listed(getattr(model, "categorical_features", None))]
    rows, weights = select(table, label, features, sample_weight, declared)
    uncoded = Uncoded(table, rows, weights, standardize, None if dtype is None else np.dtype(dtype))
    y = None if label is None else cast(Frame, as_frame(table)).column(label)
    X = uncoded.table_for(model) if model is estimator else uncoded
    estimator.fit(X, y, sample_weight=weights)
    vars(getattr(estimator, "best_estimator_", estimator)).pop("labels_", None)
    return uncoded.missing
