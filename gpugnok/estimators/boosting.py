"""`gpugnok.GradientBoostingClassifier` and `GradientBoostingRegressor`."""

import math
from collections.abc import Iterator
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np

from gpugnok.algos.tree import boosting
from gpugnok.algos.tree.grower import EVERY_ROW
from gpugnok.algos.tree.quantization import power_of_two_under
from gpugnok.arrays import Array
from gpugnok.config import is_count
from gpugnok.draws import derive_key
from gpugnok.errors import InputError, warn
from gpugnok.estimators.registry import SqlType
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.base import Rounds, Training
from gpugnok.estimators.shared.predicting import Finish, taken
from gpugnok.estimators.shared.tasks import CLASSIFICATION, REGRESSION
from gpugnok.estimators.shared.trees import TreeClassifier, TreeModel, TreeRegressor, unit_for
from gpugnok.estimators.shared.validation_rows import ValidationData, validation_rows
from gpugnok.fixedpoint import AccumulatorOverflow
from gpugnok.ops.tree.ensemble import ScaleSums, Trees
from gpugnok.ops.tree.gradients import LossKind, TreeObjective

_REGRESSION_KINDS = {
    "squared_error": LossKind.SQUARED,
    "absolute_error": LossKind.QUANTILE,
    "quantile": LossKind.QUANTILE,
    "poisson": LossKind.POISSON,
}
# A class of no weight still needs finite log-odds.
_LEAST_SHARE = 1e-15
_PATIENCE = 10
_SQL = SqlType(
    ("gradient_boosting",),
    CLASSIFICATION,
    spellings={"max_iters": "n_estimators"},
    weights="importances",
)


class _Boosting(TreeModel):
    _stored = (*TreeModel._stored, "_loss", "n_iter_", "best_iteration_", "validation_loss_")
    _losses: tuple[str, ...]
    #: The loss that the trees were fitted to.
    _loss: str

    loss: str
    learning_rate: float
    n_estimators: int
    l2_regularization: float
    cat_smooth: float
    subsample: float
    early_stopping: bool
    validation_fraction: float
    n_iter_no_change: int
    tol: float
    warm_start: bool

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Build the trees, round by round.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Training rows, of shape (n_samples, n_features), on the host or on a GPU. They may have
            missing values, text and categorical columns.
        y : array-like of shape (n_samples,), default=None
            Class labels (numbers, text or booleans) for a classifier, or numbers for a regressor.
            May be omitted if `X` is a `Dataset` with a label.
        sample_weight : array-like of shape (n_samples,), default=None
            A non-negative weight for each row; None weighs all rows equally. A `Dataset` carries
            its own weights.
        X_val : array-like, DataFrame, Source or Dataset, default=None
            Validation rows for early stopping, used in place of a `validation_fraction` of `X`.
            Requires `early_stopping=True`.
        y_val : array-like, default=None
            The targets of `X_val`. May be omitted if `X_val` is a `Dataset` with a label.
        sample_weight_val : array-like, default=None
            The weights of the rows of `X_val`.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        resume = parameters.flag("warm_start", self.warm_start) and hasattr(self, "_trees")
        schedule = self._schedule(resume)
        stopping, before = schedule.patience is not None, schedule.rounds.start
        left_out = round((1 - parameters.share("subsample", self.subsample, whole=True)) * 2**32)
        cat_smooth = parameters.non_negative("cat_smooth", self.cat_smooth)
        planner = self._planner(
            np.array([left_out], np.uint64) if left_out else EVERY_ROW, cat_smooth
        )
        given = ValidationData(X_val, y_val, sample_weight_val).checked(stopping)
        holding = stopping and not given
        held = parameters.share("validation_fraction", self.validation_fraction) if holding else 0.0

        earlier = self._trees if resume else Trees.none()
        with self._training(X, sample_weight, y, resume=resume) as run:
            objective, fitted = self._objective(run, resume)
            grower = planner(run, objective, resume)
            # Only a seed that repeats may choose: a warm start must hold the same rows out.
            seed = grower.seed if isinstance(self.random_state, Integral) else 0
            key, threshold = derive_key(seed, "held out"), round(held * 2**32)
            objective = replace(objective, held_key=key, held_threshold=threshold)
            if resume:
                objective = replace(objective, base=self._base)
            elif objective.kind == LossKind.QUANTILE:
                objective = boosting.centred_on_quantile(run.rows, grower, objective)
            try:
                with validation_rows(run, given, grower.binning.apply) as validation:
                    fit = boosting.boost(run.rows, grower, objective, schedule, earlier, validation)
            except boosting.TooFewRows:
                if given:
                    raise InputError("class_weight leaves X_val's rows no weight") from None
                raise InputError(
                    f"a validation_fraction of {held} of {run.rows.count} rows leaves none to "
                    "train on or none to validate on; give more rows, or X_val"
                ) from None
            except AccumulatorOverflow:
                raise InputError(
                    f"boosting diverged; lower the learning_rate from {schedule.learning_rate}"
                ) from None
            factor = 2 if self.loss == "absolute_error" else 1  # the median's loss is half of it
            fit.history.loss[:] = [factor * loss for loss in fit.history.loss]
            fitted["report_"] = run.rows.report(fit.history)
            if len(fit.trees) and not fit.trees.depths.any() and not run.trial:
                self._warn_if_too_few_rows(run, grower.parameters.min_samples_leaf)

        self._adopt(
            run.table,
            _trees=Trees.joined([earlier, fit.trees]),
            _binning=grower.binning,
            _base=objective.base,
            _gains=self._gains_by_column(grower.binning, fit.gains, resume),
            _loss=self.loss,
            n_iter_=before + len(fit.history.loss),
            best_iteration_=before + len(fit.trees) // len(objective.base) if stopping else None,
            validation_loss_=factor * np.array(fit.validation) if stopping else None,
            **fitted,
        )
        return self

    def _warn_if_too_few_rows(self, run: Training, leaf_rows: int) -> None:
        if leaf_rows > 1 and (count := run.rows.count) > 1:
            warn(
                f"no tree found a split, so the model is a constant; min_samples_leaf asks for "
                f"{leaf_rows:,} of the {count:,} rows in each leaf, so lower it or give more rows",
                UserWarning,
            )

    def _planned_rounds(self) -> Rounds:
        nested = is_count(self.n_estimators) and self.early_stopping is False
        return Rounds(
            parameters.count_or_one(self.n_estimators), "n_estimators" if nested else None
        )

    def _schedule(self, resume: bool) -> boosting.BoostingSchedule:
        if not isinstance(self.loss, str) or self.loss not in self._losses:
            choices = ", ".join(map(repr, self._losses))
            raise InputError(f"loss must be one of {choices}; not {self.loss!r}")
        rounds = parameters.count("n_estimators", self.n_estimators)
        if resume and self.loss != self._loss:
            raise InputError(f"a warm start needs the same loss: {self._loss!r}")
        if resume and rounds < self._rounds:
            raise InputError(
                f"n_estimators is {rounds}, but a warm start has {self._rounds} rounds"
            )
        rate = parameters.finite_positive("learning_rate", self.learning_rate)
        stopping = parameters.flag("early_stopping", self.early_stopping)
        patience = parameters.count("n_iter_no_change", self.n_iter_no_change)
        if not stopping and patience != _PATIENCE:
            warn(
                f"n_iter_no_change={patience} has no effect unless early_stopping=True", UserWarning
            )
        return boosting.BoostingSchedule(
            range(self._rounds if resume else 0, rounds),
            rate,
            parameters.non_negative("l2_regularization", self.l2_regularization),
            patience if stopping else None,
            parameters.non_negative("tol", self.tol),
        )

    def _objective(self, run: Training, resume: bool) -> tuple[TreeObjective, dict[str, Any]]:
        """With any fitted attributes."""
        raise NotImplementedError

    def _scale(self, rounds: int) -> ScaleSums:
        return ScaleSums(self._base, exponential=self._loss == "poisson")

    def _each_round(self, X: Any, finish: Finish) -> Iterator[Any]:
        with self._scoring(X) as (rows, _):
            for scores in self._staged_scores(rows, range(1, self._rounds + 1)):
                yield finish(rows, scores)

    def _check_restored(self) -> None:
        super()._check_restored()
        if self._loss not in self._losses:
            raise ValueError(f"the loss is {self._loss!r}")


class GradientBoostingClassifier(TreeClassifier, _Boosting):
    """Histogram-based gradient boosting for classification.

    Each round fits trees to the gradients and hessians of the log loss, and adds their Newton steps
    to the scores. Columns are cut into bins, and splits are found from their histograms. Missing
    values go to the side of a split that gains more, and categories are split into two sets.

    Parameters
    ----------
    loss : {"log_loss"}, default="log_loss"
        The loss to minimise: the logistic loss for two classes, and the multinomial loss for more.
    learning_rate : float, default=0.1
        The factor by which each tree's leaf values are shrunk. A lower rate needs more rounds, and
        often generalises better.
    n_estimators : int, default=100
        The maximum number of boosting rounds. A round builds one tree for two classes, and one tree
        for each class if there are more.
    max_depth : int or None, default=6
        The maximum depth of a tree. None sets no limit.
    min_samples_split : int or float, default=2
        The minimum number of rows in a node that is split. A float below 1 is a share of the
        training rows of positive weight.
    min_samples_leaf : int or float, default=20
        The minimum number of rows in a leaf. A float below 1 is a share of the training rows of
        positive weight. Each row counts once, whatever its weight.
    max_features : int, float, {"sqrt", "log2"} or None, default=None
        How many columns are searched for each split: a count, a share of the columns, the square
        root or base-2 logarithm of their number, or None for all. Each node draws them anew from
        the columns that vary in it.
    max_bins : int, default=255
        The maximum number of bins that a column is cut into, from 2 to 255. Missing values have one
        more bin of their own.
    categorical_features : list of str, list of int, list of bool or None, default=None
        The columns whose numbers stand for categories: by name, by position or as a mask. Text and
        categorical columns are treated as categories without being listed.
    l2_regularization : float, default=0.0
        The L2 penalty on leaf values, which is added to each leaf's sum of hessians. XGBoost and
        LightGBM call it `reg_lambda`.
    cat_smooth : float, default=10.0
        Before a category's levels are ordered for a split, each level's mean gradient is drawn
        towards its node's, as if by this many rows. A split on a category must also gain more than
        one on noise with as many levels would. 0 turns both off.
    subsample : float, default=1.0
        The probability that a row is used in a round, above 0 and at most 1. Rows are drawn anew
        for each round.
    early_stopping : bool, default=False
        Whether to stop when the validation loss no longer improves, and drop the rounds after the
        best one. The loss is that of `X_val` if `fit` is given it, and otherwise of a
        `validation_fraction` of the rows.
    validation_fraction : float, default=0.1
        The share of the rows that is held out at random for early stopping, between 0 and 1. It is
        not used if `fit` is given `X_val`.
    n_iter_no_change : int, default=10
        Early stopping ends the fit after this many rounds in a row without an improvement.
    tol : float, default=1e-7
        How far the validation loss must fall below its best to count as an improvement.
    warm_start : bool, default=False
        Whether a further `fit` keeps the trees and bins of the last one, and adds rounds up to
        `n_estimators`. The loss must be the same.
    class_weight : dict, "balanced" or None, default=None
        A weight for each class label, which multiplies `sample_weight`. "balanced" gives every
        class the same total weight. None, or a label that is left out, means a weight of 1.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=None
        Seeds the rows drawn for each round and the columns drawn for each split. An int gives the
        same model on every fit; None draws from NumPy's global state. Only an int changes which
        rows are held out for early stopping.
    partitions : int or "auto", default=1
        How many pieces the rows are split into; "auto" is one for each GPU. A fit uses at most this
        many devices. The number does not change the model.
    device : str, default="auto"
        Where to run. "auto" takes the GPUs if there are any, and otherwise the CPU. The other
        values are "cpu", "cuda", a list of GPUs such as "cuda:0,2", and "emulated" or "emulated:N",
        which run the CUDA kernels slowly on the CPU, for tests.
    verbose : bool or int, default=False
        Whether to draw a progress bar on standard error.
    max_leaf_nodes : int or None, default=None
        The maximum number of leaves of a tree, which then grows best first: the leaf whose split
        gains most is split next. `max_depth` still holds. None sets no limit.
    monotonic_cst : array-like of shape (n_features,), dict or None, default=None
        For each column, 1 if the probability of the second of two classes may only rise with it,
        -1 if it may only fall, and 0 for no constraint. A dict maps some columns, by name or
        position, to those. A categorical column cannot be constrained.
    interaction_cst : list of lists of columns, "pairwise", "no_interactions" or None, default=None
        Sets of columns, by name or position. The columns on a path from a tree's root are all in
        one set, and those in no set form a further one. "pairwise" allows a path any two columns,
        and "no_interactions" any one.
    min_child_weight : float, default=0.0
        The minimum sum of hessians in a leaf, as in XGBoost. With the squared error, that is the
        sum of its rows' weights.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels, sorted.
    n_iter_ : int
        The number of rounds that were run, including those kept by a warm start.
    best_iteration_ : int or None
        With early stopping, the number of rounds that were kept; otherwise None.
    validation_loss_ : ndarray or None
        With early stopping, the validation loss after each round of the last fit; otherwise None.
    feature_importances_ : ndarray of shape (n_features,)
        Each column's share of the gain of all splits. All are zero if there was no split.
    n_features_in_ : int
        The number of columns seen in `fit`, before any encoding.
    feature_names_in_ : ndarray of shape (n_features,)
        The columns' names. Present only if the training rows had names.
    encoded_features_ : list of str
        The names of the columns. A tree takes a categorical column whole, so there is one name for
        each.
    report_ : Report
        Where the fit ran and what it cost. Print it, or call its `to_dict`.

    Examples
    --------
    >>> import numpy as np
    >>> import gpugnok as gg
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> y = np.where(X[:, 0] > 0, "right", "left")
    >>> model = gg.GradientBoostingClassifier(n_estimators=20, max_depth=2).fit(X, y)
    >>> model.predict([[-1.0, 0.0], [1.0, 0.0]]).tolist()
    ['left', 'right']
    >>> model.predict_proba([[1.0, 0.0]]).round(1)
    array([[0.1, 0.9]])
    """

    _algorithm = "gradient_boosting_classifier"
    _sql = _SQL
    _losses = ("log_loss",)

    def __init__(
        self,
        *,
        loss: str = "log_loss",
        learning_rate: float = 0.1,
        n_estimators: int = 100,
        max_depth: int | None = 6,
        min_samples_split: float = 2,
        min_samples_leaf: float = 20,
        max_features: int | float | str | None = None,
        max_bins: int = 255,
        categorical_features: Any = None,
        l2_regularization: float = 0.0,
        cat_smooth: float = 10.0,
        subsample: float = 1.0,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = _PATIENCE,
        tol: float = 1e-7,
        warm_start: bool = False,
        class_weight: Any = None,
        random_state: Any = None,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
        max_leaf_nodes: int | None = None,
        monotonic_cst: Any = None,
        interaction_cst: Any = None,
        min_child_weight: float = 0.0,
    ) -> None:
        self.loss = loss
        self.learning_rate = learning_rate
        self.n_estimators = n_estimators
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.max_features = max_features
        self.max_bins = max_bins
        self.categorical_features = categorical_features
        self.l2_regularization = l2_regularization
        self.cat_smooth = cat_smooth
        self.subsample = subsample
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.tol = tol
        self.warm_start = warm_start
        self.class_weight = class_weight
        self.random_state = random_state
        self.partitions = partitions
        self.device = device
        self.verbose = verbose
        self.max_leaf_nodes = max_leaf_nodes
        self.monotonic_cst = monotonic_cst
        self.interaction_cst = interaction_cst
        self.min_child_weight = min_child_weight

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

    def staged_decision_function(self, X: Any) -> Iterator[Any]:
        """Yield the raw scores after each boosting round.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.

        Yields
        ------
        scores : ndarray of shape (n_samples,) or (n_samples, n_classes)
            What `decision_function` would give with only the rounds so far.
        """
        return self._each_round(X, taken)

    def staged_predict(self, X: Any) -> Iterator[Any]:
        """Yield the predicted classes after each boosting round.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.

        Yields
        ------
        labels : ndarray of shape (n_samples,)
            What `predict` would give with only the rounds so far.
        """
        return self._each_round(X, self._labels)

    def staged_predict_proba(self, X: Any) -> Iterator[Any]:
        """Yield the class probabilities after each boosting round.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.

        Yields
        ------
        probabilities : ndarray of shape (n_samples, n_classes)
            What `predict_proba` would give with only the rounds so far.
        """
        return self._each_round(X, self._probabilities)

    def _objective(self, run: Training, resume: bool) -> tuple[TreeObjective, dict[str, Any]]:
        classes = self._weigh_classes(run.targets, resume)
        totals, weights = classes.totals * classes.weights, self._class_weights(classes)
        logs = np.log(np.maximum(totals / totals.sum(), _LEAST_SHARE))
        kind, base = (
            (LossKind.LOGISTIC, np.diff(logs)) if len(totals) == 2 else (LossKind.SOFTMAX, logs)
        )
        return TreeObjective(kind, base, class_weights=weights), {"classes_": classes.labels}

    def _outputs(self) -> tuple[int, int]:
        (classes,) = self.classes_.shape
        return 1 if classes == 2 else max(classes, 3), 1


class GradientBoostingRegressor(TreeRegressor, _Boosting):
    """Histogram-based gradient boosting for regression.

    Each round fits one tree to the gradients of the loss, and adds it to the predictions. Columns
    are cut into bins, and splits are found from their histograms. Missing values go to the side of
    a split that gains more, and categories are split into two sets.

    Parameters
    ----------
    loss : {"squared_error", "absolute_error", "quantile", "poisson"}, default="squared_error"
        The loss to minimise. "squared_error" predicts the mean, "absolute_error" the median, and
        "quantile" the quantile given by `quantile`. "poisson" predicts the mean through a log link,
        and needs targets that are at least 0 and not all 0.
    quantile : float or None, default=None
        The quantile to predict, between 0 and 1. It is required with `loss="quantile"`, and
        otherwise ignored.
    learning_rate : float, default=0.1
        The factor by which each tree's leaf values are shrunk. A lower rate needs more rounds, and
        often generalises better.
    n_estimators : int, default=100
        The maximum number of boosting rounds, each of which builds one tree.
    max_depth : int or None, default=6
        The maximum depth of a tree. None sets no limit.
    min_samples_split : int or float, default=2
        The minimum number of rows in a node that is split. A float below 1 is a share of the
        training rows of positive weight.
    min_samples_leaf : int or float, default=20
        The minimum number of rows in a leaf. A float below 1 is a share of the training rows of
        positive weight. Each row counts once, whatever its weight.
    max_features : int, float, {"sqrt", "log2"} or None, default=None
        How many columns are searched for each split: a count, a share of the columns, the square
        root or base-2 logarithm of their number, or None for all. Each node draws them anew from
        the columns that vary in it.
    max_bins : int, default=255
        The maximum number of bins that a column is cut into, from 2 to 255. Missing values have one
        more bin of their own.
    categorical_features : list of str, list of int, list of bool or None, default=None
        The columns whose numbers stand for categories: by name, by position or as a mask. Text and
        categorical columns are treated as categories without being listed.
    l2_regularization : float, default=0.0
        The L2 penalty on leaf values, which is added to each leaf's sum of hessians. XGBoost and
        LightGBM call it `reg_lambda`. With the absolute error or the quantile loss, a leaf's value
        is a quantile of its residuals, and is not penalised.
    cat_smooth : float, default=10.0
        Before a category's levels are ordered for a split, each level's mean gradient is drawn
        towards its node's, as if by this many rows. A split on a category must also gain more than
        one on noise with as many levels would. 0 turns both off.
    subsample : float, default=1.0
        The probability that a row is used in a round, above 0 and at most 1. Rows are drawn anew
        for each round.
    early_stopping : bool, default=False
        Whether to stop when the validation loss no longer improves, and drop the rounds after the
        best one. The loss is that of `X_val` if `fit` is given it, and otherwise of a
        `validation_fraction` of the rows.
    validation_fraction : float, default=0.1
        The share of the rows that is held out at random for early stopping, between 0 and 1. It is
        not used if `fit` is given `X_val`.
    n_iter_no_change : int, default=10
        Early stopping ends the fit after this many rounds in a row without an improvement.
    tol : float, default=1e-7
        How far the validation loss must fall below its best to count as an improvement.
    warm_start : bool, default=False
        Whether a further `fit` keeps the trees and bins of the last one, and adds rounds up to
        `n_estimators`. The loss must be the same.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=None
        Seeds the rows drawn for each round and the columns drawn for each split. An int gives the
        same model on every fit; None draws from NumPy's global state. Only an int changes which
        rows are held out for early stopping.
    partitions : int or "auto", default=1
        How many pieces the rows are split into; "auto" is one for each GPU. A fit uses at most this
        many devices. The number does not change the model.
    device : str, default="auto"
        Where to run. "auto" takes the GPUs if there are any, and otherwise the CPU. The other
        values are "cpu", "cuda", a list of GPUs such as "cuda:0,2", and "emulated" or "emulated:N",
        which run the CUDA kernels slowly on the CPU, for tests.
    verbose : bool or int, default=False
        Whether to draw a progress bar on standard error.
    max_leaf_nodes : int or None, default=None
        The maximum number of leaves of a tree, which then grows best first: the leaf whose split
        gains most is split next. `max_depth` still holds. None sets no limit.
    monotonic_cst : array-like of shape (n_features,), dict or None, default=None
        For each column, 1 if the prediction may only rise with it,
        -1 if it may only fall, and 0 for no constraint. A dict maps some columns, by name or
        position, to those. A categorical column cannot be constrained.
    interaction_cst : list of lists of columns, "pairwise", "no_interactions" or None, default=None
        Sets of columns, by name or position. The columns on a path from a tree's root are all in
        one set, and those in no set form a further one. "pairwise" allows a path any two columns,
        and "no_interactions" any one.
    min_child_weight : float, default=0.0
        The minimum sum of hessians in a leaf, as in XGBoost. With the squared error, that is the
        sum of its rows' weights.

    Attributes
    ----------
    n_iter_ : int
        The number of rounds that were run, including those kept by a warm start.
    best_iteration_ : int or None
        With early stopping, the number of rounds that were kept; otherwise None.
    validation_loss_ : ndarray or None
        With early stopping, the validation loss after each round of the last fit; otherwise None.
    feature_importances_ : ndarray of shape (n_features,)
        Each column's share of the gain of all splits. All are zero if there was no split.
    n_features_in_ : int
        The number of columns seen in `fit`, before any encoding.
    feature_names_in_ : ndarray of shape (n_features,)
        The columns' names. Present only if the training rows had names.
    encoded_features_ : list of str
        The names of the columns. A tree takes a categorical column whole, so there is one name for
        each.
    report_ : Report
        Where the fit ran and what it cost. Print it, or call its `to_dict`.

    Examples
    --------
    >>> import numpy as np
    >>> import gpugnok as gg
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> y = np.where(X[:, 0] > 0, 10.0, 2.0)
    >>> model = gg.GradientBoostingRegressor(n_estimators=20, learning_rate=0.5).fit(X, y)
    >>> model.predict([[-1.0, 0.0], [1.0, 0.0]]).round(1).tolist()
    [2.0, 10.0]
    """

    _algorithm = "gradient_boosting_regressor"
    _sql = _SQL._replace(task=REGRESSION)
    _losses = tuple(_REGRESSION_KINDS)

    def __init__(
        self,
        *,
        loss: str = "squared_error",
        quantile: float | None = None,
        learning_rate: float = 0.1,
        n_estimators: int = 100,
        max_depth: int | None = 6,
        min_samples_split: float = 2,
        min_samples_leaf: float = 20,
        max_features: int | float | str | None = None,
        max_bins: int = 255,
        categorical_features: Any = None,
        l2_regularization: float = 0.0,
        cat_smooth: float = 10.0,
        subsample: float = 1.0,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = _PATIENCE,
        tol: float = 1e-7,
        warm_start: bool = False,
        random_state: Any = None,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
        max_leaf_nodes: int | None = None,
        monotonic_cst: Any = None,
        interaction_cst: Any = None,
        min_child_weight: float = 0.0,
    ) -> None:
        self.loss = loss
        self.quantile = quantile
        self.learning_rate = learning_rate
        self.n_estimators = n_estimators
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.max_features = max_features
        self.max_bins = max_bins
        self.categorical_features = categorical_features
        self.l2_regularization = l2_regularization
        self.cat_smooth = cat_smooth
        self.subsample = subsample
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.tol = tol
        self.warm_start = warm_start
        self.random_state = random_state
        self.partitions = partitions
        self.device = device
        self.verbose = verbose
        self.max_leaf_nodes = max_leaf_nodes
        self.monotonic_cst = monotonic_cst
        self.interaction_cst = interaction_cst
        self.min_child_weight = min_child_weight

    def staged_predict(self, X: Any) -> Iterator[Any]:
        """Yield the predictions after each boosting round.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.

        Yields
        ------
        predictions : ndarray of shape (n_samples,)
            What `predict` would give with only the rounds so far.
        """
        return self._each_round(X, taken)

    def _objective(self, run: Training, resume: bool) -> tuple[TreeObjective, dict[str, Any]]:
        kind, target = _REGRESSION_KINDS[self.loss], self._target(run)
        low, high, mean = (float(each[0]) for each in (target.low, target.high, target.mean))
        if kind == LossKind.POISSON:
            if low < 0 or high == 0:
                raise InputError(
                    "the Poisson loss needs y of at least 0, and not all 0; "
                    f"y runs from {low} to {high}"
                )
            return TreeObjective(kind, np.array([math.log(mean)]), unit_for(high)), {}
        unit = unit_for(high - low)
        if kind == LossKind.SQUARED:
            return TreeObjective(kind, _shortened(mean, float(target.deviation[0])), unit), {}
        quantile = parameters.share("quantile", self.quantile) if self.loss == "quantile" else 0.5
        return TreeObjective(kind, np.clip([0.0], low, high), unit, quantile), {}


def _shortened(mean: float, deviation: float) -> Array:
    """Rounded far below its own uncertainty, so that whole targets leave exact residuals."""
    scale = power_of_two_under(2.0**20, deviation)
    return np.array([round(mean * scale) / scale if deviation else mean])
