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

#: Boosting's settings, the same in every library.
LEARNING_RATE, PENALTY, BINS = 0.1, 1.0, 255


class Fitted(NamedTuple):
    #: From rows on the host to predictions, or to the chance of the second class.
    predict: Callable[[Array], Any]
    trees: int
    traffic: dict[str, int] | None = None


def _chances(model: Any) -> Callable[[Array], Any]:
    return lambda X: to_host(model.predict_proba(X))[:, 1]


def sklearn_tree(job: Job, _: int, depth: int) -> Call:
    model = tree.DecisionTreeClassifier(max_depth=depth, random_state=0)
    return lambda: Fitted(_chances(model.fit(job.rows.host, job.y)), 1)


def sklearn_forest(job: Job, trees: int, depth: int) -> Call:
    threads = job.rows.setting.threads
    model = ensemble.RandomForestClassifier(trees, max_depth=depth, n_jobs=threads, random_state=0)
    return lambda: Fitted(_chances(model.fit(job.rows.host, job.y)), len(model.estimators_))


def sklearn_boosting(job: Job, trees: int, depth: int, quantile: float | None = None) -> Call:
    settings = {
        "max_iter": trees,
        "max_depth": depth,
        "max_leaf_nodes": None,
        "min_samples_leaf": 1,
        "l2_regularization": PENALTY,
        "early_stopping": False,
    }
    if quantile is None:
        model = ensemble.HistGradientBoostingClassifier(**settings)
    else:
        model = ensemble.HistGradientBoostingRegressor("quantile", quantile=quantile, **settings)
    predict = model.predict if quantile else _chances(model)

    def call() -> Fitted:
        return Fitted(predict, model.fit(job.rows.host, job.y).n_iter_)

    return call


def xgboost(job: Job, trees: int, depth: int, device: str = "cpu") -> Call:
    library = require("xgboost")
    if device != "cpu" and not library.build_info()["USE_CUDA"]:
        raise NotRun("this XGBoost is built without CUDA")
    data = (job.rows.host, job.y) if device == "cpu" else job.cupy
    model = library.XGBClassifier(
        n_estimators=trees,
        max_depth=depth,
        learning_rate=LEARNING_RATE,
        reg_lambda=PENALTY,
        min_child_weight=1e-3,
        max_bin=BINS,
        n_jobs=job.rows.setting.threads,
        device=device,
    )
    return lambda: Fitted(_chances(model.fit(*data)), model.get_booster().num_boosted_rounds())


def lightgbm(job: Job, trees: int, depth: int) -> Call:
    library, X = require("lightgbm"), job.rows.host
    settings = {
        "objective": "binary",
        "max_depth": depth,
        "num_leaves": 2**depth,
        "learning_rate": LEARNING_RATE,
        "lambda_l2": PENALTY,
        "min_data_in_leaf": 1,
        "max_bin": BINS,
        "num_threads": job.rows.setting.threads,
        "verbose": -1,
    }

    def call() -> Fitted:
        booster = library.train(settings, library.Dataset(X, job.y), trees)
        return Fitted(booster.predict, booster.num_trees())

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
