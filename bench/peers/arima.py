"""Other libraries' seasonal ARIMA. Each call fits every series, and gives their forecasts."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np

from bench.setting import NotRun, Setting, require
from bench.spec import Call
from gpugnok.arrays import Array

SEASON, HORIZON = 12, 24
#: Box and Jenkins's airline model.
ORDER, SEASONAL_ORDER = (0, 1, 1), (0, 1, 1, SEASON)

_CUML_WITHOUT_ARIMA = (26, 12)


def _in_turn(forecast: Callable[[Array], Array], series: Sequence[Array]) -> Call:
    doubles = [y.astype(np.float64) for y in series]

    def call() -> Array:
        with warnings.catch_warnings(action="ignore"):
            return np.array([forecast(y) for y in doubles])

    return call


def statsmodels(series: Sequence[Array]) -> Call:
    """Without the coefficients' standard errors, which ours does not give."""
    sarimax = require("statsmodels.tsa.statespace.sarimax").SARIMAX

    def forecast(y: Array) -> Array:
        model = sarimax(y, order=ORDER, seasonal_order=SEASONAL_ORDER)
        return model.fit(disp=False, cov_type="none", low_memory=True).forecast(HORIZON)

    return _in_turn(forecast, series)


def statsforecast(series: Sequence[Array], search: bool) -> Call:
    models = require("statsforecast.models")
    if search:
        model = models.AutoARIMA(season_length=SEASON)
    else:
        model = models.ARIMA(ORDER, SEASON, SEASONAL_ORDER[:3])
    return _in_turn(lambda y: model.forecast(y, HORIZON)["mean"], series)


def cuml(series: Sequence[Array], setting: Setting) -> Call:
    """For series of one length, which it takes as columns."""
    version = require("cuml").__version__
    if tuple(map(int, version.split(".")[:2])) >= _CUML_WITHOUT_ARIMA:
        raise NotRun(f"cuML {version} has no ARIMA: it was removed in 26.12")
    columns = setting.cupy().asarray(np.array(series, np.float64).T)
    arima = require("cuml.tsa.arima").ARIMA
    options = {"seasonal_order": SEASONAL_ORDER, "fit_intercept": False, "output_type": "numpy"}

    def call() -> Array:
        model = arima(columns, order=ORDER, **options)
        model.fit()
        return model.forecast(HORIZON).T

    return call
