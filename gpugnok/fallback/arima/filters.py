"""The Kalman filters of `kernels/arima/arima.cuh`, for a register of models at once.

The lanes share a series and its orders, and differ in their coefficients, so every branch is the
same for all. A line is an array of registers. Lanes never mix: a result does not depend on its
neighbours, nor on the register's width.
"""

from typing import Any, NamedTuple

import numpy as np

from gpugnok.arrays import Array
from gpugnok.fallback.arima.regression import LANES, Regression, add_errors, clear_gram, get, put
from gpugnok.fallback.runtime.jit import inner
from gpugnok.fallback.runtime.simd import (
    add,
    advance,
    divide,
    fma,
    if_less,
    multiply,
    splat,
    subtract,
)
from gpugnok.ops.arima import kalman as ops

# The lines. Those from GAIN on are borrowed while a model is set up. After the last come one for
# each unknown starting value and the covariance's rows, in the full filter, and then a state for
# each pulse and regressor.
AR, MA, COLUMN, GAIN, CHANGE, STATE, TREND, INTEGRATED = range(ops.LINES)

#: The product of the variances is kept below this, by taking it out and counting how often.
CARRY = 2.0**400
# Dropping a correction whose square is below this keeps the recursion clear of denormal numbers.
_NEGLIGIBLE = 1e-60
# A value tells of the unknown start if its variance from there is above this. That variance is a
# ratio of whole numbers, or else rounding.
_INFORMATIVE = 1e-10


#: What `filter_any` leaves in place of the series' values. Those that it does not count are NaN.
VALUES, ERRORS, STANDARDISED = range(3)


class FilterModel(NamedTuple):
    """The degrees of a job's polynomials, and the room for its lines."""

    ar: int
    ma: int
    lost: int
    size: int
    room: Any


class Sums(NamedTuple):
    """Over the predictions: products of the series' and the trend's errors, over the variance F;
    the product of F, with its carries; and the least F."""

    series: Any
    mixed: Any
    trend: Any
    product: Any
    carries: Any
    least: Any


@inner
def line(model: FilterModel, number: int) -> Any:
    return advance(model.room, number * (model.size + 1) * LANES)


@inner
def _all(model: FilterModel, value: float) -> Any:
    return splat(value, get(model.room, 0))


@inner
def _minus(register: Any) -> Any:
    return subtract(splat(-0.0, register), register)


@inner
def _clear(values: Any, count: int) -> None:
    for at in range(count * LANES):
        values[at] = 0.0


@inner
def _copy(target: Any, source: Any, count: int) -> None:
    for at in range(count):
        put(target, at, get(source, at))


@inner
def _dot(total: Any, left: Any, first: int, right: Any, start: int, step: int, count: int) -> Any:
    for at in range(count):
        total = fma(get(left, first + at), get(right, start + step * at), total)
    return total


@inner
def _reflect(polynomial: Any, degree: int, by: Any, scale: Any) -> None:
    """Levinson's step, on the terms between the first and the one of this degree."""
    for low in range(1, degree // 2 + 1):
        a, b = get(polynomial, low), get(polynomial, degree - low)
        put(polynomial, low, multiply(fma(by, b, a), scale))
        put(polynomial, degree - low, multiply(fma(by, a, b), scale))


@inner
def _factor(polynomial: Any, point: Any, first: int, degree: int, one: Any) -> None:
    put(polynomial, 0, one)
    for k in range(1, degree + 1):
        put(polynomial, k, get(point, first + k - 1))
        _reflect(polynomial, k, get(polynomial, k), one)


@inner
def set_up(job: Array, season: int, point: Any, room: Any) -> FilterModel:
    """Fill the lines AR, MA and COLUMN, from a line of reflection coefficients."""
    ar = job[ops.AR] + season * job[ops.SEASONAL_AR]
    ma = job[ops.MA] + season * job[ops.SEASONAL_MA]
    lost = job[ops.DIFFERENCES] + season * job[ops.SEASONAL_DIFFERENCES]
    model = FilterModel(ar, ma, lost, max(ar + lost, ma + 1), room)
    plain, seasonal, one = line(model, GAIN), line(model, CHANGE), _all(model, 1.0)
    _clear(room, GAIN * (model.size + 1))
    for side in range(2):
        degree, seasonal_degree = job[ops.AR + side], job[ops.SEASONAL_AR + side]
        _factor(plain, point, side * job[ops.AR], degree, one)
        first = job[ops.AR] + job[ops.MA] + side * job[ops.SEASONAL_AR]
        _factor(seasonal, point, first, seasonal_degree, one)
        product = line(model, AR + side)
        for j in range(seasonal_degree + 1):
            for i in range(degree + 1):
                at = i + season * j
                put(product, at, fma(get(plain, i), get(seasonal, j), get(product, at)))
    _first_column(model)
    return model


@inner
def _first_column(model: FilterModel) -> None:
    """The stationary state's covariance with the series, without solving any system."""
    p, q, zero, one = model.ar, model.ma, _all(model, 0.0), _all(model, 1.0)
    ar, ma, column = line(model, AR), line(model, MA), line(model, COLUMN)
    work, covariances, pure = line(model, GAIN), line(model, CHANGE), line(model, STATE)

    # The autocovariances of the AR part alone: down to its reflections, and up again.
    _copy(work, ar, p + 1)
    variance = one
    for k in range(p, 0, -1):
        by = _minus(get(work, k))
        scale = divide(one, fma(by, get(work, k), one))
        _reflect(work, k, by, scale)
        variance = multiply(variance, scale)
    put(pure, 0, variance)
    for k in range(1, p + q + 1):
        if k <= p:
            _reflect(work, k, get(work, k), one)
        put(pure, k, _minus(_dot(zero, work if k <= p else ar, 1, pure, k - 1, -1, min(k, p))))

    _clear(covariances, p + 1)
    for lag in range(q + 1):
        weight = _dot(zero, ma, 0, ma, lag, 1, q + 1 - lag)
        for k in range(1, p + 1):
            both = add(get(pure, k + lag), get(pure, abs(k - lag))) if lag else get(pure, k)
            put(covariances, k, fma(weight, both, get(covariances, k)))

    responses = work
    for k in range(q + 1):
        past = _dot(zero, ar, 1, responses, k - 1, -1, min(k, p))
        put(responses, k, subtract(get(ma, k), past))
    for i in range(max(p, q + 1)):
        shocks = _dot(zero, ma, i, responses, 0, 1, q + 1 - i)
        put(column, i, subtract(shocks, _dot(zero, ar, i + 1, covariances, 1, 1, p - i)))


@inner
def _no_sums(model: FilterModel) -> Sums:
    zero, one = _all(model, 0.0), _all(model, 1.0)
    return Sums(zero, zero, zero, one, zero, one)


@inner
def _added(sums: Sums, error: Any, trend_error: Any, variance: Any, inverse: Any) -> Sums:
    product, carry = multiply(sums.product, variance), splat(CARRY, variance)
    weighted = multiply(error, inverse)
    return Sums(
        fma(weighted, error, sums.series),
        fma(weighted, trend_error, sums.mixed),
        fma(multiply(trend_error, inverse), trend_error, sums.trend),
        if_less(product, carry, product, multiply(product, splat(1 / CARRY, carry))),
        if_less(product, carry, sums.carries, add(sums.carries, splat(1.0, carry))),
        if_less(variance, sums.least, variance, sums.least),
    )


@inner
def _advance(state: Any, size: int, ar: Any, value: Any, gain: Any, by: Any) -> None:
    """Shift a state, and add multiples of the AR terms and of the gain."""
    for i in range(size):
        put(state, i, fma(get(gain, i), by, fma(get(ar, i + 1), value, get(state, i + 1))))


@inner
def _signed_binomial(times: int, power: int) -> float:
    """A term of (1 − B) to the power of `times`, which is at most 2."""
    if power < 0 or power > times:
        return 0.0
    return -float(times) if power == 1 else 1.0


@inner
def _pulse(job: Array, season: int, since: int) -> float:
    """The differences of a pulse, so many steps after it."""
    total = 0.0
    for j in range(job[ops.SEASONAL_DIFFERENCES] + 1):
        plain = _signed_binomial(job[ops.DIFFERENCES], since - season * j)
        total += plain * _signed_binomial(job[ops.SEASONAL_DIFFERENCES], j)
    return total


@inner
def filter_whole(
    model: FilterModel, job: Array, season: int, differenced: Any, terms: Regression
) -> Sums:
    """For a series whose gaps, if any, have pulses. The covariance then changes by rank one a step,
    so a vector stands in for it (the Chandrasekhar recursions), and a step is linear in the state's
    size. `differenced` has the series and then each regressor, the job's length apart."""
    length, intercept = job[ops.LENGTH], job[ops.INTERCEPT] != 0
    others = terms.pulses + terms.regressors
    _clear(line(model, ops.LINES), others * (model.size + 1))
    clear_gram(terms)
    ar, column, size = line(model, AR), line(model, COLUMN), max(model.ar, model.ma + 1)
    gain, change = line(model, GAIN), line(model, CHANGE)
    state, trend = line(model, STATE), line(model, TREND)
    _clear(gain, (INTEGRATED - GAIN) * (model.size + 1))
    variance, sums = get(column, 0), _no_sums(model)
    for i in range(size):
        put(gain, i, get(column, i + 1))
        put(change, i, fma(get(ar, i + 1), _minus(variance), get(column, i + 1)))

    zero, one = _all(model, 0.0), _all(model, 1.0)
    unit = _all(model, float(max(model.lost, 1)) if intercept else 0.0)
    for t in range(length - model.lost):
        value, inverse = splat(differenced[t], one), divide(one, variance)
        error, trend_error = subtract(value, get(state, 0)), subtract(unit, get(trend, 0))
        sums = _added(sums, error, trend_error, variance, inverse)
        if intercept:
            _advance(trend, size, ar, _minus(unit), gain, multiply(trend_error, inverse))
        for k in range(others):
            own_state, since = line(model, ops.LINES + k), 0
            if k < terms.pulses:
                since = t + model.lost - int(terms.gaps[k])
                given = splat(_pulse(job, season, since), one)
            else:
                given = splat(differenced[(1 + k - terms.pulses) * length + t], one)
            own_error = subtract(given, get(own_state, 0))
            put(terms.errors, k + (k >= terms.pulses), own_error)
            if since >= 0:  # a pulse's state is zero before it
                _advance(own_state, size, ar, _minus(given), gain, multiply(own_error, inverse))
        if others:
            add_errors(terms, error, trend_error, inverse)
        turn = multiply(_minus(get(change, 0)), inverse)
        turn = if_less(multiply(turn, turn), splat(_NEGLIGIBLE, one), zero, turn)
        variance = fma(turn, get(change, 0), variance)
        value, by = _minus(value), multiply(error, inverse)
        for i in range(size):
            own, later = get(gain, i), get(change, i + 1)
            put(state, i, fma(own, by, fma(get(ar, i + 1), value, get(state, i + 1))))
            put(change, i, fma(turn, own, later))
            put(gain, i, fma(turn, later, own))
    return sums


@inner
def _advance_covariance(model: FilterModel, start: bool) -> None:
    """Shift it, and add what the shock and the line GAIN bring. To `start` is to go from the last
    row up, which solves for the covariance that this step leaves as it is."""
    size, ma, gain, half = model.size, line(model, MA), line(model, GAIN), line(model, CHANGE)
    column = line(model, COLUMN)
    middle = multiply(get(column, 0), _all(model, 0.5))
    for i in range(size):
        put(half, i, fma(get(gain, i), middle, get(column, i + 1)))
    for step in range(size):
        i = size - 1 - step if start else step
        row = line(model, ops.LINES + model.lost + i)
        below = advance(row, (size + 2) * LANES)
        a, b, c = get(ma, i), get(gain, i), get(half, i)
        for j in range(i, size):
            shocked = fma(a, get(ma, j), get(below, j))
            put(row, j, fma(c, get(gain, j), fma(b, get(half, j), shocked)))


@inner
def start_any(model: FilterModel, job: Array, season: int) -> None:
    size, lost, ar, integrated = model.size, model.lost, line(model, AR), line(model, INTEGRATED)
    _clear(line(model, GAIN), (ops.LINES - GAIN + lost + size + 1) * (size + 1))
    for i in range(size):
        put(line(model, GAIN), i, _minus(get(ar, i + 1)))
    _advance_covariance(model, True)
    for k in range(lost):
        _copy(advance(line(model, ops.LINES + k), k * LANES), ar, model.ar + 1)
    _copy(integrated, ar, size + 1)
    for k in range(job[ops.DIFFERENCES] + job[ops.SEASONAL_DIFFERENCES]):
        lag = 1 if k < job[ops.DIFFERENCES] else season
        for i in range(size, lag - 1, -1):
            put(integrated, i, subtract(get(integrated, i), get(integrated, i - lag)))


@inner
def filter_any(
    model: FilterModel, job: Array, columns: Any, terms: Regression, unknown: int, resumed: bool,
    leave: int,
) -> tuple[Sums, int, int]:  # fmt: skip
    """For any series, with the differencing inside the state and its start exactly diffuse.

    `columns` has the series and then each regressor, the job's length apart. `unknown` counts the
    starting values. Also gives the count of values in the sums, and of those still unknown.
    """
    size, lost, zero, one = model.size, model.lost, _all(model, 0.0), _all(model, 1.0)
    ar, column, gain = line(model, INTEGRATED), line(model, COLUMN), line(model, GAIN)
    state, trend, spare = line(model, STATE), line(model, TREND), line(model, CHANGE)
    starts, covariance = line(model, ops.LINES), line(model, ops.LINES + lost)
    first_other, length = ops.LINES + lost + size + 1, job[ops.LENGTH]
    _clear(line(model, first_other), terms.regressors * (size + 1))
    clear_gram(terms)
    sums, count, solves_trend = _no_sums(model), 0, job[ops.INTERCEPT] and leave == VALUES
    for t in range(length):
        _copy(column, covariance, size)
        spread = zero
        for k in range(lost if unknown else 0):
            spread = fma(get(starts, k * (size + 1)), get(starts, k * (size + 1)), spread)
        put(gain, 0, spread)
        informative = gain[0] > _INFORMATIVE  # the gaps decide this, not the coefficients
        present = not np.isnan(columns[t]) and not (resumed and informative)
        value = splat(columns[t] if present else 0.0, one)
        unit = splat((float(t) if lost else 1.0) if present and solves_trend else 0.0, one)
        error, trend_error = subtract(value, get(state, 0)), subtract(unit, get(trend, 0))
        inverse, counted = divide(one, get(column, 0)), present and not informative
        if not present:
            for i in range(size):
                put(gain, i, _minus(get(ar, i + 1)))
        elif informative:
            unknown -= 1
            _clear(gain, size)
            for k in range(lost):
                start = line(model, ops.LINES + k)
                by = _minus(divide(get(start, 0), spread))
                for i in range(size):
                    put(gain, i, fma(get(start, i + 1), by, get(gain, i)))
        else:
            sums, count = _added(sums, error, trend_error, get(column, 0), inverse), count + 1
            for i in range(size):
                put(gain, i, multiply(get(column, i + 1), _minus(inverse)))
        if leave != VALUES:
            put(spare, 0, error)
            scale = np.sqrt(column[0]) if leave == STANDARDISED else 1.0
            columns[t] = spare[0] / scale if counted else np.nan
        _advance(state, size, ar, _minus(value), gain, _minus(error))
        if solves_trend:
            _advance(trend, size, ar, _minus(unit), gain, _minus(trend_error))
        for k in range(terms.regressors):
            own_state = line(model, first_other + k)
            given = splat(columns[(1 + k) * length + t] if present else 0.0, one)
            own_error = subtract(given, get(own_state, 0))
            put(terms.errors, 1 + k, own_error)
            _advance(own_state, size, ar, _minus(given), gain, _minus(own_error))
        if terms.regressors and counted:
            add_errors(terms, error, trend_error, inverse)
        for k in range(lost if unknown else 0):
            start = line(model, ops.LINES + k)
            _advance(start, size, ar, zero, gain, get(start, 0))
        _advance_covariance(model, False)
    return sums, count, unknown
