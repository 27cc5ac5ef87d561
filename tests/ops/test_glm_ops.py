"""The Tweedie families' pass against scikit-learn's deviance, and its cuBLAS form."""

import numpy as np
import pytest
from sklearn.metrics import mean_tweedie_deviance

from gpugnok.doctor import parity
from gpugnok.doctor.checks import glm
from gpugnok.doctor.parity import Shape
from gpugnok.kernels.linear import logistic
from gpugnok.ops.linear.families import GAUSSIAN, POISSON, Link, tweedie
from tests.support.linear_samples import gap

FAMILIES = [*glm.LOG_FAMILIES, GAUSSIAN, tweedie(1.0, False), tweedie(-1.0, False)]


@pytest.mark.parametrize("family", FAMILIES, ids=str)
@pytest.mark.parametrize(
    ("shape", "offset"),
    [(Shape(1061, 7, 1, "float64", True), True), (Shape(2048, 203, 1, "float32", False), False)],
)
def test_the_cpu_kernel_agrees_with_the_textbook(family, shape, offset):
    (X, w), targets = parity.sample(shape), glm.targets_for(shape, family, offset).astype(float)
    w, y, p = np.ones(len(X)) if w is None else w.astype(float), targets[:, 0], family.power
    model = glm.every_op(shape, family, offset)[0].coefficients
    design = np.column_stack([X.astype(float) - model.origin, np.ones(len(X))])
    score = design @ np.append(-model.lines, model.offsets) + targets[:, 1:].sum(axis=1)
    mean, slope = (np.exp(score),) * 2 if family.link == Link.LOG else (score, 1)
    hessian = slope**2 / mean**p
    if family.link == Link.LOG and 1 <= p <= 2:
        hessian = (2 - p) * mean ** (2 - p) + (p - 1) * y * mean ** (1 - p)

    _, (means,), (pearson, _), (loss, gradient, roots) = glm.results(shape, family, offset, "cpu")
    deviance = w.sum() * mean_tweedie_deviance(y, mean, sample_weight=w, power=p)
    if family == tweedie(0.0, True):  # a positive mean can come no nearer than 0 to a negative y
        deviance -= w @ np.minimum(y, 0) ** 2
    for found, expected in [
        (means, np.exp(score) if family == POISSON else score),
        (pearson, w @ ((y - mean) ** 2 / mean**p)),
        (loss, deviance / 2),
        (gradient[0], w * (mean - y) / mean**p * slope @ design),
        (roots[:, 0], np.sqrt(w * hessian)),
    ]:
        assert gap(found, expected) <= 32 * np.finfo(shape.dtype).eps


def test_the_blas_path_agrees_with_the_cpu_kernel(accelerator, monkeypatch):
    monkeypatch.setattr(logistic, "fused_kernel", lambda *shape: None)
    verdicts = list(glm.check(Shape(1100, 32, 1, "float32", True), [POISSON], True, accelerator))
    assert len(verdicts) == 4 and not any(problem for _, problem in verdicts), verdicts
