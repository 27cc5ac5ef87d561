"""What boosting minimises, and the score that it starts from, given a fit's targets and offsets."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any, cast

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logsumexp

from gpugnok.algos.tree.quantization import power_of_two_under
from gpugnok.arrays import Array
from gpugnok.data.statistics import Statistics, finite_ranges
from gpugnok.data.tables.base import Table
from gpugnok.engine.partitions import Partitions
from gpugnok.errors import InputError
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.base import Training
from gpugnok.estimators.shared.predicting import Classes
from gpugnok.estimators.shared.trees import unit_for
from gpugnok.ops.tree.gradients import LossKind, TreeObjective

LOG_LINK_LOSSES = ("poisson", "gamma", "tweedie")
REGRESSION_LOSSES = ("squared_error", "absolute_error", "quantile", "huber", *LOG_LINK_LOSSES)

# A class of no weight still needs finite log-odds.
_LEAST_SHARE = 1e-15
# Means that differ by more than the exponential of this have no common integer unit.
_WIDEST_LOG_OFFSETS = 80.0


def of_classes(run: Training, classes: Classes, class_weights: Array) -> TreeObjective:
    totals = classes.totals * classes.weights
    logs = np.log(np.maximum(totals / totals.sum(), _LEAST_SHARE))
    if len(totals) > 2:
        if _has_offsets(run):
            raise InputError(
                f"an offset is added to the log-odds of two classes, but y has {len(totals)}"
            )
        return TreeObjective(LossKind.SOFTMAX, logs, class_weights=class_weights)
    objective = TreeObjective(LossKind.LOGISTIC, np.diff(logs), class_weights=class_weights)
    if not _has_offsets(run):
        return objective
    y, offsets, weights = _weighted_rows(run)
    weights, odds = weights * classes.weights[y.astype(np.intp)], objective.base[0]
    ends = odds - offsets.max() - 1, odds - offsets.min() + 1
    base, _ = brentq(
        lambda base: np.average(expit(base + offsets), weights=weights) - expit(odds),
        *ends,
        full_output=True,
        disp=False,
    )
    return replace(objective, base=np.array([base]), has_offsets=True)


def of_numbers(model: Any, run: Training, target: Statistics) -> TreeObjective:
    """The base of a quantile or Huber loss is yet to be centred."""
    if model.loss in LOG_LINK_LOSSES:
        return _with_log_link(model.loss, _power(model), run, target)
    low, high, mean = (float(each[0]) for each in (target.low, target.high, target.mean))
    if has_offsets := _has_offsets(run):
        low, high, mean = low - target.high[1], high - target.low[1], mean - target.mean[1]
    unit = unit_for(high - low)
    median = TreeObjective(
        LossKind.QUANTILE, np.clip([0.0], low, high), unit, has_offsets=has_offsets
    )
    if model.loss == "squared_error":
        base = _shortened(mean, float(target.deviation.max()))
        return replace(median, kind=LossKind.SQUARED, base=base)
    if model.loss == "huber":
        delta = parameters.finite_positive("huber_delta", model.huber_delta)
        return replace(median, kind=LossKind.HUBER, parameter=delta * unit)
    if model.loss == "quantile":
        name = "quantile" if model.alpha is None else "alpha"
        if model.quantile not in (None, getattr(model, name)):
            raise InputError(
                f"quantile={model.quantile!r} and alpha={model.alpha!r} both set the quantile; "
                "keep one"
            )
        return replace(median, quantile=parameters.share(name, getattr(model, name)))
    return median


def _power(model: Any) -> float:
    if model.loss != "tweedie":
        return 1.0 if model.loss == "poisson" else 2.0
    power = model.power
    if isinstance(power, bool) or not isinstance(power, Real) or not 1 <= float(power) <= 2:
        raise InputError(f"power must be from 1 (Poisson) to 2 (gamma), not {power!r}")
    return float(power)


def check_validation_targets(loss: str, power: float, rows: Partitions) -> None:
    """Outside its domain a log-link loss has no minimum, so it would fall for ever."""
    ranges = finite_ranges(rows, cast(Table, rows.placement.targets))
    low, high = float(ranges.low[0]), float(ranges.high[0])
    if not _is_in_domain(low, power):
        raise _domain_error(loss, power, low, high)


def _is_in_domain(y: float, power: float) -> bool:
    return y > 0 or (y == 0 and power < 2)


def _domain_error(loss: str, power: float, low: float, high: float) -> InputError:
    name = {"poisson": "Poisson loss", "gamma": "gamma loss"}.get(
        loss, f"Tweedie loss of power {power:g}"
    )
    needed = "above 0" if power == 2 else "of at least 0, and not all 0"
    advice = "; loss='tweedie' with a power below 2 allows zeros" * (low == 0 < high)
    return InputError(f"the {name} needs y {needed}; y runs from {low} to {high}{advice}")


def _with_log_link(loss: str, power: float, run: Training, target: Statistics) -> TreeObjective:
    low, high, base = float(target.low[0]), float(target.high[0]), float(target.mean[0])
    if not _is_in_domain(low, power) or high == 0:
        raise _domain_error(loss, power, low, high)
    if has_offsets := _has_offsets(run):
        if target.high[1] - target.low[1] > _WIDEST_LOG_OFFSETS:
            raise InputError(
                f"the offsets run from {target.low[1]:g} to {target.high[1]:g}, but with the "
                f"{loss} loss an offset is on the log scale, such as log(exposure)"
            )
        y, offsets, weights = _weighted_rows(run)
        seen = logsumexp((1 - power) * offsets, b=weights * y)
        base = seen - logsumexp((2 - power) * offsets, b=weights)
    else:
        base = math.log(base)
    kind, unit = LossKind.POISSON if power == 1 else LossKind.TWEEDIE, unit_for(high ** (2 - power))
    return TreeObjective(kind, np.array([base]), unit, parameter=power, has_offsets=has_offsets)


def _has_offsets(run: Training) -> bool:
    return run.targets is not None and run.targets.offsets is not None


def _weighted_rows(run: Training) -> tuple[Array, Array, Array]:
    """The targets, offsets and weights of the rows that have weight. Offsets are on the host."""
    assert run.targets
    table, weights = run.targets.table, run.rows.placement.weights
    weights = np.ones(table.count) if weights is None else weights
    y, offsets, weights = (
        column[weights > 0].astype(np.float64)
        for column in (table.column(0), table.column(1), weights)
    )
    return y, offsets, weights


def _shortened(mean: float, deviation: float) -> Array:
    """Rounded far below its own uncertainty, so that whole targets leave exact residuals."""
    scale = power_of_two_under(2.0**20, deviation)
    return np.array([round(mean * scale) / scale if deviation else mean])
