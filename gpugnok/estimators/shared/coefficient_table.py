"""What a fitted model has learnt, as records under the source columns' names."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gpugnok.data.encoding.schema import Level


class Coefficient(NamedTuple):
    #: The class whose score it adds to, which of two is the second. None in a regression.
    label: Any
    feature: str
    level: Level | None
    weight: float
    standard_error: float | None


class ArimaTerm(NamedTuple):
    #: The index of its series.
    series: int
    #: Such as "(1,1,0)(0,1,1,12)".
    orders: str
    term: str
    weight: float


def linear_coefficients(estimator: Any, classes: list[Any]) -> list[Coefficient]:
    """Of a linear model, with each intercept last. A regression has no `classes`."""
    terms = [*estimator._model_columns(), ("(intercept)", None)]
    table = np.column_stack([np.atleast_2d(estimator.coef_), np.atleast_1d(estimator.intercept_)])
    errors = [None] * len(terms)
    if not classes and (known := estimator._standard_errors()) is not None:
        errors = np.append(*known).tolist()
    return [
        Coefficient(label, name, level, weight, error)
        for label, weights in zip(classes[-len(table) :] or [None], table.tolist(), strict=True)
        for (name, level), weight, error in zip(terms, weights, errors, strict=True)
    ]


def ranked_importances(features: Iterable[str], shares: Iterable[float]) -> dict[str, float]:
    """The most important feature first. Ties keep the order of the features."""
    return dict(sorted(zip(features, map(float, shares), strict=True), key=lambda pair: -pair[1]))


def arima_terms(estimator: Any) -> list[ArimaTerm]:
    """The coefficients of every series that was fitted."""
    plain, seasonal = (
        np.atleast_2d(o).tolist() for o in (estimator.order_, estimator.seasonal_order_)
    )
    orders = [
        "".join(f"({','.join(map(str, part))})" for part in (first, second)[: 1 + bool(second[3])])
        for first, second in zip(plain, seasonal, strict=True)
    ]
    return [ArimaTerm(at, orders[at], *term) for at, *term in estimator._coefficient_table()]


def day_and_clock(days: float) -> tuple[str, str]:
    """A level that the encoding has as days, in ISO form. It is rounded to milliseconds."""
    stamp = np.datetime64(0, "ms") + round(
        days * (np.timedelta64(1, "D") / np.timedelta64(1, "ms"))
    )
    day, _, clock = str(stamp).removesuffix(".000").partition("T")
    return day, clock
