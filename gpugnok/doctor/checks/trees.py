"""Small trees of each kind. A wrong sum in any histogram would change a split or a leaf."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import clone

from gpugnok.algos.tree.grower import op_by_op
from gpugnok.config import config_context
from gpugnok.doctor.parity import Verdict, difference
from gpugnok.estimators.boosting import GradientBoostingClassifier, GradientBoostingRegressor
from gpugnok.estimators.forests import RandomForestClassifier

_ROWS, _WIDTH = 2300, 19
# Each side has its own exponential, so float32 gradients may differ in their last digit.
_EXPONENTIAL_TOLERANCE = 1e-5


def _check(name: str, device: str) -> Iterator[Verdict]:
    generator = np.random.default_rng(0)
    X = generator.normal(size=(_ROWS, _WIDTH)).astype(np.float32)
    X[:, 2] = generator.integers(0, 12, _ROWS)
    y = X[:, 0] + X[:, 1] * X[:, -1] + X[:, 2] % 3 + generator.normal(0, 0.3, _ROWS)
    X[::7, 0] = np.nan
    classes, weights = np.digitize(y, [0, 2]), generator.choice([0, 0.5, 1, 3], _ROWS)

    # With so few bins the first levels have full histograms, and the last have sparse ones.
    shared: dict[str, Any] = {"n_estimators": 2, "max_bins": 31, "categorical_features": [2]}
    fits = {
        "forest": (RandomForestClassifier(max_depth=5, **shared), classes, 0.0),
        "quantile boosting": (
            GradientBoostingRegressor(loss="quantile", quantile=0.7, max_depth=4, **shared), y, 0.0
        ),
        "softmax boosting": (
            GradientBoostingClassifier(max_depth=2, **shared), classes, _EXPONENTIAL_TOLERANCE
        ),
    }  # fmt: skip
    (model, target, tolerance), results = fits[name], []
    for where in (device, "cpu"):
        own = clone(model).set_params(device=where, partitions="auto", random_state=0)
        with config_context(on_fault="raise"), op_by_op():
            own.fit(X, target, weights)
            results.append(getattr(own, "predict_proba", own.predict)(X))
    yield name, difference(results[0], results[1], tolerance)


CHECKS = [partial(_check, name) for name in ("forest", "quantile boosting", "softmax boosting")]
