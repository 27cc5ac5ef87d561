"""Trials of ARIMA: each fold forecasts a stretch of every series from all that came before it."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from sklearn import metrics

from gpugnok.algos.metrics import evaluation
from gpugnok.errors import InputError
from gpugnok.estimators.arima import ARIMA
from gpugnok.estimators.shared.forecasting import mean_of_fitted
from gpugnok.search.rolling import LEVEL, RollingOrigins
from gpugnok.search.splits import held_share
from gpugnok.search.trials import VALIDATION, Capacity, SearchData

_METRICS = {
    "neg_mean_absolute_error": metrics.mean_absolute_error,
    "neg_mean_squared_error": metrics.mean_squared_error,
    "neg_root_mean_squared_error": metrics.root_mean_squared_error,
    "neg_mean_absolute_percentage_error": metrics.mean_absolute_percentage_error,
}
# These need the model or its intervals, and not only its forecasts.
_OF_MODEL = ("neg_mean_absolute_scaled_error", "neg_coverage_error", "log_likelihood", "neg_aicc")
# A batch of series has every core to itself. A few series cannot use more than one each.
_MODELS = 2


class ForecastTrials:
    on_cluster = False

    def __init__(self, first: ARIMA, data: SearchData, scorings: Sequence[Any], cv: Any) -> None:
        known = [*_METRICS, *_OF_MODEL]
        self._scorings = [known[0] if scoring is None else scoring for scoring in scorings]
        if any(scoring not in known for scoring in self._scorings):
            raise InputError(f"scoring for series must be one of {', '.join(known)}")
        labels = [given for given in (data.y, data.series) if given is not None] or [None]
        if data.sample_weight is not None or data.groups is not None or len(labels) > 1:
            raise InputError(
                "a search of ARIMA takes the values, `series`, `time` and `regressors` only"
            )
        self._given = {"y": data.X, "series": labels[0], "X": data.regressors, "time": data.time}
        self._rolling = rolling = RollingOrigins(first, **self._given)
        lengths, places = rolling.lengths, rolling.arranged.places
        self.count = len(rolling.values if places is None else places)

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
        if fold is None:
            model.fit(**self._given)
        else:
            self._rolling.fit(model, self._origins[fold])

    def evaluate(self, model: Any, fold: int, stops: Sequence[int], side: int) -> list[list[float]]:
        assert side == VALIDATION
        return [self._scores(scoring, model, fold) for scoring in self._scorings]

    def _scores(self, scoring: str, model: Any, fold: int) -> list[float]:
        """A series that the model could not fit is forecast as its last value."""
        rolling, origins = self._rolling, self._origins[fold]
        truth, forecasts, errors = rolling.forecast(model, origins, self._horizons)
        held = ~np.isnan(truth)
        scored = [errors[at] for at in np.flatnonzero(held.any(axis=1))]
        if not scored:
            raise InputError(f"fold {fold} holds out only missing values")
        if all(scored):
            raise InputError(f"no series could be fitted in fold {fold}: {scored[0]}")
        if scoring == "log_likelihood":
            return [mean_of_fitted(model, model.loglik_)]
        if scoring == "neg_aicc":
            return [-mean_of_fitted(model, model.aicc_)]
        if scoring == "neg_coverage_error":  # more is not better: wide intervals cover all
            inside = (forecasts.lower <= truth) & (truth <= forecasts.upper)
            return [-abs(float(inside[held].mean()) - LEVEL)]
        known = np.flatnonzero(rolling.before(origins) & np.isfinite(rolling.values))
        ends = np.cumsum(rolling.lengths)
        latest = known[np.searchsorted(known, ends) - 1]
        is_own = (ends - rolling.lengths <= latest) & (latest < ends)
        last = np.where(is_own, rolling.values[latest], 0)
        found = np.where(np.isnan(forecasts.mean), last[:, None], forecasts.mean)
        if scoring == "neg_mean_absolute_scaled_error":
            series, scales = np.nonzero(held)[0], rolling.naive_errors(model, origins)
            return [-evaluation.forecasting(truth[held], found[held], series, scales)["mase"]]
        return [-float(_METRICS[scoring](truth[held], found[held]))]
