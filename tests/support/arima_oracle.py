"""ARIMA as plain linear algebra: a series is one draw from a dense Gaussian, with no filter."""

import numpy as np
from scipy.linalg import toeplitz
from scipy.signal import lfilter


def expanded(plain, seasonal, season, sign):
    stretched = np.zeros(len(seasonal) * season + 1)
    stretched[0], stretched[season::season] = 1, sign * np.asarray(seasonal)
    return np.convolve(np.r_[1, sign * np.asarray(plain)], stretched)


def differencing(d, seasonal_d, season):
    polynomial = np.ones(1)
    for lag in [1] * d + [season] * seasonal_d:
        polynomial = np.convolve(polynomial, np.r_[1, np.zeros(lag - 1), -1])
    return polynomial


def simulate(
    seed, count, ar=(), ma=(), seasonal_ar=(), seasonal_ma=(), d=0, seasonal_d=0, season=1
):
    shocks = np.random.default_rng(seed).normal(size=count + 200)
    sides = expanded(ma, seasonal_ma, season, 1), expanded(ar, seasonal_ar, season, -1)
    return lfilter([1], differencing(d, seasonal_d, season), lfilter(*sides, shocks)[200:])


def dense(model, y, steps):
    """The log-likelihood of `y`, and the means and deviations of its next values, under the
    coefficients of a model of one series."""
    from statsmodels.tsa.arima_process import arma_acovf

    (_, d, _), (_, seasonal_d, _, season) = model.order_, model.seasonal_order_
    season, count = max(season, 1), len(y) + steps
    ar = expanded(model.ar_, model.seasonal_ar_, season, -1)
    ma = expanded(model.ma_, model.seasonal_ma_, season, 1)
    delta = differencing(d, seasonal_d, season)
    sums = lfilter([1], delta, np.eye(count), axis=0)
    covariance = sums @ toeplitz(arma_acovf(ar, ma, count, model.sigma2_)) @ sums.T
    free, lost = sums[:, : len(delta) - 1], len(delta) - 1
    trend = model.intercept_ * (np.arange(count) if lost else np.ones(count))

    # The first values that tell anything new of the free start fix it. The others are contrasts.
    seen, anchors = np.flatnonzero(~np.isnan(y)), []
    for t in seen:
        if len(anchors) < lost and np.linalg.matrix_rank(free[[*anchors, t]]) > len(anchors):
            anchors.append(t)
    carried = free @ np.linalg.pinv(free[anchors])
    contrasts = np.eye(count) - carried @ np.eye(count)[anchors]
    covariance = contrasts @ covariance @ contrasts.T
    expected = trend + carried @ (y[anchors] - trend[anchors])

    rest, ahead = np.setdiff1d(seen, anchors), np.arange(len(y), count)
    inner, across = covariance[np.ix_(rest, rest)], covariance[np.ix_(ahead, rest)]
    residuals = y[rest] - expected[rest]
    weights = np.linalg.solve(inner, residuals)
    loglik = (
        -(len(rest) * np.log(2 * np.pi) + np.linalg.slogdet(inner)[1] + residuals @ weights) / 2
    )
    left = covariance[np.ix_(ahead, ahead)] - across @ np.linalg.solve(inner, across.T)
    return loglik, expected[ahead] + across @ weights, np.sqrt(np.diag(left))
