"""Rows, models and comparisons for the tests of multi-layer perceptrons."""

import numpy as np
import pytest

import gpugnok as gg

#: Most fits here are cut short on purpose.
UNFINISHED = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(3300, 5))
NUMBERS = np.column_stack([X[:, 0] * X[:, 1] + X[:, 2], np.sin(2 * X[:, 3])])
CLASSES = np.digitize(NUMBERS[:, 0], [-0.5, 0.5])


def classifier(hidden=(7, 6), **settings):
    return gg.MLPClassifier(hidden, **_with_defaults(settings))


def regressor(hidden=(7, 6), **settings):
    return gg.MLPRegressor(hidden, **_with_defaults(settings))


def _with_defaults(settings):
    usual = {"max_iter": 2, "learning_rate_init": 0.01, "random_state": 0, "device": "cpu"}
    return {**usual, **settings}


def vector(model):
    pairs = zip(model.coefs_, model.intercepts_, strict=True)
    return np.concatenate([part.ravel() for pair in pairs for part in pair])


def bits(model):
    return vector(model).tobytes(), model.loss_curve_, model.validation_loss_curve_


def assert_close(model, expected, tolerance):
    np.testing.assert_allclose(vector(model), vector(expected), atol=tolerance, rtol=0)
    for curve in ("loss_curve_", "validation_loss_curve_"):
        np.testing.assert_allclose(getattr(model, curve), getattr(expected, curve), tolerance)


def through_blas(monkeypatch):
    """Send networks of every size down the path of wide ones."""
    monkeypatch.setattr("gpugnok.kernels.mlp.network.fused_kernel", lambda *shape: None)
