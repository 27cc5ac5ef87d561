"""`gpugnok.GradientBoostingClassifier` and `GradientBoostingRegressor`."""

import math
from collections.abc import Iterator
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np

from gpugnok.algos.tree import boosting
from gpugnok.algos.tree.builder import EVERY_ROW, power_of_two_under
from gpugnok.arrays import Array
from gpugnok.config import is_count
from gpugnok.draws import derive_key
from gpugnok.errors import InputError
from gpugnok.estimators.registry import (
    CLASSIFICATION,
    REGRESSION,
    SqlType,
)
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.base import Rounds, Training
from gpugnok.estimators.shared.predicting import Finish, taken
from gpugnok.estimators.shared.trees import (
    TreeClassifier,
    TreeModel,
    TreeRegressor,
    unit_for,
)
from gpugnok.estimators.shared.validation_rows import ValidationData, validation_rows
from gpugnok.fixedpoint import AccumulatorOverflow
from gpugnok.ops.tree.ensemble import ScaleSums, Trees
from gpugnok.ops.tree.gradients import Kind, TreeObjective

_REGRESSION_KINDS = {
    "squared_error": Kind.SQUARED,
    "absolute_error": Kind.QUANTILE,
    "quantile": Kind.QUANTILE,
    "poisson": Kind.POISSON,
}
# A class of no weight still needs finite log-odds.
_LEAST_SHARE = 1e-15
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
        """`X` is an array, a frame or a `Dataset`. It may have missing values and text.

        With `early_stopping`, `X_val` is validated on in place of a `validation_fraction` of `X`.
        """
        resume = parameters.flag("warm_start", self.warm_start) and hasattr(self, "_trees")
        schedule = self._schedule(resume)
        stopping, before = schedule.patience is not None, schedule.rounds.start
        left_out = round((1 - parameters.share("subsample", self.subsample, whole=True)) * 2**32)
        planner = self._planner(np.array([left_out], np.uint64) if left_out else EVERY_ROW)
        given = ValidationData(X_val, y_val, sample_weight_val).checked(stopping)
        holding = stopping and not given
        held = parameters.share("validation_fraction", self.validation_fraction) if holding else 0.0

        earlier = self._trees if resume else Trees.none()
        with self._training(X, sample_weight, y, resume=resume) as run:
            schedule = replace(schedule, curve=not run.trial)
            objective, fitted = self._objective(run, resume)
            plan = planner(run, resume)
            # Only a seed that repeats may choose: a warm start must hold the same rows out.
            seed = plan.seed if isinstance(self.random_state, Integral) else 0
            key, bar = derive_key(seed, "held out"), round(held * 2**32)
            objective = replace(objective, held_key=key, held_below=bar)
            if resume:
                objective = replace(objective, base=self._base)
            elif objective.kind == Kind.QUANTILE:
                objective = boosting.centred_on_quantile(run.rows, objective)
            try:
                with validation_rows(run, given, plan.binning.apply) as validation:
                    fit = boosting.boost(run.rows, plan, objective, schedule, earlier, validation)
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

        self._adopt(
            run.table,
            _trees=Trees.joined([earlier, *fit.rounds]),
            _binning=plan.binning,
            _base=objective.base,
            _gains=sum(fit.gains, self._gains if resume else np.zeros(run.table.width)),
            _loss=self.loss,
            n_iter_=before + len(fit.history.loss),
            best_iteration_=before + len(fit.rounds) if stopping else None,
            validation_loss_=factor * np.array(fit.validation) if stopping else None,
            **fitted,
        )
        return self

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
    """Trees fitted one after another to the log loss, by Newton steps, on columns cut into bins.

    Parameters
    ----------
    loss : "log_loss"
    learning_rate : float
    n_estimators : int
        The most rounds. Past two classes, a round has a tree for each class.
    l2_regularization : float
        The penalty on a leaf's squared value.
    subsample : float
        The chance that a row is used in a round.
    early_stopping : bool
        Stop when the loss on `X_val`, or else on a `validation_fraction` of the rows, has not
        fallen by `tol` in `n_iter_no_change` rounds. The rounds after the best are dropped.
    warm_start : bool
        Keep the last fit's trees and bins, and go on to `n_estimators`.

    The other parameters are those of `DecisionTreeClassifier`.

    Attributes
    ----------
    n_iter_ : int
        The rounds that were run.
    best_iteration_ : int or None
        With early stopping, the rounds that were kept.
    validation_loss_ : array or None
        With early stopping, the validation loss after each round.
    classes_, feature_importances_, n_features_in_, feature_names_in_, report_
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
        subsample: float = 1.0,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 10,
        tol: float = 1e-7,
        warm_start: bool = False,
        class_weight: Any = None,
        random_state: Any = None,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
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

    def decision_function(self, X: Any) -> Any:
        """Each class's score; of two classes, only the second's."""
        return self._final(X, taken)

    def staged_decision_function(self, X: Any) -> Iterator[Any]:
        return self._each_round(X, taken)

    def staged_predict(self, X: Any) -> Iterator[Any]:
        """The predictions after each round."""
        return self._each_round(X, self._labels)

    def staged_predict_proba(self, X: Any) -> Iterator[Any]:
        return self._each_round(X, self._probabilities)

    def _objective(self, run: Training, resume: bool) -> tuple[TreeObjective, dict[str, Any]]:
        classes = self._weigh_classes(run.targets, resume)
        totals, weights = classes.totals * classes.weights, self._class_weights(classes)
        logs = np.log(np.maximum(totals / totals.sum(), _LEAST_SHARE))
        kind, base = (Kind.LOGISTIC, np.diff(logs)) if len(totals) == 2 else (Kind.SOFTMAX, logs)
        return TreeObjective(kind, base, class_weights=weights), {"classes_": classes.labels}

    def _outputs(self) -> tuple[int, int]:
        (classes,) = self.classes_.shape
        return 1 if classes == 2 else max(classes, 3), 1


class GradientBoostingRegressor(TreeRegressor, _Boosting):
    """Boosting for numbers. See `GradientBoostingClassifier` for the other parameters.

    Parameters
    ----------
    loss : "squared_error", "absolute_error", "quantile" or "poisson"
    quantile : float
        Between 0 and 1, for the quantile loss.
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
        subsample: float = 1.0,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 10,
        tol: float = 1e-7,
        warm_start: bool = False,
        random_state: Any = None,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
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

    def staged_predict(self, X: Any) -> Iterator[Any]:
        """The predictions after each round."""
        return self._each_round(X, taken)

    def _objective(self, run: Training, resume: bool) -> tuple[TreeObjective, dict[str, Any]]:
        kind, target = _REGRESSION_KINDS[self.loss], self._target(run)
        low, high, mean = (float(each[0]) for each in (target.low, target.high, target.mean))
        if kind == Kind.POISSON:
            if low < 0 or high == 0:
                raise InputError(
                    "the Poisson loss needs y of at least 0, and not all 0; "
                    f"y runs from {low} to {high}"
                )
            return TreeObjective(kind, np.array([math.log(mean)]), unit_for(high)), {}
        unit = unit_for(high - low)
        if kind == Kind.SQUARED:
            return TreeObjective(kind, _shortened(mean, float(target.deviation[0])), unit), {}
        quantile = parameters.share("quantile", self.quantile) if self.loss == "quantile" else 0.5
        return TreeObjective(kind, np.clip([0.0], low, high), unit, quantile), {}


def _shortened(mean: float, deviation: float) -> Array:
    """Rounded far below its own uncertainty, so that whole targets leave exact residuals."""
    scale = power_of_two_under(2.0**20, deviation)
    return np.array([round(mean * scale) / scale if deviation else mean])
