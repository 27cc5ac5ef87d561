"""Fitting on a table's columns as they come: of any type, with NULLs, and on unlike scales."""

from collections.abc import Sequence
from dataclasses import replace
from functools import singledispatch
from typing import Any, cast

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.data.binding import listed
from gpugnok.data.dataset import PreparedDataset, select
from gpugnok.data.encoding.learning import Recipe, encoded_statistics, learn
from gpugnok.data.encoding.profile import ColumnProfile, profile_columns
from gpugnok.data.frames import Frame, as_frame
from gpugnok.data.offsets import Offsets, column_offsets
from gpugnok.data.ranges import training_ranges
from gpugnok.data.tables.base import Table
from gpugnok.data.tables.coded import through
from gpugnok.engine.shared_cache import SharedCache
from gpugnok.errors import InputError
from gpugnok.estimators.shared.base import Estimator


class FrameFeatures:
    """A frame's features. How they are encoded depends on the model, and a search has many."""

    def __init__(
        self, frame: Any, rows: Table, weights: Array | None, standardize: bool, dtype: DType | None
    ) -> None:
        self.frame, self._rows, self.weights = frame, rows, weights
        self._standardize, self._dtype, self._made = standardize, dtype, SharedCache()
        #: The number of missing cells, once an encoding has been learnt.
        self.missing = 0
        self.offsets: Offsets | None = None

    def table_for(self, model: Estimator) -> Table:
        """The same table for all models that lead to the same encoding."""
        recipe = replace(
            model._recipe(), impute=True, standardize=self._standardize, dtype=self._dtype
        )
        return self._made.once(recipe, lambda: self._encoded(recipe))

    def profile(self) -> ColumnProfile:
        return self._made.once("profile", lambda: profile_columns(self._rows, self.weights))

    def _encoded(self, recipe: Recipe) -> Table:
        seen = self.profile()
        encoding, self.missing = learn(self._rows, self.weights, recipe, seen)
        table = self._made.once(encoding and encoding.key, lambda: through(self._rows, encoding))
        if self.weights is None and recipe.categories != "codes":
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
    offset: str | None = None,
) -> int:
    """Learn an encoding from a frame or a Source, and fit through it. Gives the number of missing
    cells, which are imputed or, by a native estimator, routed.

    The estimator keeps the encoding and applies it to all later rows. It keeps neither a label
    for each training row nor the columns' moments, so that it stays small. It may be a search.
    """
    if dtype not in (None, "float32", "float64"):
        raise InputError(f"dtype must be 'float32' or 'float64', not {dtype!r}")
    declared = [*listed(categorical), *categorical_columns(estimator)]
    rows, weights = select(table, label, features, sample_weight, declared)
    found = FrameFeatures(table, rows, weights, standardize, np.dtype(dtype) if dtype else None)
    found.offsets = None if offset is None else column_offsets(table, offset)
    y = None if label is None else cast(Frame, as_frame(table)).column(label)
    fitted = fit_features(estimator, found, y)
    vars(fitted).pop("labels_", None)
    fitted._training_ranges = training_ranges(rows, found.profile())
    return found.missing


# The search package, which is a layer above, registers its own version of these two.
@singledispatch
def categorical_columns(model: Any) -> Sequence[Any]:
    """The columns whose numbers the estimator's parameters declare to be categories."""
    return cast(Estimator, model)._categorical_columns()


@singledispatch
def fit_features(model: Any, features: FrameFeatures, y: Any) -> Any:
    """Fit, and give the model that results."""
    table = features.table_for(model)
    rows = PreparedDataset(table, lambda: model._prepare(table, features.weights, False))
    return model.fit(rows, y, **({"offset": features.offsets} if features.offsets else {}))
