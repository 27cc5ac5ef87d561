"""`gpugnok.LogisticRegression`."""

from typing import Any, Self

import numpy as np
import pyarrow as pa
from sklearn.utils.validation import check_is_fitted

from gpugnok.algos.linear.objective import NullModel
from gpugnok.arrays import Array
from gpugnok.data.encoding.learning import Recipe
from gpugnok.engine.partitions import Partitions
from gpugnok.errors import InputError, ParameterWarning, warn
from gpugnok.estimators.inspection.linear import LinearInspection
from gpugnok.estimators.registry import SqlType
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.glm_model import Settings, solve, warn_of
from gpugnok.estimators.shared.predicting import Classifier, taken
from gpugnok.estimators.shared.summary_table import linear_summary
from gpugnok.estimators.shared.supervised import check_shapes, linear_recipe, linear_scores
from gpugnok.estimators.shared.tasks import CLASSIFICATION
from gpugnok.ops.base import RowBuffer

_SOLVERS = ("lbfgs", "newton-cg", "newton-cholesky", "sag", "saga", "liblinear")
_L1_RATIOS = {"l2": 0.0, "l1": 1.0}


class LogisticRegression(Classifier, LinearInspection):
    """Logistic regression with an elastic-net penalty, multinomial for more than two classes.

    The optimiser is a preconditioned L-BFGS. Columns need no scaling for it to converge, though the
    penalty still depends on their units.

    Parameters
    ----------
    C : float, default=1.0
        The inverse of the strength of the penalty, as in scikit-learn. Smaller values penalise
        more, and `numpy.inf` means no penalty.
    l1_ratio : float, default=0.0
        The share of the penalty that is L1, from 0 to 1; the rest is L2. Above 0, coefficients can
        be exactly zero.
    fit_intercept : bool, default=True
        Whether to fit an intercept. It is not penalised.
    class_weight : dict, "balanced" or None, default=None
        A weight for each class label, which multiplies `sample_weight`. "balanced" gives every
        class the same total weight. None, or a label that is left out, means a weight of 1.
    solver : str, default="lbfgs"
        Any of scikit-learn's. It has no effect, as they all have one optimum. "liblinear" would
        penalise the intercept, and fit each class against the rest, so it needs
        `fit_intercept=False` and two classes.
    max_iter : int, default=100
        The maximum number of iterations.
    tol : float, default=1e-4
        The fit stops when the Newton decrement is at most this. The mean loss is then within about
        tol² / 2 of its minimum, whatever the columns' units.
    warm_start : bool, default=False
        Whether a further `fit` starts from the coefficients of the last one. The classes must be
        the same.
    random_state : int, RandomState instance or None, default=None
        Accepted for scikit-learn's sake. The fit draws nothing.
    n_jobs : int or None, default=None
        The CPU threads of a fit. None or a negative number takes the `threads` setting, which by
        default is all cores.
    partitions : int or "auto", default=1
        How many pieces the rows are split into; "auto" is one for each GPU. A fit uses at most this
        many devices. The number does not change the model.
    device : str, default="auto"
        Where to run. "auto" takes the GPUs if there are any, and otherwise the CPU. The other
        values are "cpu", "cuda", a list of GPUs such as "cuda:0,2", and "emulated" or "emulated:N",
        which run the CUDA kernels slowly on the CPU, for tests.
    verbose : bool or int, default=False
        Whether to draw a progress bar on standard error.
    penalty : {"auto", "l2", "l1", "elasticnet"} or None, default="auto"
        The older way to choose the penalty. "l2" and "l1" take the place of `l1_ratio`, and None
        that of `C=numpy.inf`. "auto" and "elasticnet" leave it to those two.
    dual : bool, default=False
        It has no effect, as the dual problem has the same optimum.
    intercept_scaling : float, default=1
        Accepted for scikit-learn's sake, and unused: the intercept is never penalised.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels, sorted.
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        The coefficients. With two classes there is one row, for the log-odds of `classes_[1]`.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercepts; zeros if `fit_intercept` is false.
    n_iter_ : ndarray of shape (1,)
        The number of iterations that were run.
    n_features_in_ : int
        The number of columns seen in `fit`, before any encoding.
    feature_names_in_ : ndarray of shape (n_features,)
        The columns' names. Present only if the training rows had names.
    encoded_features_ : list of str
        A name for each column that the model works on: "x" for a number, or "x=level" for the
        indicator of a category.
    report_ : Report
        Where the fit ran and what it cost. Print it, or call its `to_dict`.

    Examples
    --------
    >>> import numpy as np
    >>> import gpugnok as gg
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> y = np.where(X[:, 0] > X[:, 1], "yes", "no")
    >>> model = gg.LogisticRegression().fit(X, y)
    >>> model.predict([[2.0, 0.0], [0.0, 2.0]]).tolist()
    ['yes', 'no']
    >>> model.predict_proba([[2.0, 0.0]]).round(2)
    array([[0., 1.]])
    """

    _algorithm = "logistic_regression"
    _sql = SqlType(
        ("logistic_regression", "multinomial_logistic_regression"),
        CLASSIFICATION,
        standardize=True,
        weights="coefficients",
    )
    _stored = (
        "classes_",
        "coef_",
        "intercept_",
        "n_iter_",
        "_origin",
        "_std_errors",
        "_training_mean",
    )

    coef_: Array
    intercept_: Array
    #: A row for each of `coef_`, with the intercept's last. Earlier releases stored none.
    _std_errors: Array | None = None

    def __init__(
        self,
        *,
        C: float = 1.0,
        l1_ratio: float | None = 0.0,
        fit_intercept: bool = True,
        class_weight: Any = None,
        solver: str = "lbfgs",
        max_iter: int = 100,
        tol: float = 1e-4,
        warm_start: bool = False,
        random_state: Any = None,
        n_jobs: int | None = None,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
        penalty: str | None = "auto",
        dual: bool = False,
        intercept_scaling: float = 1,
    ) -> None:
        self.C = C
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.solver = solver
        self.max_iter = max_iter
        self.tol = tol
        self.warm_start = warm_start
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.partitions = partitions
        self.device = device
        self.verbose = verbose
        self.penalty = penalty
        self.dual = dual
        self.intercept_scaling = intercept_scaling

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the coefficients.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Training rows, of shape (n_samples, n_features), on the host or on a GPU. Numbers must
            be finite. A frame's text and categorical columns are one-hot encoded, and its dates
            count days.
        y : array-like of shape (n_samples,), default=None
            Class labels: numbers, text or booleans, of 2 to 4,096 classes. May be omitted if `X` is
            a `Dataset` with a label.
        sample_weight : array-like of shape (n_samples,), default=None
            A non-negative weight for each row; None weighs all rows equally. A `Dataset` carries
            its own weights.

        Returns
        -------
        self : object
            The fitted estimator.

        Warns
        -----
        ConvergenceWarning
            If the fit does not converge, or the classes are separable and there is no penalty.
        LinAlgWarning
            If the features lack full rank and there is no penalty.
        """
        penalty, settings = self._settings()
        with (
            parameters.threads(self.n_jobs),
            self._training(X, sample_weight, y, resume=settings.warm) as run,
        ):
            classes, weights, totals = self._weigh_classes(run.targets, settings.warm)
            if self.solver == "liblinear" and len(classes) > 2:
                raise InputError(
                    f"solver must not be 'liblinear' for {len(classes):,} classes; use 'lbfgs', "
                    "which is multinomial, or wrap the model in OneVsRestClassifier"
                )
            null = NullModel.of_classes(weights, totals, run.columns.rows)
            found = solve(self, run, null, penalty / null.weight, settings)
            report = run.rows.report(found.fit.history)

        separation = "the classes are separable, at least in part"
        warn_of(found.fit, run, settings.max_iter, separation, "set a finite C")
        self._adopt(
            run.table,
            classes_=classes,
            coef_=found.coef,
            intercept_=found.intercept,
            n_iter_=np.array([len(found.fit.history.loss)], np.int32),
            _std_errors=None if found.fit.inference is None else found.std_errors,
            _origin=found.origin,
            _training_mean=found.mean,
            report_=report,
        )
        return self

    def summary(self, level: float = 0.95) -> pa.Table:
        """Tabulate the coefficients, with Wald tests and confidence intervals.

        Parameters
        ----------
        level : float, default=0.95
            The confidence level of the intervals, between 0 and 1.

        Returns
        -------
        table : pyarrow.Table
            The columns `term`, `coefficient`, `std_error`, `statistic`, `p_value`, `lower` and
            `upper`, after `class` if there are more than two. The intercept's term is "intercept".
            All but the coefficients are null under a penalty, or without a unique optimum.
        """
        check_is_fitted(self)
        errors = self._std_errors
        return linear_summary(
            self,
            None if errors is None else errors[:, :-1],
            None if errors is None else errors[:, -1],
            level,
            intercept=bool(self.fit_intercept),
            key=("class", self.classes_),
        )

    def decision_function(self, X: Any) -> Any:
        """Compute each row's raw scores.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.

        Returns
        -------
        scores : ndarray of shape (n_samples,) or (n_samples, n_classes)
            With two classes, the log-odds of `classes_[1]`. With more, one score for each class,
            whose softmax is the probabilities. For rows on a GPU, it is a CuPy array on that GPU.
        """
        return self._final(X, taken)

    def _settings(self) -> tuple[float, Settings]:
        """With the strength of the penalty."""
        strength = 1 / parameters.positive("C", self.C)
        if self.penalty not in (None, "deprecated"):  # that is scikit-learn's "auto"
            parameters.choice("penalty", self.penalty, ("auto", *_L1_RATIOS, "elasticnet"))
        if self.l1_ratio is None and self.penalty == "elasticnet":
            raise InputError("penalty='elasticnet' needs an l1_ratio from 0 to 1, not None")
        parameters.flag("dual", self.dual)
        parameters.positive("intercept_scaling", self.intercept_scaling)
        settings = Settings.of(self, _SOLVERS, 0.0 if self.l1_ratio is None else self.l1_ratio)
        if self.solver == "liblinear" and settings.intercept:
            raise InputError(
                "solver must not be 'liblinear', which would penalise the intercept; use 'lbfgs', "
                "which here takes every penalty, or fit_intercept=False"
            )
        if self.penalty is None:
            if strength not in (0, 1):
                warn(f"C={self.C!r} has no effect with penalty=None", ParameterWarning)
            return 0.0, settings
        l1_ratio = _L1_RATIOS.get(self.penalty, settings.l1_ratio)
        if settings.l1_ratio not in (0, l1_ratio):
            unused = f"l1_ratio={self.l1_ratio!r} has no effect with penalty={self.penalty!r}"
            warn(f"{unused}; use penalty='elasticnet'", ParameterWarning)
        return strength, settings._replace(l1_ratio=l1_ratio)

    def _recipe(self) -> Recipe:
        penalised = np.inf != self.C and self.penalty is not None
        return linear_recipe(self.fit_intercept, penalised)

    def _raw_scores(self, rows: Partitions) -> RowBuffer:
        return linear_scores(self, rows, flat=len(self.classes_) == 2)

    def _check_restored(self) -> None:
        check_shapes(self)
        (classes,) = self.classes_.shape
        if classes < 2 or self.intercept_.shape != (1 if classes == 2 else classes,):
            raise ValueError("classes_ does not fit coef_")
        if self._std_errors is not None and self._std_errors[:, 1:].shape != self.coef_.shape:
            raise ValueError("the standard errors do not fit coef_")
