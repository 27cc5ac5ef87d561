"""A fold is a mask: the same placed rows, with a weight of zero for those that it leaves out."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpugnok.arrays import Array
from gpugnok.data.binding import listed
from gpugnok.data.dataset import Dataset, PreparedData
from gpugnok.data.targets import Targets
from gpugnok.engine.placement import Placement
from gpugnok.engine.shared_cache import SharedCache
from gpugnok.estimators.shared.base import Estimator
from gpugnok.estimators.shared.encoded import Uncoded


class Mask:
    """How often each row is in one side of a fold."""

    def __init__(self, numbers: Array, count: int) -> None:
        counts = np.bincount(numbers, minlength=count)
        self.repeats = counts.astype(np.min_scalar_type(counts.max()))


class PreparedFolds:
    """A search's rows in each form that a candidate needs. Each is made, and placed, once."""

    def __init__(self, X: Any, y: Any, sample_weight: Any, classes: bool | None) -> None:
        """`classes` says whether the targets are classes; it is None if there are no targets."""
        self._X, self._y, self._weights, self._classes = X, y, sample_weight, classes
        self._made = SharedCache()

    def whole(self, model: Estimator) -> PreparedData:
        """All the rows, as `model.fit` would place them."""
        X, categorical = self._X, listed(getattr(model, "categorical_features", None))
        X = X.table_for(model) if isinstance(X, Uncoded) else X
        key = id(X), tuple(categorical), isinstance(X, Dataset) and model._layout()
        return self._made.once(
            key, lambda: model._place(X, self._weights, False, categorical=categorical)
        )

    def masked(self, model: Estimator, mask: Mask | None) -> PreparedData:
        form = self.whole(model)
        return self._made.once((form, mask), lambda: self._mask(form, model, mask))

    def _mask(self, form: PreparedData, model: Estimator, mask: Mask | None) -> PreparedData:
        placement, targets = self._made.once(form, lambda: self._shared(form, model))
        if mask is not None:
            weights = mask.repeats.astype(placement.source.dtype)
            weights *= 1 if placement.weights is None else placement.weights
            weights.flags.writeable = False
            placement = placement.reweighted(weights)
            targets = targets and replace(targets, statistics=None)
            if targets and targets.classes is not None:
                numbers = targets.table.column(0).astype(np.intp)
                targets.class_totals = np.bincount(numbers, weights, len(targets.classes))
        supervised = {bool(self._classes): (placement, targets)} if targets else {}
        statistics = None if mask else form.statistics
        return PreparedData(placement, statistics, supervised, form.faults, trial=mask is not None)

    def _shared(self, form: PreparedData, model: Estimator) -> tuple[Placement, Targets | None]:
        placement, targets = form.placement, None
        if self._classes is not None:
            placement, targets = model._supervise(self._X, form, self._y, self._classes)
        return replace(placement, shared_cache=SharedCache(placement.weights)), targets
