"""Rolling origins: a stretch of every series is forecast from all that came before it."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpugnok.algos.arima.season import choose_season
from gpugnok.arrays import Array
from gpugnok.data.series import arrange
from gpugnok.data.series_keys import series_title, to_entries
from gpugnok.errors import InputError
from gpugnok.estimators.arima import ARIMA
from gpugnok.estimators.shared import arima_inputs
from gpugnok.estimators.shared.forecasting import (
    Forecasts,
    fitted_season,
    given_season,
    seasonal_naive,
)

LEVEL = 0.95


class Stretch(NamedTuple):
    """The values after the origins, with a row for each series and a column for each step."""

    #: NaN where a value or one of its regressors is missing, and past a series' own horizon.
    truth: Array
    forecasts: Forecasts
    #: For each series, None or the reason why it has no model.
    errors: list[str | None]


class RollingOrigins:
    """An origin is the number of a series' steps that a model is fitted to. Any thread may call."""

    def __init__(self, model: ARIMA, y: Any, series: Any, X: Any, time: Any) -> None:
        self.arranged = arranged = arrange(y, series, time, given_season(model))
        self.lengths, self.values = arranged.lengths, arranged.values
        self._begins = np.cumsum(self.lengths) - self.lengths
        self._regressors: Array | None = None
        regressors, columns = arima_inputs.training_regressors(X)
        self._names = columns.names
        if regressors is not None:
            # A fit counts a row without its regressors as missing, and so does the score.
            table = arima_inputs.as_batch(arranged, regressors, columns.names).table
            self.values = table[:, 0]
            self._regressors = np.where(np.isnan(table[:, :1]), 0, table[:, 1:])

    def before(self, origins: Array) -> Array:
        """Which of the values lie before their series' origin."""
        runs = np.column_stack([origins, self.lengths - origins]).reshape(-1)
        return np.repeat(np.tile([True, False], len(origins)), runs)

    def fit(self, model: ARIMA, origins: Array) -> None:
        """Series whose origin is 0 are left out."""
        kept, labels = self.before(origins), self.arranged.labels
        values, series = self.values[kept], None
        if labels is not None:
            columns = to_entries(labels)
            series = {name: np.repeat(column, origins) for name, column in columns.items()}
        if isinstance(model.season_length, str) and model.season_length == "auto":
            # The values come without their stamps, so the time step must be consulted here.
            season = choose_season(values, origins, self.arranged.axis)
            if given_season(model) == 1 and (season > 1 or model.seasonal_order is None):
                model.set_params(season_length=season)
        X = None if self._regressors is None else self._named(self._regressors[kept])
        model.fit(values, series, X=X)

    def forecast(self, model: ARIMA, origins: Array, horizons: Array) -> Stretch:
        """With the model that `fit` made for these origins."""
        steps, fitted = np.arange(h := int(horizons.max())), np.flatnonzero(origins)
        inside = steps < horizons[:, None]
        rows = np.where(inside, (self._begins + origins)[:, None] + steps, 0)
        truth = np.where(inside & np.isfinite(self.values[rows]), self.values[rows], np.nan)
        X = None
        if self._regressors is not None:
            future = np.where(np.isnan(truth)[..., None], 0, self._regressors[rows])
            X = self._named(future[fitted].reshape(-1, future.shape[2]))
        parts = np.full((3, *truth.shape), np.nan)
        parts[0, fitted] = model.forecast(h, X=X)
        parts[1, fitted], parts[2, fitted] = model.forecast_interval(h, LEVEL, X=X)
        errors = self.without_history(origins)
        for at, error in zip(fitted.tolist(), model.errors_, strict=True):
            errors[at] = error
        return Stretch(truth.astype(np.float64), Forecasts(*parts), errors)

    def naive_errors(self, model: ARIMA, origins: Array) -> Array:
        """Each series' mean absolute error of repeating a season, before its origin."""
        scales, earlier = np.zeros(len(origins)), self.values[self.before(origins)]
        naive = seasonal_naive(earlier, origins[origins > 0], fitted_season(model))
        scales[origins > 0] = naive["scales"]
        return scales

    def without_history(self, origins: Array) -> list[str | None]:
        labels, misfits = self.arranged.labels, self.arranged.misfits
        usual = "has no values before this window"
        return [
            None if origin else f"{series_title(labels, at)} {misfits.get(at, usual)}"
            for at, origin in enumerate(origins.tolist())
        ]

    def is_about_series(self, error: InputError, origins: Array) -> bool:
        """Whether a fit refused its only series, rather than a parameter."""
        (fitted,) = np.nonzero(origins)
        title = series_title(self.arranged.labels, int(fitted[0]))
        return len(fitted) == 1 and str(error).startswith(f"{title} ")

    def _named(self, regressors: Array) -> pa.Table:
        return pa.table(list(regressors.T), list(self._names))
