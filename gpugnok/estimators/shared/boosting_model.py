"""The fit and the scoring that both boosting estimators share."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np

from gpugnok.algos.tree import boosting
from gpugnok.algos.tree.binning import Binning
from gpugnok.algos.tree.grower import EVERY_ROW
from gpugnok.algos.tree.losses import LOSSES
from gpugnok.config import is_count
from gpugnok.draws import derive_key
from gpugnok.engine.partitions import Partitions
from gpugnok.errors import InputError, ParameterWarning, warn
from gpugnok.estimators.shared import boosting_objectives as objectives
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.base import Rounds, Training
from gpugnok.estimators.shared.serving import Finish
from gpugnok.estimators.shared.trees import TreeModel
from gpugnok.estimators.shared.validation_rows import ValidationData, validation_rows
from gpugnok.fixedpoint import AccumulatorOverflow
from gpugnok.ops.base import RowBuffer
from gpugnok.ops.tree.ensemble import ScaleSums, Trees
from gpugnok.ops.tree.gradients import TreeObjective

ROUNDS, PATIENCE = 100, 10
#: Past this many rows, `early_stopping="auto"` holds some out, as in scikit-learn.
_AUTO_STOPPING_ROWS = 10_000


class BoostingModel(TreeModel):
    _stored = (
        *TreeModel._stored,
        "_loss",
        "n_iter_",
        "best_iteration_",
        "validation_loss_",
        "validation_score_",
        "_offset_column",
    )
    _losses: tuple[str, ...]
    #: The first is that of `score`.
    _metrics: tuple[str, ...]
    #: The loss that the trees were fitted to.
    _loss: str

    loss: str
    learning_rate: float
    n_estimators: int
    l2_regularization: float
    cat_smooth: float
    subsample: float
    early_stopping: bool | str
    scoring: str | None
    validation_fraction: float
    n_iter_no_change: int | None
    tol: float
    warm_start: bool
    max_iter: int | None
    init: None

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        offset_val: Any = None,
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
        offset : array-like of shape (n_samples,), default=None
            A known part of each row's raw score, such as the logarithm of its exposure, or the
            log-odds from another model of two classes. A `Dataset` may carry its own.
        X_val : array-like, DataFrame, Source or Dataset, default=None
            Validation rows for early stopping, used in place of a `validation_fraction` of `X`.
            Requires `early_stopping=True`.
        y_val : array-like, default=None
            The targets of `X_val`. May be omitted if `X_val` is a `Dataset` with a label.
        sample_weight_val : array-like, default=None
            The weights of the rows of `X_val`.
        offset_val : array-like, default=None
            The offsets of the rows of `X_val`, which need them if the training rows have any.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        resume = parameters.flag("warm_start", self.warm_start) and hasattr(self, "_trees")
        self._refuse_unsupported()
        schedule = self._schedule(resume)
        stopping, before = schedule.patience is not None, schedule.rounds.start
        left_out = round((1 - parameters.share("subsample", self.subsample, whole=True)) * 2**32)
        cat_smooth = parameters.non_negative("cat_smooth", self.cat_smooth)
        planner = self._planner(
            np.array([left_out], np.uint64) if left_out else EVERY_ROW, cat_smooth
        )
        given = ValidationData(X_val, y_val, sample_weight_val, offset_val).checked(stopping)
        holding = stopping and not given
        held = parameters.share("validation_fraction", self.validation_fraction) if holding else 0.0

        earlier = self._trees if resume else Trees.none()
        with (
            parameters.threads(self.n_jobs),
            self._training(X, sample_weight, y, resume=resume, offset=offset) as run,
        ):
            if self.early_stopping == "auto" and holding and _rows(run) <= _AUTO_STOPPING_ROWS:
                schedule, stopping, held = replace(schedule, patience=None, metric=None), False, 0.0
            offsets = run.targets.offsets if run.targets else None
            objective, fitted = self._objective(run, resume)
            grower = planner(run, objective, resume)
            # Only a seed that repeats may choose: a warm start must hold the same rows out.
            seed = grower.seed if isinstance(self.random_state, Integral) else 0
            key, threshold = derive_key(seed, "held out"), round(held * 2**32)
            objective = replace(objective, held_key=key, held_threshold=threshold)
            if resume:
                objective = replace(objective, base=self._base)
            elif LOSSES[objective.kind].step is None:
                objective = boosting.centred_on_quantile(run.rows, grower, objective)
            if schedule.metric == "roc_auc" and (classes := len(objective.base)) > 2:
                raise InputError(
                    f"scoring='roc_auc' is for two classes, but y has {classes}; watch 'loss', "
                    "'accuracy' or 'f1_macro'"
                )
            prepare = partial(self._prepare_validation, grower.binning, objective)
            try:
                with validation_rows(run, given, prepare) as validation:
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

        losses = factor * np.array(fit.validation)
        scores = np.array(fit.scores) if schedule.metric else -losses
        self._adopt(
            run.table,
            _trees=Trees.joined([earlier, fit.trees]),
            _binning=grower.binning,
            _base=objective.base,
            _gains=self._gains_by_column(grower.binning, fit.gains, resume),
            _loss=self.loss,
            n_iter_=before + len(fit.history.loss),
            best_iteration_=before + len(fit.trees) // len(objective.base) if stopping else None,
            validation_loss_=losses if stopping else None,
            validation_score_=scores if stopping else None,
            _offset_column=offsets and offsets.column,
            **fitted,
        )
        return self

    @property
    def n_estimators_(self) -> int:
        return self._rounds

    @property
    def n_trees_per_iteration_(self) -> int:
        return self._round_trees

    def _prepare_validation(
        self, bins: Binning, objective: TreeObjective, rows: Partitions
    ) -> None:
        if self.loss in objectives.LOG_LINK_LOSSES:
            objectives.check_validation_targets(self.loss, objective.parameter, rows)
        bins.apply(rows)

    def _warn_if_too_few_rows(self, run: Training, leaf_rows: int) -> None:
        if leaf_rows > 1 and (count := run.rows.count) > 1:
            warn(
                f"no tree found a split, so the model is a constant; min_samples_leaf asks for "
                f"{leaf_rows:,} of the {count:,} rows in each leaf, so lower it or give more rows",
                ParameterWarning,
            )

    def _planned_rounds(self) -> Rounds:
        name, given = self._rounds_parameter()
        nested = is_count(given) and self.early_stopping is False
        return Rounds(parameters.count_or_one(given), name if nested else None)

    def _most_rounds(self) -> int:
        """With early stopping, a huge number is a common way to say "no limit"."""
        return parameters.MOST_TREES if self.early_stopping is False else sys.maxsize

    def _rounds_parameter(self) -> tuple[str, Any]:
        is_unset = is_count(self.n_estimators) and self.n_estimators == ROUNDS
        name = "max_iter" if is_unset and self.max_iter is not None else "n_estimators"
        return name, getattr(self, name)

    def _refuse_unsupported(self) -> None:
        for name, value, nearest in (
            ("min_impurity_decrease", 0, "use max_leaf_nodes or l2_regularization"),
            ("init", None, "pass the first model's raw scores to fit and predict as offset"),
        ):
            parameters.supported(name, getattr(self, name), (value,), nearest)

    def _schedule(self, resume: bool) -> boosting.BoostingSchedule:
        if not isinstance(self.loss, str) or self.loss not in self._losses:
            choices = ", ".join(map(repr, self._losses))
            raise InputError(f"loss must be one of {choices}; not {self.loss!r}")
        name, given = self._rounds_parameter()
        rounds = parameters.count(name, given, self._most_rounds())
        if self.max_iter not in (None, rounds):
            warn(
                f"max_iter={self.max_iter!r} has no effect beside n_estimators={rounds}, which "
                "also sets the number of rounds; keep one",
                ParameterWarning,
            )
        if resume and self.loss != self._loss:
            raise InputError(f"a warm start needs the same loss: {self._loss!r}")
        if resume and rounds < self._rounds:
            raise InputError(f"{name} is {rounds}, but a warm start has {self._rounds} rounds")
        rate = parameters.finite_positive("learning_rate", self.learning_rate)
        auto = isinstance(self.early_stopping, str) and self.early_stopping == "auto"
        stopping = auto or parameters.flag("early_stopping", self.early_stopping)
        patience = PATIENCE
        if stopping or self.n_iter_no_change is not None:
            patience = parameters.count("n_iter_no_change", self.n_iter_no_change)
        if not stopping and patience != PATIENCE:
            warn(
                f"n_iter_no_change={patience} has no effect unless early_stopping=True",
                ParameterWarning,
            )
        # As in scikit-learn, None stands for what `score` gives.
        metric = self._metrics[0] if self.scoring is None else self.scoring
        metric = parameters.choice("scoring", metric, ("loss", *self._metrics))
        if not stopping and self.scoring not in ("loss", None):
            warn(f"scoring={metric!r} has no effect unless early_stopping=True", ParameterWarning)
        return boosting.BoostingSchedule(
            range(self._rounds if resume else 0, rounds),
            rate,
            parameters.non_negative("l2_regularization", self.l2_regularization),
            patience if stopping else None,
            parameters.non_negative("tol", self.tol),
            metric if stopping and metric != "loss" else None,
        )

    def _objective(self, run: Training, resume: bool) -> tuple[TreeObjective, dict[str, Any]]:
        """With any fitted attributes."""
        raise NotImplementedError

    def _scale(self, rounds: int) -> ScaleSums:
        return ScaleSums(self._base, exponential=self._loss in objectives.LOG_LINK_LOSSES)

    def _raw_scores(self, rows: Partitions) -> RowBuffer:
        return next(self._staged_scores(rows, [self._rounds], offset=self._adds_offsets(rows)))

    def _adds_offsets(self, rows: Partitions) -> bool:
        """The rows to predict have no other targets."""
        if (found := rows.placement.targets is not None) and len(self._base) > 1:
            raise InputError(
                "an offset is added to the log-odds of two classes, but the model has "
                f"{len(self._base)}"
            )
        return found

    def _each_round(self, X: Any, finish: Finish, offset: Any) -> Iterator[Any]:
        with self._scoring(X, offset=offset) as (rows, _):
            stops = range(1, self._rounds + 1)
            for scores in self._staged_scores(rows, stops, offset=self._adds_offsets(rows)):
                yield finish(rows, scores)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._derive_validation_score()

    def _derive_validation_score(self) -> None:
        """A model that was stored without it watched the loss."""
        if "validation_loss_" in (own := self.__dict__):
            losses = own["validation_loss_"]
            own.setdefault("validation_score_", None if losses is None else -losses)

    def _check_restored(self) -> None:
        super()._check_restored()
        self._derive_validation_score()
        if self._loss not in self._losses:
            raise ValueError(f"the loss is {self._loss!r}")


def _rows(run: Training) -> int:
    """Those of positive weight, so that a search's fold counts only its own."""
    weights = run.rows.placement.weights
    return run.rows.count if weights is None else int(np.count_nonzero(weights))
