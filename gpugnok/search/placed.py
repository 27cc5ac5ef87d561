"""Trials of our own models, on rows that are placed once."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from sklearn.base import is_classifier, is_regressor

from gpugnok.algos.metrics import scoring as metrics
from gpugnok.config import current_config
from gpugnok.data.dataset import Dataset
from gpugnok.data.selection import rereadable, take, take_joined
from gpugnok.data.statistics import measure
from gpugnok.data.tables.joined import Joined
from gpugnok.engine.cluster.placement import ClusterPlacement
from gpugnok.engine.partitions import Partitions
from gpugnok.errors import NoRows
from gpugnok.estimators.shared.base import Estimator
from gpugnok.estimators.shared.encoded import Uncoded
from gpugnok.estimators.shared.trees import TreeModel
from gpugnok.ops.base import RowBuffer
from gpugnok.search import footprints
from gpugnok.search.copied import scorer_for
from gpugnok.search.folds import Mask, PreparedFolds
from gpugnok.search.splits import splits
from gpugnok.search.trials import Capacity

# One fit keeps about a thread busy for each of these bytes of rows.
_THREAD_BYTES = 16 << 20
# Fits on a device or a worker, so that some work while others wait. Past the size, one nearly
# fills it.
_SMALL_FITS, _LARGE_FITS, _LARGE_BYTES = 4, 2, 1 << 30


class PlacedTrials:
    def __init__(
        self, first: Estimator, X: Any, y: Any, sample_weight: Any, scoring: Any, cv: Any,
        groups: Any, seed: int,
    ) -> None:  # fmt: skip
        """The rows are placed as the `first` candidate needs them."""
        self._classes = True if is_classifier(first) else False if is_regressor(first) else None
        names = metrics.OF_CLASSES if self._classes else metrics.OF_NUMBERS
        self._metric = scoring or names[0]
        on_rows = scoring is None if self._classes is None else self._metric in names
        self._scorer = None if on_rows else scorer_for(first, scoring)
        X = X if on_rows else rereadable(X)
        given = X._input if isinstance(X, Dataset) else X.frame if isinstance(X, Uncoded) else X
        self._given = given, X._y if isinstance(X, Dataset) and y is None else y
        self._starts = [start for start, _ in X._sources] if isinstance(X, Dataset) else [0]

        self._forms = PreparedFolds(X, y, sample_weight, self._classes)
        form = self._forms.masked(first, None)
        self._placement, self._outputs, numbers = form.placement, 1, None
        if self._classes is not None:
            self._placement, targets = form.supervised[self._classes]
            self._outputs = targets.table.width
            if targets.classes is not None:
                self._outputs, numbers = len(targets.classes), targets.table.column(0).astype(int)
        self.count = self._placement.source.count
        self.on_cluster = isinstance(self._placement, ClusterPlacement)
        self._masks = [
            [Mask(part, self.count) for part in split]
            for split in splits(cv, self.count, numbers, groups, seed)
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
        return Capacity(models, placement.free_bytes() - footprints.shared(placement, self.folds))

    def bytes_for(self, model: Any) -> int:
        return footprints.of_fit(model, self._placement, self._outputs)

    def train(self, model: Any, fold: int | None) -> None:
        model.fit(self._forms.masked(model, None if fold is None else self._masks[fold][0]))

    def judge(self, model: Any, fold: int, stops: Sequence[int]) -> list[float]:
        if self._scorer is not None:
            return self._judge_copies(model, self._masks[fold][1], stops)
        held = self._forms.masked(model, self._masks[fold][1])
        if self._classes is None:
            return [float(model.score(held))]
        placement, targets = held.supervised[self._classes]
        with Partitions(placement) as rows:
            stages: Iterable[RowBuffer] = (
                model._staged_scores(rows, stops or [model._rounds], weighted_only=True)
                if isinstance(model, TreeModel)
                else [model._raw_scores(rows)]
            )
            if self._classes:
                return [metrics.of_classes(self._metric, rows, at, model._logits) for at in stages]
            spread = targets.statistics = targets.statistics or measure(rows, targets.table)
            return [metrics.of_numbers(self._metric, rows, at, spread) for at in stages]

    def _judge_copies(self, model: Any, held: Mask, stops: Sequence[int]) -> list[float]:
        """Any other scorer takes rows as the user gave them."""
        assert self._scorer is not None
        numbers = np.repeat(np.arange(self.count), held.repeats)
        X, y = self._given
        X = take_joined(X, self._starts, numbers) if isinstance(X, Joined) else take(X, numbers)
        y, weights = take(y, numbers), take(self._placement.weights, numbers)
        models = [model._prefix(stop) for stop in stops] or [model]
        return [self._scorer(each, X, y, weights) for each in models]
