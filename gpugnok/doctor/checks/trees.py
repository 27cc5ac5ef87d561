"""Small trees of each kind. A wrong sum in any histogram would change a split or a leaf."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpugnok.config import config_context
from gpugnok.doctor.parity import Verdict, difference
from gpugnok.estimators.boosting import GradientBoostingClassifier, GradientBoostingRegressor
from gpugnok.estimators.forests import RandomForestClassifier, RandomForestRegressor

_ROWS, _WIDTH = 2300, 25


class _Fit(NamedTuple):
    estimator: Any
    settings: dict[str, Any]
    target: str
    tolerance: float = 0.0
    #: A limit makes the rows pass through the device in pieces.
    memory_limit: int | None = None
    offset: bool = False
    #: A fitted attribute to compare, beside the predictions.
    attribute: str | None = None


_FITS = {
    "forest": _Fit(RandomForestClassifier, {"max_depth": 6}, "classes"),
    "forest with an outlier": _Fit(RandomForestRegressor, {"max_depth": 2}, "outlier"),
    "quantile boosting": _Fit(
        GradientBoostingRegressor, {"loss": "quantile", "quantile": 0.7, "max_depth": 4}, "numbers"
    ),
    "best-first forest by entropy": _Fit(
        RandomForestClassifier,
        {"max_leaf_nodes": 7, "criterion": "entropy", "min_impurity_decrease": 1e-3},
        "classes",
    ),
    "constrained boosting": _Fit(
        GradientBoostingRegressor,
        {
            "max_depth": 4,
            "monotonic_cst": {0: 1, 1: -1},
            "interaction_cst": [[0, 1, 2], [0, 5]],
            "min_child_weight": 50,
        },
        "numbers",
    ),
    "out-of-bag forest": _Fit(
        RandomForestRegressor,
        {"n_estimators": 8, "max_depth": 1, "max_samples": 0.1, "oob_score": True},
        "numbers",
        attribute="oob_prediction_",
    ),
    "Huber boosting with offsets": _Fit(
        GradientBoostingRegressor, {"loss": "huber", "max_depth": 2}, "numbers", offset=True
    ),
    # Each side has its own exponential, so float32 gradients may differ in their last digit.
    "Tweedie boosting that watches a metric": _Fit(
        GradientBoostingRegressor,
        {"loss": "tweedie", "max_depth": 2, "early_stopping": True, "scoring": "r2"},
        "amounts",
        1e-5,
        offset=True,
        attribute="validation_score_",
    ),
    "streamed softmax": _Fit(
        GradientBoostingClassifier, {"max_depth": 2}, "classes", 1e-5, 650_000
    ),
}


def _check(name: str, device: str) -> Iterator[Verdict]:
    generator, fit = np.random.default_rng(0), _FITS[name]
    X = generator.normal(size=(_ROWS, _WIDTH)).astype(np.float32)
    X[:, 2] = generator.integers(0, 12, _ROWS)
    X[:, 3:9] = np.eye(6)[generator.integers(0, 6, _ROWS)]  # these are bundled
    y = X[:, 0] + X[:, 1] * X[:, -1] + X[:, 2] % 3 + 2 * X[:, 5] + generator.normal(0, 0.3, _ROWS)
    X[::7, 0] = np.nan
    weights = generator.choice([0, 0.5, 1, 3], _ROWS)
    outlier = np.where(np.arange(_ROWS) == weights.argmax(), 1e12, y)
    targets = {"numbers": y, "classes": np.digitize(y, [0, 2]), "outlier": outlier}
    target = {**targets, "amounts": np.maximum(y, 0)}[fit.target]
    offset = {"offset": X[:, 1] / 4} if fit.offset else {}

    if fit.memory_limit:  # longer and narrower, so that the row buffers do not fit either
        X, target, weights = np.tile(X[:, :3], (5, 1)), np.tile(target, 5), np.tile(weights, 5)

    # With so few bins the first levels have histograms, and the last have entries.
    settings = {"n_estimators": 2, "max_bins": 31, "categorical_features": [2], **fit.settings}
    results = []
    for where, limit in ((device, fit.memory_limit), ("cpu", None)):
        model = fit.estimator(**settings, device=where, partitions="auto", random_state=0)
        with config_context(on_fault="raise", memory_limit=limit):
            model.fit(X, target, weights, **offset)
            predicted = getattr(model, "predict_proba", model.predict)(X, **offset)
        results.append(np.append(predicted, getattr(model, fit.attribute) if fit.attribute else []))
    yield name, difference(results[0], results[1], fit.tolerance)


CHECKS = [partial(_check, name) for name in _FITS]
