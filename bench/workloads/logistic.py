"""Logistic regression with two classes and with ten. Each library stops at its own default."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

import gpugnok as gg
from bench import linear_fits as fits
from bench import real_tables
from bench.peers import linear as peers
from bench.real_fits import real_case
from bench.rows import DTYPE
from bench.setting import Setting, require
from bench.spec import (
    CPU,
    CUML,
    FLASHLIB,
    GLUM,
    INTELEX,
    PLAIN_CUPY,
    RESIDENT,
    SKLEARN,
    Case,
    Workload,
    over_fastest_peer,
)
from gpugnok.arrays import Array


def _drawn_class(classes: int, X: Array, generator: np.random.Generator) -> Array:
    """From the softmax of the scores: the first to ring of exponential clocks with those rates."""
    clocks = generator.standard_exponential((len(X), classes), DTYPE)
    return np.argmin(clocks * np.exp(-fits.scores(X, classes)), axis=1)


def _read(fitted: Any) -> dict[str, Any]:
    """Adding the same to every class's score changes nothing, so that is taken out."""
    lines = np.column_stack([fitted.coef_, fitted.intercept_])
    return {"coefficients": lines - lines.mean(axis=0) if len(lines) > 1 else lines}


def model(classes: int, C: float = 1.0) -> fits.Model:
    return fits.Model(
        f"fit, {classes} classes",
        partial(gg.LogisticRegression, C=C),
        {
            SKLEARN: partial(
                peers.sklearn, "linear_model.LogisticRegression", **peers.sklearn_penalty(C)
            ),
            PLAIN_CUPY: partial(peers.in_cupy, peers.plain_logistic, C=C),
            CUML: partial(peers.cuml, "LogisticRegression", ("coef_", "intercept_"), C=C),
            **({FLASHLIB: partial(peers.flashlib_logistic, C=C)} if classes == 2 else {}),
        },
        _read,
        # This is how far the peers stop from the optimum. A test shows that we stop nearer.
        {"coefficients": 5e-3},
        label=partial(_drawn_class, classes),
    )


_TWO, _TEN = model(2), model(10)


def _real_cases(setting: Setting) -> Iterator[Case]:
    """The columns are standardised, without which the peers' L-BFGS does not converge."""
    models = {
        CPU: partial(gg.LogisticRegression, device="cpu"),
        SKLEARN: LogisticRegression,
        INTELEX: lambda: require("sklearnex.linear_model").LogisticRegression(),
    }
    flights = real_tables.flights(setting, "one-hot", standardised=True)

    def glum() -> Any:
        model = require("glum").GeneralizedLinearRegressor(
            family="binomial", alpha=1 / flights.count
        )
        model.predict_proba = model.predict
        return model

    yield real_case("flights", "fit", flights, {**models, GLUM: glum}, {"AUC": 2e-3})
    letter = real_tables.letter(setting, standardised=True)
    yield real_case("letter", "multinomial fit", letter, models, {"accuracy": 5e-3})


def _cases(setting: Setting) -> Iterator[Case | tuple[Case, ...]]:
    count = setting.rows(fits.HOST_ROWS)
    job = _TWO.job(setting, count)
    yield _TWO.host_case("binary", job)
    yield _TWO.scoring_case("predict_proba", job)
    yield _TEN.case("ten", fits.Job(job.rows, _TEN.label), [CPU, SKLEARN])
    del job
    yield _TWO.device_case("gpu-binary", setting, fits.DEVICE_ROWS)
    yield _TEN.device_case("gpu-ten", setting, fits.DEVICE_ROWS)
    yield _TWO.growth_cases(setting, SKLEARN)
    wide = model(2, C=1e-3)
    job = wide.job(setting, setting.rows(200_000), 512)
    yield wide.case("wide", job, [CPU, SKLEARN, RESIDENT, PLAIN_CUPY, CUML])
    del job
    yield from _real_cases(setting)


WORKLOAD = Workload(
    _cases,
    [
        fits.speed_target("CPU", "binary", SKLEARN, 4),
        over_fastest_peer("Logistic, flights one-hot", "flights", 3),
        over_fastest_peer("Multinomial, letter", "letter", 1.5),
        *fits.host_targets("binary"),
        *fits.device_targets("GPU binary", "gpu-binary", _TWO, reads=1.3, passes=15),
        *fits.device_targets("GPU 10 classes", "gpu-ten", _TEN, reads=1.3, passes=15),
    ],
)
