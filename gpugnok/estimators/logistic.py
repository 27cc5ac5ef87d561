"""`gpugnok.LogisticRegression`."""

from typing import Any, Self

import numpy as np
from scipy.linalg import LinAlgWarning
from sklearn.exceptions import ConvergenceWarning

from gpugnok.algos.linear import logistic
from gpugnok.algos.linear.log_loss import LogisticProblem
from gpugnok.arrays import Array
from gpugnok.data.encoding.learning import Recipe
from gpugnok.engine.partitions import Partitions
from gpugnok.errors import warn
from gpugnok.estimators.registry import (
    CLASSIFICATION,
    SqlType,
)
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.predicting import Classifier, taken
from gpugnok.estimators.shared.supervised import check_shapes, linear_recipe, linear_scores
from gpugnok.ops.base import RowBuffer


class LogisticRegression(Classifier):
    """Logistic regression with an L2 penalty; multinomial past two classes. No scaling is needed.

    Parameters
    ----------
    C : float
        The inverse of the penalty's strength, as in scikit-learn. Infinity means no penalty.
    fit_intercept : bool
    class_weight : None, "balanced" or a mapping from label to weight
    max_iter : int
    tol : float
        Stop when the Newton decrement is at most this: the mean loss is then within about tol² / 2
        of its minimum, whatever the columns' units.
    warm_start : bool
        Start a further `fit` from the last one's coefficients.
    partitions, device, verbose
        As for `KMeans`.

    Attributes
    ----------
    classes_, coef_, intercept_, n_iter_, n_features_in_, feature_names_in_
        As in scikit-learn.
    report_
    """

    _algorithm = "logistic_regression"
    _sql = SqlType(
        ("logistic_regression", "multinomial_logistic_regression"),
        CLASSIFICATION,
        standardize=True,
        weights="coefficients",
    )
    _stored = ("classes_", "coef_", "intercept_", "n_iter_", "_origin")

    coef_: Array
    intercept_: Array

    def __init__(
        self,
        *,
        C: float = 1.0,
        fit_intercept: bool = True,
        class_weight: Any = None,
        max_iter: int = 100,
        tol: float = 1e-4,
        warm_start: bool = False,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
    ) -> None:
        self.C = C
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.max_iter = max_iter
        self.tol = tol
        self.warm_start = warm_start
        self.partitions = partitions
        self.device = device
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """`X` is an array, a frame or a `Dataset`. Labels are numbers, text or booleans."""
        penalty = 1 / parameters.positive("C", self.C)
        intercept = parameters.flag("fit_intercept", self.fit_intercept)
        max_iter = parameters.count("max_iter", self.max_iter)
        tol = parameters.non_negative("tol", self.tol)
        warm = parameters.flag("warm_start", self.warm_start) and hasattr(self, "coef_")

        with self._training(X, sample_weight, y, resume=warm) as run:
            table, (classes, weights, totals) = run.table, self._weigh_classes(run.targets, warm)
            zero, factors = table.rules[:, 1], table.rules[:, 2]
            start = None
            if warm:
                start = self.coef_ / factors, self.intercept_ + self.coef_ @ zero
            problem = LogisticProblem(penalty, intercept, weights, totals)
            fit = logistic.logistic_regression(
                run.rows, run.columns, problem, start, max_iter=max_iter, tol=tol
            )
            report = run.rows.report(fit.history)

        _warn_of(fit, table.width, max_iter)
        coef = fit.coefficients * factors
        self._adopt(
            table,
            classes_=classes,
            coef_=coef,
            intercept_=fit.intercepts - coef @ zero,
            n_iter_=np.array([len(fit.history.loss)], np.int32),
            _origin=run.columns.mean / factors + zero,
            report_=report,
        )
        return self

    def decision_function(self, X: Any) -> Any:
        """Each class's score; of two classes, only the second's."""
        return self._final(X, taken)

    def _recipe(self) -> Recipe:
        return linear_recipe(self.fit_intercept, penalised=np.inf != self.C)

    def _raw_scores(self, rows: Partitions) -> RowBuffer:
        return linear_scores(self, rows, flat=len(self.classes_) == 2)

    def _check_restored(self) -> None:
        check_shapes(self)
        (classes,) = self.classes_.shape
        if classes < 2 or self.intercept_.shape != (1 if classes == 2 else classes,):
            raise ValueError("classes_ does not fit coef_")


def _warn_of(fit: logistic.LogisticFit, width: int, max_iter: int) -> None:
    if fit.separable:
        warn(
            "the classes are separable, at least in part, so without a penalty no best "
            "coefficients exist and these are arbitrarily large; set a finite C",
            ConvergenceWarning,
        )
    elif not fit.history.converged:
        stuck = len(fit.history.loss) < max_iter
        remedy = "rounding hides any better point; use float64" if stuck else "raise max_iter"
        warn(f"no convergence in {len(fit.history.loss)} iterations: {remedy}", ConvergenceWarning)
    if fit.rank < width:
        warn(
            f"the {width} features have rank {fit.rank}, so without a penalty the coefficients "
            "are not unique; set a finite C",
            LinAlgWarning,
        )
