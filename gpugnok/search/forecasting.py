"""Trials of ARIMA: each fold forecasts a stretch of every series from all that came before it."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from sklearn import metrics

from gpugnok.arrays import Array
from gpugnok.data.series import as_values
from gpugnok.data.targets import encode_labels
from gpugnok.errors import InputError
from gpugnok.search.splits import held_share
from gpugnok.search.trials import Capacity

_METRICS = {
    "neg_mean_absolute_error": metrics.mean_absolute_error,
    "neg_mean_squared_error": metrics.mean_squared_error,
    "neg_root_mean_squared_error": metrics.root_mean_squared_error,
    "neg_mean_absolute_percentage_error": metrics.mean_absolute_percentage_error,
}
# A batch of series has every core to itself. A few series cannot use more than one each.
_MODELS = 2


class ForecastTrials:
    on_cluster = False

    def __init__(self, y: Any, series: Any, scoring: Any, cv: Any) -> None:
        if scoring is not None and scoring not in list(_METRICS):
            raise InputError(f"scoring for series must be one of {', '.join(_METRICS)}")
        self._metric = _METRICS[scoring or next(iter(_METRICS))]
        self._values = as_values(y)
        self.count, self._names = len(self._values), None
        self._owners = np.zeros(self.count, np.intp)
        if series is not None:
            self._names, self._owners = encode_labels(series, "series")
        if len(self._owners) != self.count:
            raise InputError(f"series has {len(self._owners)} rows, but y has {self.count}")
        lengths, order = np.bincount(self._owners), np.argsort(self._owners, kind="stable")
        #: Each row's place in its own series.
        self._steps = np.empty(self.count, np.intp)
        self._steps[order] = np.arange(self.count) - np.repeat(lengths.cumsum() - lengths, lengths)

        share = held_share(cv)
        if share is None and not isinstance(cv, Integral):
            raise InputError("cv for series must be a share to hold out, or a number of folds")
        self.folds = 1 if share else int(cv)
        self._horizons = (lengths * (share or 1 / (cv + 1))).astype(np.intp)
        if not self._horizons.any():
            raise InputError(f"a series of {lengths.max()} values is too short to hold any out")
        self._origins = [lengths - self._horizons * k for k in range(self.folds, 0, -1)]

    def capacity(self) -> Capacity:
        return Capacity(_MODELS, math.inf)

    def bytes_for(self, model: Any) -> int:
        return 0

    def train(self, model: Any, fold: int | None) -> None:
        kept: Array | slice = slice(None) if fold is None else self._ahead(fold) < 0
        series = None if self._names is None else self._names[self._owners[kept]]
        model.fit(self._values[kept], series)

    def evaluate(self, model: Any, fold: int, stops: Sequence[int]) -> list[float]:
        """A series that the model could not fit is forecast as its last value."""
        ahead, known = self._ahead(fold), np.isfinite(self._values)
        held = known & (ahead >= 0) & (ahead < self._horizons[self._owners])
        forecasts = np.atleast_2d(model.forecast(int(self._horizons.max())))
        last = np.zeros(len(forecasts))
        before = known & (ahead < 0)
        last[self._owners[before]] = self._values[before]
        found = forecasts[self._owners[held], ahead[held]]
        found = np.where(np.isnan(found), last[self._owners[held]], found)
        return [-float(self._metric(self._values[held], found))]

    def _ahead(self, fold: int) -> Array:
        return self._steps - self._origins[fold][self._owners]
