"""Ridge, lasso and elastic net, on real one-hot tables."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

import gpugnok as gg
from bench import real_tables
from bench.setting import Setting, require
from bench.spec import (
    CPU,
    GLUM,
    INTELEX,
    SKLEARN,
    Answer,
    Call,
    Case,
    Contender,
    Workload,
    over_fastest_peer,
)

#: Makes an estimator, given the number of training rows.
Maker = Callable[[int], Any]

# These solve in float32, which on flights leaves the objective about 1e-4 from ours.
_SLACK = {INTELEX: 10, GLUM: 10}


def _named(module: str, name: str, **settings: Any) -> Maker:
    return lambda _: getattr(require(module), name)(**settings)


def _glum(alpha: float, l1_ratio: float) -> Any:
    model = require("glum").GeneralizedLinearRegressor(alpha=alpha, l1_ratio=l1_ratio)
    if l1_ratio:  # in float32 its coordinate descent does not converge on flights
        fit = model.fit
        model.fit = lambda X, y: fit(X.astype(np.float64), y.astype(np.float64))
    return model


def _case(
    name: str,
    table: real_tables.Table,
    ours: Any,
    peers: Mapping[str, Maker],
    penalty: Callable[[Any], float],
) -> Case:
    """One-hot columns leave the peers' coefficients loose, so the objectives must agree."""

    def prepare(make: Maker) -> Call:
        X, y = table.X, table.y.astype(table.X.dtype)
        make(len(X))  # a peer that is not installed is not run
        return lambda: make(len(X)).fit(X, y)

    def answer(model: Any) -> Answer:
        coef, y = np.asarray(model.coef_, np.float64).ravel(), table.y
        residuals = y - (table.X @ coef.astype(table.X.dtype) + model.intercept_)
        objective = np.square(residuals, dtype=np.float64).mean() / 2 + penalty(coef)
        errors = table.y_test - np.ravel(model.predict(table.X_test))
        traffic = model.report_.to_dict()["traffic"] if hasattr(model, "report_") else None
        quality = {"RMSE": float(np.sqrt(np.square(errors, dtype=np.float64).mean()))}
        return Answer({"objective": objective}, None, traffic, quality=quality)

    contenders = [
        Contender(CPU, "ours", "host", partial(prepare, lambda _: ours(device="cpu"))),
        *(
            Contender(peer, "peer", "host", partial(prepare, make), slack=_SLACK.get(peer, 1))
            for peer, make in peers.items()
        ),
    ]
    title = f"{ours.func.__name__}; {table.title}"
    return Case(name, title, table, contenders, answer, {"objective": 1e-4, "RMSE": 1e-3})


def _ridge(name: str, table: real_tables.Table) -> Case:
    peers = {
        SKLEARN: _named("sklearn.linear_model", "Ridge"),
        INTELEX: _named("sklearnex.linear_model", "Ridge"),
        GLUM: lambda rows: _glum(1 / rows, 0),
    }
    return _case(name, table, partial(gg.Ridge), peers, lambda b: b @ b / 2 / table.count)


def _elastic_net(name: str, table: real_tables.Table, alpha: float, ratio: float) -> Case:
    settings: dict[str, Any] = {"alpha": alpha, "l1_ratio": ratio}
    peers = {
        # Its default is to work on the rows, which on these tables is several times slower.
        SKLEARN: _named("sklearn.linear_model", "ElasticNet", precompute=True, **settings),
        INTELEX: _named("daal4py.sklearn.linear_model", "ElasticNet", **settings),
        GLUM: lambda _: _glum(alpha, ratio),
    }
    ours = partial(gg.Lasso, alpha) if ratio == 1 else partial(gg.ElasticNet, **settings)

    def penalty(b: Any) -> float:
        return float(alpha * (ratio * np.abs(b).sum() + (1 - ratio) * b @ b / 2))

    return _case(name, table, ours, peers, penalty)


def _cases(setting: Setting) -> Iterator[Case]:
    # On the raw columns, oneDAL's float32 sums give another model than everyone else's.
    yield _ridge(
        "ridge-flights", real_tables.flights(setting, "one-hot", "regression", standardised=True)
    )
    flights = real_tables.flights(setting, "one-hot", "regression")
    yield _elastic_net("lasso-flights", flights, 0.01, 1.0)
    yield _elastic_net("elastic-net-flights", flights, 0.01, 0.5)
    adult = real_tables.adult(setting, "one-hot", standardised=True)
    yield _ridge("ridge-adult", adult)
    yield _elastic_net("lasso-adult", adult, 0.001, 1.0)


WORKLOAD = Workload(
    _cases,
    [
        over_fastest_peer("Ridge, flights one-hot", "ridge-flights", 1.2),
        over_fastest_peer("Lasso, flights one-hot", "lasso-flights", 2),
    ],
)
