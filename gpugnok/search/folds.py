"""A fold is a mask: the same placed rows, with a weight of zero for those that it leaves out."""

from collections.abc import Hashable
from dataclasses import replace
from typing import cast

import numpy as np

from gpugnok.arrays import Array
from gpugnok.data.dataset import PreparedData
from gpugnok.data.tables.base import Table
from gpugnok.data.targets import Targets
from gpugnok.engine.placement import Placement
from gpugnok.engine.shared_cache import SharedCache
from gpugnok.estimators import interface
from gpugnok.estimators.shared.base import Estimator
from gpugnok.search.trials import SearchData


class Mask:
    """How often each row is in one side of a fold."""

    def __init__(self, numbers: Array, count: int) -> None:
        counts = np.bincount(numbers, minlength=count)
        self.repeats = counts.astype(np.min_scalar_type(counts.max()))


class PreparedFolds:
    """A search's rows in each encoding that a candidate needs. Each is made, and placed, once."""

    def __init__(self, given: SearchData, classes: bool | None) -> None:
        """`classes` says whether the targets are classes; it is None if there are no targets."""
        self._given, self._classes, self._made = given, classes, SharedCache()

    def whole(self, model: Estimator) -> PreparedData:
        """All the rows, as `model.fit` would place them."""
        given, (categorical, categories) = self._given, interface.encoding_key(model)
        X = given.features.table_for(model) if given.features else given.X

        def prepared(key: Hashable) -> PreparedData:
            return self._made.once(key, lambda: interface.prepare(model, X, given.sample_weight))

        rows = id(X), categorical
        # Rows with no categories are the same in every encoding.
        first = self._made.once(rows, lambda: prepared((rows, categories)))
        coded = not given.features and cast(Table, first.placement.source).source.dictionaries
        return prepared((rows, categories)) if coded else first

    def masked(self, model: Estimator, mask: Mask | None) -> PreparedData:
        data = self.whole(model)
        return self._made.once((data, mask), lambda: self._mask(data, model, mask))

    def _mask(self, data: PreparedData, model: Estimator, mask: Mask | None) -> PreparedData:
        placement, targets = self._made.once(data, lambda: self._shared(data, model))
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
        statistics = None if mask else data.statistics
        return PreparedData(placement, statistics, supervised, data.faults, trial=mask is not None)

    def _shared(self, data: PreparedData, model: Estimator) -> tuple[Placement, Targets | None]:
        placement, targets = data.placement, None
        if self._classes is not None:
            given = self._given
            placement, targets = interface.with_targets(model, given.X, data, given.y, given.offset)
        return replace(placement, shared_cache=SharedCache(placement.weights)), targets
