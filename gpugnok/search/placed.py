"""Trials of our own models, on rows that are placed once."""

from collections.abc import Sequence
from functools import partial, wraps
from typing import Any, cast

import numpy as np
from sklearn.base import is_classifier, is_regressor

from gpugnok.algos.metrics import scoring as metrics
from gpugnok.arrays import Array, ceil_div
from gpugnok.config import current_config
from gpugnok.data.dataset import (
    Dataset,
    DatasetContents,
    PreparedData,
    PreparedDataset,
    contents,
    has_offsets,
)
from gpugnok.data.offsets import Offsets
from gpugnok.data.selection import rereadable, take, take_joined
from gpugnok.data.tables.base import Table
from gpugnok.data.tables.joined import Joined
from gpugnok.engine.cluster.placement import ClusterPlacement
from gpugnok.errors import NoRows
from gpugnok.estimators import interface
from gpugnok.estimators.shared.base import Estimator, FitSize
from gpugnok.ops.tree.binning import WORD_BINS
from gpugnok.search.copied import Scorer, scorer_for
from gpugnok.search.folds import Mask, PreparedFolds
from gpugnok.search.splits import splits
from gpugnok.search.trials import Capacity, CrossValidation, SearchData

# One fit keeps about a thread busy for each of these bytes of rows.
_THREAD_BYTES = 16 << 20
# Fits on a device or a worker, so that some work while others wait. Past the size, one nearly
# fills it.
_SMALL_FITS, _LARGE_FITS, _LARGE_BYTES = 4, 2, 1 << 30


class PlacedTrials:
    def __init__(self, first: Estimator, data: SearchData, validation: CrossValidation) -> None:
        """The rows are placed as the `first` candidate needs them."""
        X, y, (scorings, cv, seed) = data.X, data.y, validation
        self._classes = True if is_classifier(first) else False if is_regressor(first) else None
        names = metrics.OF_CLASSES if self._classes else metrics.OF_NUMBERS
        has_offset = data.offset is not None or has_offsets(X)
        self._offsets: Offsets | None = None
        #: Each metric's name, and its scorer unless it is computed where the rows are.
        self._metrics: list[tuple[Any, Scorer | None]] = []
        for scoring in scorings:
            name = scoring or interface.default_metric(first)
            on_rows = not has_offset and (
                scoring is None if self._classes is None else name in names
            )
            self._metrics.append((name, None if on_rows else scorer_for(first, scoring)))
        X = rereadable(X) if any(scorer for _, scorer in self._metrics) else X
        given = contents(X) if isinstance(X, Dataset) else DatasetContents(X, y, [0])
        self._given = given if y is None else given._replace(y=y)

        self._prepared = PreparedFolds(data._replace(X=X), self._classes)
        whole = self._prepared.masked(first, None)
        self._placement, self._outputs, numbers = whole.placement, 1, None
        if self._classes is not None:
            self._placement, targets = whole.supervised[self._classes]
            self._outputs, self._offsets = targets.table.width, targets.offsets
            if targets.classes is not None:
                self._outputs, numbers = len(targets.classes), targets.table.column(0).astype(int)
        self.count = self._placement.source.count
        self.on_cluster = isinstance(self._placement, ClusterPlacement)
        self._masks = [
            [Mask(part, self.count) for part in split]
            for split in splits(cv, self.count, numbers, data.groups, seed)
        ]
        self.folds, weights = len(self._masks), self._placement.weights
        for fold, sides in enumerate(self._masks):
            if weights is not None and not all((weights * side.repeats).any() for side in sides):
                raise NoRows(f"fold {fold} has no weight to train on, or none to validate on")

    def capacity(self) -> Capacity:
        placement = self._placement
        nbytes = self.count * placement.row_bytes
        if placement.devices or self.on_cluster:
            models = _LARGE_FITS if nbytes > _LARGE_BYTES else _SMALL_FITS
        else:
            models = max(current_config().thread_count // (1 + nbytes // _THREAD_BYTES), 1)
        # The folds' masks, and the bins if there are any, serve all the fits.
        source = placement.source
        row_bytes = 2 * self.folds * source.dtype.itemsize + 2 * source.width + WORD_BINS
        shared = self.count * row_bytes // len(placement.shard_map.owners)
        return Capacity(models, placement.free_bytes() - shared)

    def bytes_for(self, model: Any) -> int:
        source, owners = self._placement.source, self._placement.shard_map.owners
        device_rows = ceil_div(self.count, len(owners))
        size = FitSize(self.count, device_rows, source.width, source.dtype.itemsize, self._outputs)
        return interface.fit_bytes(model, size)

    def train(self, model: Any, fold: int | None) -> None:
        mask = None if fold is None else self._masks[fold][0]
        model.fit(_as_dataset(self._prepared.masked(model, mask)))

    def evaluate(self, model: Any, fold: int, stops: Sequence[int], side: int) -> list[list[float]]:
        mask = self._masks[fold][side]
        return [
            self._evaluate_copies(scorer, model, mask, stops)
            if scorer
            else self._evaluate_placed(name, model, mask, stops)
            for name, scorer in self._metrics
        ]

    def _evaluate_placed(
        self, metric: str, model: Any, mask: Mask, stops: Sequence[int]
    ) -> list[float]:
        rows = self._prepared.masked(model, mask)
        if self._classes is None:
            return [float(model.score(_as_dataset(rows)))]
        return interface.evaluate(model, metric, rows, stops)

    def _evaluate_copies(
        self, scorer: Scorer, model: Any, held: Mask, stops: Sequence[int]
    ) -> list[float]:
        """Any other scorer takes rows as the user gave them."""
        numbers = np.repeat(np.arange(self.count), held.repeats)
        X, y, starts = self._given
        X = take_joined(X, starts, numbers) if isinstance(X, Joined) else take(X, numbers)
        y, weights = take(y, numbers), take(self._placement.weights, numbers)
        models: list[Any] = [interface.first_rounds(model, stop) for stop in stops] or [model]
        if self._offsets is not None:
            models = [WithOffset(each, self._offsets.values[numbers]) for each in models]
        return [scorer(each, X, y, weights) for each in models]


class WithOffset:
    """A model that knows the offsets of the rows that a scorer will give it."""

    def __init__(self, model: Any, offset: Array) -> None:
        self.model, self._offset = model, offset

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.model, name)
        if name not in (
            "predict",
            "predict_proba",
            "predict_log_proba",
            "decision_function",
            "score",
        ):
            return found
        return wraps(found)(partial(found, offset=self._offset))


def _as_dataset(data: PreparedData) -> Dataset:
    return PreparedDataset(cast(Table, data.placement.source), lambda: data)
