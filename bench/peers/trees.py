"""Trees in other libraries. Each function gives a call that fits, and returns a `Fitted`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn import ensemble, tree

from bench.linear_fits import Job
from bench.rows import to_host
from bench.setting import NotRun, require
from bench.spec import Call
from gpugnok.arrays import Array

XGBOOST, LIGHTGBM, QUANTISED = "XGBoost", "LightGBM", "LightGBM, quantised"

#: Boosting's settings, the same in every library.
LEARNING_RATE, PENALTY, BINS = 0.1, 1.0, 255
_GRADIENT_BINS = 16


class Fitted(NamedTuple):
    #: From rows on the host to predictions, to the chance of the second of two classes, or
    #: to the chances of more.
    predict: Callable[[Array], Any]
    trees: int
    traffic: dict[str, int] | None = None


def _chances(model: Any) -> Callable[[Array], Any]:
    def predict(X: Array) -> Array:
        chances = to_host(model.predict_proba(X))
        return chances[:, 1] if chances.shape[1] == 2 else chances

    return predict


def _classes(y: Any) -> int:
    """Labels are integers from 0, and a regression, whose targets are floats, has none."""
    return 0 if y.dtype.kind == "f" else int(y.max()) + 1


def sklearn_tree(job: Job, _: int, depth: int) -> Call:
    model = tree.DecisionTreeClassifier(max_depth=depth, random_state=0)
    return lambda: Fitted(_chances(model.fit(job.rows.host, job.y)), 1)


def sklearn_forest(job: Job, trees: int, depth: int) -> Call:
    threads = job.rows.setting.threads
    model = ensemble.RandomForestClassifier(trees, max_depth=depth, n_jobs=threads, random_state=0)
    return lambda: Fitted(_chances(model.fit(job.rows.host, job.y)), len(model.estimators_))


def intelex_forest(job: Job, trees: int, depth: int) -> Call:
    model = require("sklearnex.ensemble").RandomForestClassifier(
        trees, max_depth=depth, max_bins=BINS, n_jobs=job.rows.setting.threads, random_state=0
    )
    # Reading `estimators_` would convert every tree, on the clock.
    return lambda: Fitted(_chances(model.fit(job.rows.host, job.y)), trees)


def sklearn_boosting(job: Job, trees: int, depth: int, quantile: float | None = None) -> Call:
    settings = {
        "max_iter": trees,
        "max_depth": depth,
        "max_leaf_nodes": None,
        "min_samples_leaf": 1,
        "l2_regularization": PENALTY,
        "early_stopping": False,
    }
    if _classes(job.y):
        model = ensemble.HistGradientBoostingClassifier(**settings)
        predict = _chances(model)
    else:
        loss = "squared_error" if quantile is None else "quantile"
        model = ensemble.HistGradientBoostingRegressor(loss, quantile=quantile, **settings)
        predict = model.predict

    def call() -> Fitted:
        return Fitted(predict, model.fit(job.rows.host, job.y).n_iter_)

    return call


def xgboost_model(y: Any, trees: int, depth: int, threads: int, device: str = "cpu") -> Any:
    library = require("xgboost")
    if device != "cpu" and not library.build_info()["USE_CUDA"]:
        raise NotRun("this XGBoost is built without CUDA")
    return (library.XGBClassifier if _classes(y) else library.XGBRegressor)(
        n_estimators=trees,
        max_depth=depth,
        learning_rate=LEARNING_RATE,
        reg_lambda=PENALTY,
        min_child_weight=1e-3,
        max_bin=BINS,
        enable_categorical=True,
        n_jobs=threads,
        device=device,
    )


def xgboost(job: Job, trees: int, depth: int, device: str = "cpu") -> Call:
    model = xgboost_model(job.y, trees, depth, job.rows.setting.threads, device)
    data = (job.rows.host, job.y) if device == "cpu" else job.cupy
    predict = _chances(model) if _classes(job.y) else model.predict
    return lambda: Fitted(predict, model.fit(*data).get_booster().num_boosted_rounds())


def lightgbm_model(trees: int, depth: int, threads: int) -> Any:
    """The classifier with scikit-learn's interface, for a search."""
    return require("lightgbm").LGBMClassifier(
        n_estimators=trees,
        max_depth=depth,
        num_leaves=2**depth,
        learning_rate=LEARNING_RATE,
        reg_lambda=PENALTY,
        min_child_samples=1,
        max_bin=BINS,
        n_jobs=threads,
        verbose=-1,
    )


def lightgbm(job: Job, trees: int, depth: int, quantised: bool = False, leaves: int = 0) -> Call:
    library, X, classes = require("lightgbm"), job.rows.host, _classes(job.y)
    settings = {
        "objective": {0: "regression", 2: "binary"}.get(classes, "multiclass"),
        "num_class": classes if classes > 2 else 1,
        "use_quantized_grad": quantised,
        "num_grad_quant_bins": _GRADIENT_BINS,
        "max_depth": depth,
        "num_leaves": leaves or 2**depth,
        "learning_rate": LEARNING_RATE,
        "lambda_l2": PENALTY,
        "min_data_in_leaf": 1,
        "max_bin": BINS,
        "num_threads": job.rows.setting.threads,
        "verbose": -1,
    }

    def call() -> Fitted:
        booster = library.train(settings, library.Dataset(X, job.y), trees)
        return Fitted(booster.predict, booster.current_iteration())

    return call


def cuml_forest(job: Job, trees: int, depth: int) -> Call:
    X, y = job.cupy
    kind, labels = require("cuml.ensemble").RandomForestClassifier, y.astype(np.int32)

    def call() -> Fitted:
        model = kind(n_estimators=trees, max_depth=depth, n_bins=BINS, random_state=0)
        return Fitted(_chances(model.fit(X, labels)), trees)

    return call


def cupy_boosting(job: Job, trees: int, depth: int) -> Call:
    cupy, (X, y) = job.rows.setting.cupy(), job.cupy
    return lambda: plain_boosting(cupy, X, y, trees, depth)


def plain_boosting(xp: Any, X: Any, y: Any, trees: int, depth: int) -> Fitted:
    """Histograms by `bincount`, a level at a time. `xp` is CuPy or NumPy."""
    count, width = X.shape
    sample = xp.sort(X[:: max(count // 200_000, 1)], axis=0)
    cuts = sample[xp.arange(1, BINS) * len(sample) // BINS].T.copy()
    bins = xp.stack([xp.searchsorted(c, X[:, j]).astype(np.uint8) for j, c in enumerate(cuts)])
    share, each = float(y.mean()), xp.arange(count)
    base = float(np.log(share / (1 - share)))
    margins, grown = xp.full(count, base, X.dtype), []
    for _ in range(trees):
        chances = 1 / (1 + xp.exp(-margins))
        pairs, nodes, levels = (y - chances, chances * (1 - chances)), xp.zeros(count, np.int32), []
        for level in range(depth):
            size, offsets = BINS << level, nodes * BINS
            sums = [[xp.bincount(offsets + own, part, size) for own in bins] for part in pairs]
            g, h = (xp.stack(s).reshape(width, -1, BINS).cumsum(axis=2) for s in sums)
            right_g, right_h = g[..., -1:] - g, h[..., -1:] - h
            gains = g * g / (h + PENALTY) + right_g * right_g / (right_h + PENALTY)
            best = gains[..., :-1].transpose(1, 0, 2).reshape(1 << level, -1).argmax(axis=1)
            features, last_left = best // (BINS - 1), best % (BINS - 1)
            nodes = 2 * nodes + (bins[features[nodes], each] > last_left[nodes])
            levels.append((to_host(features), to_host(cuts[features, last_left])))
        g, h = (xp.bincount(nodes, part, 1 << depth) for part in pairs)
        leaves = (LEARNING_RATE * g / (h + PENALTY)).astype(X.dtype)
        margins += leaves[nodes]
        grown.append((levels, to_host(leaves)))

    def predict(rows: Array) -> Array:
        total = np.full(len(rows), base)
        for levels, leaves in grown:
            at = np.zeros(len(rows), np.intp)
            for features, thresholds in levels:
                at = 2 * at + (rows[np.arange(len(rows)), features[at]] > thresholds[at])
            total += leaves[at]
        return 1 / (1 + np.exp(-total))

    return Fitted(predict, len(grown))
