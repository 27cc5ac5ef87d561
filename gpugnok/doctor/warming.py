"""`gpugnok warm`: small fits of every model, which leave their compiled kernels on disk."""

import multiprocessing
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

import gpugnok as gg
from gpugnok.arrays import Array
from gpugnok.config import config_context, current_config

# Enough rows for threads to share a pass.
_ROWS, _WIDTH = 4200, 8
_DTYPES = ("float32", "float64")


def warm(device: str) -> Iterator[str]:
    """Compile each family, and give its name when it is done.

    Numba compiles one function at a time in a process, so the families take a process each.
    """
    _rehearse(gg.KMeans(1), np.zeros((1, 1)), None, device)  # refuses a wrong device at once
    spawn = multiprocessing.get_context("spawn")  # a forked child cannot use CUDA
    pool = ProcessPoolExecutor(min(current_config().thread_count, len(FAMILIES)), spawn)
    try:
        for done in as_completed([pool.submit(warm_family, name, device) for name in FAMILIES]):
            yield done.result()
    finally:
        pool.shutdown(cancel_futures=True)


def warm_family(name: str, device: str) -> str:
    with warnings.catch_warnings(action="ignore"), config_context(threads=2, on_fault="raise"):
        for dtype in _DTYPES:
            X = np.random.default_rng(0).normal(size=(_ROWS, _WIDTH)).astype(dtype)
            FAMILIES[name](X, X[:, 0] * X[:, 1] + X[:, 2], device)
    return name


def _rehearse(model: Any, X: Any, y: Any, device: str, **given: Any) -> None:
    model.set_params(device=device)
    if isinstance(X, pa.Table):
        model.fit(gg.Dataset(X, y, device=device))
    else:
        model.fit(X, y, **given)
    for method in ("predict", "predict_proba", "transform"):
        if hasattr(model, method):
            getattr(model, method)(X)
            getattr(model, method)(X[:1])


def _classes(y: Array) -> Array:
    return np.digitize(y, [-0.5, 0.5])


def _with_text(X: Array) -> pa.Table:
    text = np.array([f"level {number % 40}" for number in range(len(X))])
    return pa.table({"x": X[:, 0], "text": text})


def _boosting(X: Array, y: Array, device: str) -> None:
    few: dict[str, Any] = {"n_estimators": 2, "max_depth": 3}
    _rehearse(gg.GradientBoostingClassifier(**few), X, y > 0, device)
    _rehearse(gg.GradientBoostingClassifier(early_stopping=True, **few), X, _classes(y), device)
    _rehearse(gg.GradientBoostingRegressor(**few), _with_text(X), y, device)
    for loss in ("absolute_error", "huber"):
        _rehearse(model := gg.GradientBoostingRegressor(loss=loss, **few), X, y, device)
    model.explain(X[:2])


def _constrained_trees(X: Array, y: Array, device: str) -> None:
    _rehearse(gg.DecisionTreeRegressor(max_depth=3, monotonic_cst=[1] * _WIDTH), X, y, device)


def _forests(X: Array, y: Array, device: str) -> None:
    few: dict[str, Any] = {"n_estimators": 2, "max_depth": 3}
    _rehearse(gg.RandomForestClassifier(oob_score=True, **few), X, _classes(y), device)
    _rehearse(gg.RandomForestRegressor(**few), X, y, device)
    _rehearse(gg.DecisionTreeClassifier(max_depth=3), X, y > 0, device)


def _networks(X: Array, y: Array, device: str) -> None:
    few: dict[str, Any] = {"hidden_layer_sizes": (8,), "max_iter": 1, "batch_size": 1024}
    _rehearse(gg.MLPClassifier(early_stopping=True, **few), X, _classes(y), device)
    _rehearse(gg.MLPRegressor(**few), X, y, device)


def _least_squares(X: Array, y: Array, device: str) -> None:
    wide = np.random.default_rng(0).normal(size=(600, 300)).astype(X.dtype)
    for model in (
        gg.LinearRegression(),
        gg.Ridge(),
        gg.Lasso(0.01),
        gg.ElasticNet(0.01),
        gg.PCA(2),
    ):
        _rehearse(model, X, y, device)
    _rehearse(gg.Ridge(), X, y, device, sample_weight=np.abs(y))
    _rehearse(gg.Ridge(), wide, y[: len(wide)], device)
    _rehearse(gg.Ridge(), X, y.astype(np.float64), device)
    for rows in (np.asfortranarray(X), sparse.csr_matrix(X * (X > 1)), _with_text(X)):
        _rehearse(gg.Ridge(), rows, y, device)


def _generalised_linear(X: Array, y: Array, device: str) -> None:
    for rows in (X, sparse.csr_matrix(X * (X > 1)), _with_text(X)):
        for labels in (y > 0, _classes(y)):
            _rehearse(gg.LogisticRegression(max_iter=2), rows, labels, device)
    for kind in (gg.PoissonRegressor, gg.GammaRegressor, gg.TweedieRegressor):
        _rehearse(kind(max_iter=2), X, np.abs(y) + 1, device)


def _kmeans(X: Array, y: Array, device: str) -> None:
    _rehearse(gg.KMeans(8, max_iter=2), X, None, device)


def _series(X: Array, y: Array, device: str) -> None:
    gg.ARIMA((1, 1, 1), max_iter=2, device=device).fit(y[:60]).forecast(2)
    seasonal = gg.ARIMA((1, 0, 0), seasonal_order=(0, 1, 1, 4), max_iter=2, device=device)
    seasonal.fit(y[:60], X=X[:60, :1]).forecast(2, X=X[:2, :1])


def _searches(X: Array, y: Array, device: str) -> None:
    gg.GridSearch(gg.Ridge(device=device), {"alpha": [1, 2]}, cv=2).fit(X, y)
    model = gg.LogisticRegression(max_iter=2, device=device)
    for scoring in ("accuracy", "roc_auc"):
        gg.GridSearch(model, {"C": [1]}, cv=2, scoring=scoring).fit(X, y > 0)


#: The slowest to compile come first, and neighbours share few kernels.
FAMILIES: dict[str, Callable[[Array, Array, str], None]] = {
    "boosting": _boosting,
    "least squares and PCA": _least_squares,
    "neural networks": _networks,
    "ARIMA": _series,
    "logistic regression and GLMs": _generalised_linear,
    "KMeans": _kmeans,
    "constrained trees": _constrained_trees,
    "forests": _forests,
    "searches": _searches,
}
