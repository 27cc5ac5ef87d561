"""Logistic regression and KMeans on sparse rows. Each library stops at its default tolerance."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression

import gpugnok as gg
from bench import real_tables
from bench.rows import DTYPE, Rows
from bench.setting import Setting, require
from bench.spec import (
    CPU,
    GLUM,
    INTELEX,
    SKLEARN,
    TRANSFER,
    Answer,
    Call,
    Case,
    Contender,
    Workload,
    over_fastest_peer,
)

_MAX_ITER, _KMEANS_ITERATIONS, _CENTRES = 1000, 10, 8
_DRAWN_ROWS, _DRAWN_WIDTH, _DRAWN_ENTRIES = 200_000, 200, 8


def _fit(make: Callable[[], Any], data: Callable[[], tuple[Any, Any]]) -> Call:
    X, y = data()
    make()
    return lambda: make().fit(X, y)


def _intelex() -> Any:
    return require("sklearnex.linear_model").LogisticRegression(max_iter=_MAX_ITER)


def _glum(rows: int) -> Any:
    """Its default solver holds a matrix of all pairs of columns, and takes minutes."""
    return require("glum").GeneralizedLinearRegressor(
        family="binomial", alpha=1 / rows, solver="lbfgs", max_iter=_MAX_ITER
    )


def _sklearn(solver: str, data: Callable[[], tuple[Any, Any]]) -> Contender:
    make = partial(LogisticRegression, solver=solver, max_iter=_MAX_ITER)
    name = SKLEARN if solver == "lbfgs" else f"{SKLEARN}, {solver}"
    return Contender(name, "peer", "host", partial(_fit, make, data))


def _ours(name: str, setting: Setting, data: Callable[[], tuple[Any, Any]]) -> Contender:
    def make() -> Any:
        where = {"device": "cpu"} if name == CPU else setting.placement
        return gg.LogisticRegression(max_iter=_MAX_ITER, **where)

    return Contender(name, "ours", "host" if name == CPU else "device", partial(_fit, make, data))


def _flights(setting: Setting) -> Case:
    table = real_tables.flights(setting, "sparse", standardised=True)

    def data() -> tuple[Any, Any]:
        return table.X, table.y

    def answer(model: Any) -> Answer:
        predict = getattr(model, "predict_proba", model.predict)
        return Answer({}, quality=table.quality(predict(table.X_test)))

    contenders = [
        _ours(CPU, setting, data),
        *(_sklearn(solver, data) for solver in ("lbfgs", "newton-cg", "liblinear")),
        Contender(INTELEX, "peer", "host", partial(_fit, _intelex, data)),
        Contender(GLUM, "peer", "host", partial(_fit, partial(_glum, table.count), data)),
        _ours(TRANSFER, setting, data),
    ]
    return Case("flights", f"logistic on {table.title}", table, contenders, answer, {"AUC": 5e-3})


def _drawn_rows(count: int) -> tuple[Any, Any]:
    generator, density = np.random.default_rng(0), _DRAWN_ENTRIES / _DRAWN_WIDTH
    X = sparse.random(count, _DRAWN_WIDTH, density, "csr", DTYPE, generator)
    return X, X @ generator.normal(size=_DRAWN_WIDTH) > generator.logistic(size=count)


def _drawn(setting: Setting) -> Case:
    """Narrow enough for Newton steps, so that it runs the sparse Gram kernel too."""
    count = setting.rows(_DRAWN_ROWS)

    data = partial(_drawn_rows, count)

    def answer(model: Any) -> Answer:
        traffic = model.report_.to_dict()["traffic"] if hasattr(model, "report_") else None
        return Answer({"coefficients": model.coef_}, None, traffic)

    contenders = [
        _ours(CPU, setting, data),
        _sklearn("newton-cg", data),
        _ours(TRANSFER, setting, data),
    ]
    title = f"logistic, {_DRAWN_ENTRIES} non-zeros a row"
    rows = Rows(setting, count, _DRAWN_WIDTH)
    return Case("drawn", title, rows, contenders, answer, {"coefficients": 5e-2})


def _expanded(setting: Setting) -> Case:
    """KMeans has no sparse kernels, so this times a model that expands one block after another."""
    count, iterations = setting.rows(_DRAWN_ROWS), setting.iterations(_KMEANS_ITERATIONS)

    def fit(kind: Any, **placement: Any) -> Call:
        X = _drawn_rows(count)[0]
        start = X[:_CENTRES].toarray() / 10
        settings = {"init": start, "n_init": 1, "max_iter": iterations, "tol": 0, **placement}
        return lambda: kind(_CENTRES, **settings).fit(X)

    def answer(model: Any) -> Answer:
        return Answer({"inertia": model.inertia_})

    contenders = [
        Contender(CPU, "ours", "host", partial(fit, gg.KMeans, device="cpu")),
        Contender(SKLEARN, "peer", "host", partial(fit, KMeans)),
        Contender(TRANSFER, "ours", "device", lambda: fit(gg.KMeans, **setting.placement)),
    ]
    title = f"KMeans, k = {_CENTRES}, {_DRAWN_ENTRIES} non-zeros a row"
    rows = Rows(setting, count, _DRAWN_WIDTH)
    return Case("kmeans", title, rows, contenders, answer, {"inertia": 1e-3})


def _cases(setting: Setting) -> Iterator[Case]:
    yield _flights(setting)
    yield _drawn(setting)
    yield _expanded(setting)


WORKLOAD = Workload(_cases, [over_fastest_peer("Sparse logistic, flights", "flights", 1.5)])
