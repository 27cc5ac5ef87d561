"""Poisson regression. Each library stops at its own default."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.linear_model import PoissonRegressor

import gpugnok as gg
from bench import linear_fits as fits
from bench import real_tables
from bench.peers import linear as peers
from bench.real_fits import real_case
from bench.rows import DTYPE
from bench.setting import Setting, require
from bench.spec import CPU, GLUM, SKLEARN, Case, Workload, over_fastest_peer
from gpugnok.arrays import Array

_ALPHA = 1e-4


def _counts(X: Array, generator: np.random.Generator) -> Array:
    return generator.poisson(np.exp(fits.scores(X, 1)[:, 0] / 2)).astype(DTYPE)


def _glum(**penalty: float) -> Any:
    return require("glum").GeneralizedLinearRegressor(family="poisson", **penalty)


_DRAWN = fits.Model(
    "Poisson fit",
    partial(gg.PoissonRegressor, alpha=_ALPHA),
    {SKLEARN: partial(peers.sklearn, "linear_model.PoissonRegressor", alpha=_ALPHA)},
    lambda fitted: {"coefficients": np.append(fitted.coef_, fitted.intercept_)},
    {"coefficients": 5e-3},
    label=_counts,
)


def _cases(setting: Setting) -> Iterator[Case]:
    job = _DRAWN.job(setting, setting.rows(fits.HOST_ROWS))
    yield _DRAWN.host_case("poisson", job)
    yield _DRAWN.scoring_case("predict", job)
    del job

    table = real_tables.flights(setting, "one-hot", "counts", standardised=True)
    plain = {
        CPU: partial(gg.PoissonRegressor, alpha=_ALPHA, device="cpu"),
        SKLEARN: partial(PoissonRegressor, alpha=_ALPHA),
        f"{SKLEARN}, Newton": partial(PoissonRegressor, alpha=_ALPHA, solver="newton-cholesky"),
        GLUM: partial(_glum, alpha=_ALPHA),
    }
    yield real_case("flights", "Poisson regression", table, plain, {"deviance": 2e-3})
    lasso = {
        CPU: partial(gg.PoissonRegressor, alpha=1e-2, l1_ratio=1.0, device="cpu"),
        GLUM: partial(_glum, alpha=1e-2, l1_ratio=1.0),
    }
    yield real_case("flights-l1", "Poisson regression with L1", table, lasso, {"deviance": 2e-3})


WORKLOAD = Workload(_cases, [over_fastest_peer("Poisson, flights one-hot", "flights", 2)])
