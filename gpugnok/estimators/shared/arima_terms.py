"""The coefficients of fitted ARIMA models, as one flat list."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpugnok.algos.arima.forecasts import FittedSeries
from gpugnok.arrays import Array
from gpugnok.ops.arima import kalman as ops

_KINDS = ("ar", "ma", "seasonal_ar", "seasonal_ma")


class Terms(NamedTuple):
    """Series by series: the intercept, the regressors, and the ARMA terms that each has."""

    series: Array
    names: Array
    values: Array
    std_errors: Array
    is_intercept: Array


def intercepts(models: FittedSeries) -> Array:
    return np.where(ops.rows_lost(models.orders, models.season) > 0, models.drift, models.level)


def terms_of(models: FittedSeries, regressors: Sequence[str]) -> Terms:
    names = ["intercept", *regressors]
    has = [models.orders[:, [ops.INTERCEPT]] > 0, models.used]
    for kind, (name, part) in enumerate(zip(_KINDS, models.terms, strict=True)):
        names += [f"{name}{lag + 1}" for lag in range(part.shape[1])]
        has.append(np.arange(part.shape[1]) < models.orders[:, [kind]])
    present = np.hstack(has)
    values = np.column_stack([intercepts(models), models.coef, *models.terms])
    # The standard errors of a series' ARMA terms are stored without padding between the kinds.
    present[:, : 1 + len(regressors)] = True
    stored = np.cumsum(present, axis=1) - 1
    series, term = np.nonzero(np.hstack(has))
    errors = models.std_errors[series, stored[series, term]]
    return Terms(series, np.array(names, object)[term], values[series, term], errors, term == 0)
