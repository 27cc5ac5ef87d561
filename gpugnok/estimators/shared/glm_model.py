"""What logistic regression shares with the other generalised linear models."""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import LinAlgWarning
from sklearn.exceptions import ConvergenceWarning

from gpugnok.algos.linear.glm import GlmFit, fit_glm
from gpugnok.algos.linear.objective import NullModel, Problem
from gpugnok.algos.linear.small_solves import blas_threads_for
from gpugnok.arrays import Array
from gpugnok.errors import InputError, warn
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.base import Training


class Settings(NamedTuple):
    """The parameters that all these models have, checked."""

    l1_ratio: float
    intercept: bool
    max_iter: int
    tol: float
    #: Whether there is an earlier fit to start from.
    warm: bool

    @classmethod
    def of(cls, model: Any, solvers: tuple[str, ...], l1_ratio: Any) -> "Settings":
        if not isinstance(model.solver, str) or model.solver not in solvers:
            raise InputError(f"solver must be one of {', '.join(solvers)}, not {model.solver!r}")
        if parameters.non_negative("l1_ratio", l1_ratio) > 1:
            raise InputError(f"l1_ratio must be from 0 to 1, not {l1_ratio!r}")
        return cls(
            float(l1_ratio),
            parameters.flag("fit_intercept", model.fit_intercept),
            parameters.count("max_iter", model.max_iter),
            parameters.non_negative("tol", model.tol),
            parameters.flag("warm_start", model.warm_start) and hasattr(model, "coef_"),
        )


class Solution(NamedTuple):
    """In the source columns' units, with a row for each score."""

    coef: Array
    intercept: Array
    #: At a dispersion of 1: those of the coefficients, and then the intercept's. They may be NaN.
    std_errors: Array
    origin: Array
    mean: Array
    fit: GlmFit


def solve(model: Any, run: Training, null: NullModel, alpha: float, settings: Settings) -> Solution:
    zero, factors = run.table.rules[:, 1], run.table.rules[:, 2]
    start = None
    if settings.warm:
        coef = np.atleast_2d(model.coef_)
        start = coef / factors, model.intercept_ + coef @ zero
    problem = Problem(null, settings.intercept, alpha, settings.l1_ratio)
    with blas_threads_for(len(null.scores) * run.table.width):
        fit = fit_glm(
            *(run.rows, run.columns, problem, start),
            max_iter=settings.max_iter,
            tol=settings.tol,
            inference=not run.trial,
        )
    coef = fit.coefficients * factors
    errors = np.full((len(coef), len(zero) + 1), np.nan)
    if fit.inference is not None:
        to_source = np.diag(np.append(factors, 1.0))
        to_source[-1, :-1] = -factors * zero
        errors = np.sqrt(((to_source @ fit.inference.covariances) * to_source).sum(axis=2))
    origin, mean = (point / factors + zero for point in (fit.origin, run.columns.mean))
    return Solution(coef, fit.intercepts - coef @ zero, errors, origin, mean, fit)


def warn_of(fit: GlmFit, run: Training, max_iter: int, separation: str, remedy: str) -> None:
    """`remedy` says how to set a penalty, in the model's own parameters."""
    if fit.separable:
        warn(
            f"{separation}, so without a penalty no best coefficients exist and these are "
            f"arbitrarily large; {remedy}",
            ConvergenceWarning,
        )
    elif fit.unresolved is not None:
        warn(
            f"no convergence: {run.table.title(fit.unresolved)} has values so far from its others "
            "that rounding hides the optimum; clip or drop them",
            ConvergenceWarning,
        )
    elif not fit.history.converged:
        stuck = len(fit.history.loss) < max_iter
        advice = "rounding hides any better point; use float64" if stuck else "raise max_iter"
        warn(f"no convergence in {len(fit.history.loss)} iterations: {advice}", ConvergenceWarning)
    if fit.rank < run.table.width:
        warn(
            f"the {run.table.width} features have rank {fit.rank}, so without a penalty the "
            f"coefficients are not unique; {remedy}",
            LinAlgWarning,
        )
