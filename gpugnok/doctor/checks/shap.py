"""The SHAP values of small trees, and of a tree whose paths outgrow shared memory."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from gpugnok.arrays import Array
from gpugnok.config import config_context
from gpugnok.doctor.parity import Verdict, difference
from gpugnok.estimators.boosting import GradientBoostingClassifier
from gpugnok.estimators.forests import DecisionTreeClassifier

_ROWS, _CHAIN = 150, 40
# Both sides work in float64, with different points and in different orders.
_TOLERANCE = 1e-12


def _boosting() -> tuple[Any, Array]:
    X = np.random.default_rng(0).normal(size=(_ROWS, 5)).astype(np.float32)
    X[:, 2] = np.arange(_ROWS) % 7
    y = np.digitize(X[:, 0] + X[:, 1] * X[:, 4] + X[:, 2] % 3, [0, 2])
    X[::7, 0] = np.nan
    model = GradientBoostingClassifier(n_estimators=2, min_samples_leaf=3, device="cpu")
    return model.set_params(categorical_features=[2]).fit(X, y), X


def _chain() -> tuple[Any, Array]:
    """Each split sets one row apart, by a column of its own."""
    X = np.eye(3 * _CHAIN, _CHAIN, dtype=np.float32)
    return DecisionTreeClassifier(device="cpu").fit(X, X.any(axis=1)), X[:50] + X[3:53]


def _check(name: str, device: str) -> Iterator[Verdict]:
    model, X = _MODELS[name]()
    with config_context(on_fault="raise"):
        found, expected = (
            model.set_params(device=where).explain(X).values for where in (device, "cpu")
        )
    yield name, difference(found, expected, _TOLERANCE)


_MODELS = {"SHAP values of boosting": _boosting, "SHAP values of long paths": _chain}
CHECKS = [partial(_check, name) for name in _MODELS]
