"""The Arrow table that every model's `summary` gives."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike
from scipy import special

from gpugnok.estimators.shared import parameters

#: The name of a leading column, such as "class" or "series", and its values.
Key = tuple[str, Any]


def summary_table(
    terms: Sequence[str],
    coefficients: ArrayLike,
    std_errors: ArrayLike | None,
    level: Any,
    *,
    degrees_of_freedom: float | None = None,
    keys: Sequence[Key] = (),
) -> pa.Table:
    """Wald tests and intervals, with a row for each term. Each key has a value for each row.

    The statistic follows Student's t if `degrees_of_freedom` is given, and else the normal
    distribution. Where a standard error is NaN, or all are None, the inference columns are NULL.
    """
    tail = (1 - parameters.share("level", level)) / 2
    estimates = np.asarray(coefficients, np.float64).ravel()
    errors = np.asarray(
        np.nan * estimates if std_errors is None else std_errors, np.float64
    ).ravel()
    with np.errstate(divide="ignore", invalid="ignore"):  # an exact fit has errors of zero
        statistics = estimates / errors
    if degrees_of_freedom is None:
        beyond, quantile = special.ndtr(-np.abs(statistics)), special.ndtri(tail)
    else:
        beyond = special.stdtr(degrees_of_freedom, -np.abs(statistics))
        quantile = special.stdtrit(degrees_of_freedom, tail)
    numbers = {
        "coefficient": estimates,
        "std_error": errors,
        "statistic": statistics,
        "p_value": 2 * beyond,
        "lower": estimates + quantile * errors,
        "upper": estimates - quantile * errors,
    }
    columns = {name: pa.array(values, mask=np.isnan(values)) for name, values in numbers.items()}
    return pa.table({**dict(keys), "term": pa.array(terms, pa.string()), **columns})


def linear_summary(
    model: Any,
    coef_errors: ArrayLike | None,
    intercept_errors: ArrayLike | None,
    level: Any,
    *,
    intercept: bool,
    degrees_of_freedom: float | None = None,
    key: Key | None = None,
) -> pa.Table:
    """The table of a model's `intercept_` and `coef_`, whose shapes the errors have.

    The key has a value for each row of `coef_`, and is left out if there is only one.
    """

    def joined(intercepts: Any, coef: Any) -> Any:
        both = np.column_stack([np.atleast_1d(intercepts), np.atleast_2d(coef)])
        return both[:, 1 - intercept :]

    terms = ["intercept"] * intercept + list(map(str, model.encoded_features_))
    estimates = joined(model.intercept_, model.coef_)
    errors = None if coef_errors is None else joined(intercept_errors, coef_errors)
    keys = []
    if key is not None and len(estimates) > 1:
        keys.append((key[0], pa.array(key[1]).take(np.arange(estimates.size) // len(terms))))
    return summary_table(
        terms * len(estimates),
        estimates,
        errors,
        level,
        degrees_of_freedom=degrees_of_freedom,
        keys=keys,
    )
