"""Linear regression, logistic regression and PCA in other libraries.

Every fit ends with its result on the host, under scikit-learn's names. The plain versions take
`xp`, which is CuPy or NumPy.
"""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import optimize
from sklearn.linear_model import LogisticRegression

from bench.linear_fits import Job
from bench.rows import to_host
from bench.setting import require
from bench.spec import Call
from gpugnok.arrays import Array

# The values in one chunk: enough to fill a card, and few enough for sums in float32.
_CHUNK_CELLS = 1 << 25


def _chunks(X: Any) -> Iterator[slice]:
    step = max(_CHUNK_CELLS // X.shape[1], 1)
    return (slice(top, top + step) for top in range(0, len(X), step))


def _moments(xp: Any, X: Any, y: Any = None) -> tuple[Array, Array]:
    """Means and the centred Gram matrix. The first rows give a shift, so one pass is enough."""
    shift, size = X[:1024].mean(axis=0), X.shape[1] + (y is not None)
    sums, gram = xp.zeros(size), xp.zeros((size, size))
    width = X.shape[1]
    for chunk in _chunks(X):
        z = X[chunk] - shift
        # A product sums columns far quicker than a reduction down a row-major array does.
        sums[:width] += xp.ones(len(z), z.dtype) @ z
        gram[:width, :width] += z.T @ z
        if y is not None:
            sums[width] += y[chunk].sum(dtype=float)
            gram[:width, width] += y[chunk] @ z
    mean = to_host(sums) / len(X)
    centred = to_host(gram) - len(X) * np.outer(mean, mean)
    mean[:width] += to_host(shift)
    return mean, centred


def plain_linear(xp: Any, X: Any, y: Any) -> Any:
    mean, gram = _moments(xp, X, y)
    coef = np.linalg.solve(gram[:-1, :-1], gram[:-1, -1])
    return SimpleNamespace(coef_=coef, intercept_=mean[-1] - coef @ mean[:-1])


def plain_pca(xp: Any, X: Any, *, n_components: int) -> Any:
    return _components(*np.linalg.eigh(_moments(xp, X)[1] / (len(X) - 1)), n_components)


def _components(variances: Array, vectors: Array, count: int) -> Any:
    order = np.argsort(-variances)[:count]
    return SimpleNamespace(explained_variance_=variances[order], components_=vectors.T[order])


def plain_logistic(xp: Any, X: Any, y: Any, *, C: float) -> Any:
    """L-BFGS, stopped as scikit-learn stops it. `y` holds the classes' numbers."""
    (n, width), classes = X.shape, int(y.max()) + 1
    scored = 1 if classes == 2 else classes
    numbers = xp.arange(classes - scored, classes, dtype=X.dtype)[:, None]

    def objective(flat: Array) -> tuple[float, Array]:
        unknowns = flat.reshape(scored, width + 1)
        coef, intercepts = (xp.asarray(part, X.dtype) for part in np.hsplit(unknowns, [width]))
        loss, gradient = xp.zeros(()), xp.zeros(unknowns.shape)
        for chunk in _chunks(X):
            scores, own = coef @ X[chunk].T + intercepts, y[chunk] == numbers
            if scored == 1:
                normaliser = xp.logaddexp(scores[0], 0)
            else:
                top = scores.max(axis=0)
                normaliser = top + xp.log(xp.exp(scores - top).sum(axis=0))
            loss += normaliser.sum(dtype=float) - (scores * own).sum(dtype=float)
            residuals = xp.exp(scores - normaliser) - own
            gradient[:, :width] += residuals @ X[chunk]
            gradient[:, width] += residuals.sum(axis=1)
        pull = unknowns / C * (np.arange(width + 1) < width)
        return (float(loss) + np.vdot(pull, unknowns) / 2) / n, (
            to_host(gradient) + pull
        ).ravel() / n

    start, options = np.zeros(scored * (width + 1)), {"gtol": 1e-4, "ftol": 1e-14}
    found = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options=options)
    unknowns = found.x.reshape(scored, width + 1)
    return SimpleNamespace(coef_=unknowns[:, :-1], intercept_=unknowns[:, -1])


def in_cupy(fit: Callable[..., Any], job: Job, **settings: Any) -> Call:
    return partial(fit, job.rows.setting.cupy(), *job.cupy, **settings)


def sklearn_penalty(C: float) -> dict[str, Any]:
    """`C` for scikit-learn's logistic regression, which takes its inverse from 1.10 on."""
    return {"alpha": 1 / C} if hasattr(LogisticRegression(), "alpha") else {"C": C}


def sklearn(path: str, job: Job, **settings: Any) -> Call:
    module, name = path.split(".")
    kind, X, y = getattr(import_module(f"sklearn.{module}"), name), job.rows.host, job.y
    return lambda: kind(**settings).fit(X, y)


def cuml(name: str, attributes: tuple[str, ...], job: Job, **settings: Any) -> Call:
    job.rows.setting.cupy()
    kind, data = getattr(require("cuml"), name), job.cupy

    def call() -> Any:
        model = kind(output_type="cupy", **settings).fit(*data)
        return SimpleNamespace(**{a: to_host(getattr(model, a)) for a in attributes})

    return call


def _flashlib(name: str, job: Job) -> tuple[Any, list[Any]]:
    job.rows.setting.cupy()
    function = getattr(require(f"flashlib.primitives.{name}"), f"flash_{name}")
    return function, list(map(require("torch").from_dlpack, job.cupy))


def flashlib_linear(job: Job) -> Call:
    """It fits no intercept, so it is given centred rows."""
    fit, (X, y) = _flashlib("linear_regression", job)

    def call() -> Any:
        x_mean, y_mean = X.mean(0), y.mean()
        coef = fit(X - x_mean, y - y_mean)
        intercept = float(y_mean - coef @ x_mean)
        return SimpleNamespace(coef_=coef.cpu().numpy(), intercept_=intercept)

    return call


def flashlib_logistic(job: Job, *, C: float) -> Call:
    fit, (X, y) = _flashlib("logistic_regression", job)

    def call() -> Any:
        coef, intercept = (part.cpu().numpy() for part in fit(X, y, C=C))
        return SimpleNamespace(coef_=coef[None], intercept_=intercept)

    return call


def flashlib_pca(job: Job, *, n_components: int) -> Call:
    """It expects centred rows."""
    fit, (X,) = _flashlib("pca", job)

    def call() -> Any:
        variances, vectors = (part.cpu().numpy() for part in fit(X - X.mean(0), n_components))
        return _components(variances, vectors, n_components)

    return call
