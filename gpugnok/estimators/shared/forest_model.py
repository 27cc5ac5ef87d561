"""The fit that decision trees and forests share. A decision tree is a forest of one."""

from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.utils.validation import check_is_fitted

from gpugnok.algos.tree.forests import forest, out_of_bag_means
from gpugnok.arrays import Array
from gpugnok.config import is_count
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.report import History
from gpugnok.errors import InputError
from gpugnok.estimators.inspection.paths import path_indicator
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.bagging import OUT_OF_BAG_ATTRIBUTES, Bagging, out_of_bag_attributes
from gpugnok.estimators.shared.base import Rounds, Training
from gpugnok.estimators.shared.trees import TreeClassifier, TreeModel, TreeRegressor, unit_for
from gpugnok.ops.base import RowBuffer
from gpugnok.ops.tree.ensemble import FEATURE, LEAF_RULE, RULE, ScaleSums, Trees
from gpugnok.ops.tree.gradients import LossKind, TreeObjective


class _Settings(NamedTuple):
    trees: int = 1
    bagging: Bagging = Bagging()
    warm_start: bool = False


class _Objective(NamedTuple):
    objective: TreeObjective
    #: Attributes of this kind of model alone.
    fitted: dict[str, Any]


class _Averaged(TreeModel):
    min_weight_fraction_leaf: float
    #: For each tree of a forest: its draw's key, the least hash that was drawn, and the number of
    #: rows. None for a lone tree, and in a forest stored without it.
    _draws: Array | None = None

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Build the tree, or the trees of the forest.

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

        Returns
        -------
        self : object
            The fitted estimator.
        """
        count, bagging, warm = self._settings()
        resume = warm and hasattr(self, "_trees")
        planner = self._planner(bagging.thresholds())
        share = parameters.non_negative("min_weight_fraction_leaf", self.min_weight_fraction_leaf)
        if share > 0.5:
            raise InputError(f"min_weight_fraction_leaf must be at most 0.5, not {share}")
        if resume and count < self._rounds:
            raise InputError(f"n_estimators is {count}, but a warm start has {self._rounds} trees")

        history = History()
        with (
            parameters.threads(self.n_jobs),
            self._training(X, sample_weight, y, resume=resume) as run,
        ):
            objective, fitted = self._objective(run, resume)
            if resume and bagging.out_of_bag:
                self._check_same_draws(run.rows.count)
            drawn = bagging.share(run)
            grower, thresholds = planner(run, objective, resume), bagging.thresholds(drawn)
            grower = replace(grower, growth=replace(grower.growth, draw_thresholds=thresholds))
            numbers = range(self._rounds if resume else 0, count)
            least = share * drawn * _total_weight(run, objective)
            trees, gains, keys = forest(run.rows, grower, objective, least, numbers, history)
            fitted["_trees"] = every = Trees.joined([self._trees, *trees] if resume else trees)
            fitted["_draws"] = draws = self._all_draws(keys, thresholds, run.rows.count, resume)
            if bagging.out_of_bag and not run.trial:
                assert draws is not None
                means = out_of_bag_means(run.rows, grower.binning, every, draws[:, :2].copy())
                fitted |= out_of_bag_attributes(run, objective.base + means)
            fitted["report_"] = run.rows.report(history)
        for name in OUT_OF_BAG_ATTRIBUTES:
            self.__dict__.pop(name, None)
        fitted["_gains"] = self._gains_by_column(grower.binning, gains, resume)
        self._adopt(run.table, _base=objective.base, _binning=grower.binning, **fitted)
        return self

    @property
    def n_outputs_(self) -> int:
        check_is_fitted(self)
        return 1

    def _check_same_draws(self, rows: int) -> None:
        if self._draws is None or np.any(self._draws[:, 2] != rows):
            raise InputError(
                "oob_score with a warm start needs the same rows as before, and a forest that "
                "recorded its bootstrap samples of them; set warm_start=False"
            )

    def _all_draws(self, keys: Array, thresholds: Array, rows: int, resume: bool) -> Array | None:
        if not len(thresholds) or (resume and self._draws is None):
            return None
        draws = np.column_stack([keys, np.full_like(keys, thresholds[0]), np.full_like(keys, rows)])
        return np.concatenate([self._draws, draws]) if resume and self._draws is not None else draws

    def _settings(self) -> _Settings:
        return _Settings()

    def _objective(self, run: Training, resume: bool) -> _Objective:
        raise NotImplementedError

    def _scale(self, rounds: int) -> ScaleSums:
        return ScaleSums(self._base, rounds)


def _total_weight(run: Training, objective: TreeObjective) -> float:
    assert run.targets
    if run.targets.statistics is not None:
        return run.targets.statistics.weight
    by_class = objective.class_weights if len(objective.class_weights) else 1
    return float(np.sum(np.asarray(run.targets.class_totals) * by_class))


class AveragedClassifier(TreeClassifier, _Averaged):
    _by_class = True
    _logits = False

    def predict_log_proba(self, X: Any) -> Any:
        """Predict the natural logarithm of each class's probability.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.

        Returns
        -------
        log_probabilities : ndarray of shape (n_samples, n_classes)
            The logarithm of `predict_proba`. It is minus infinity for a class that is in none of
            the row's leaves.
        """
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def _objective(self, run: Training, resume: bool) -> _Objective:
        classes = self._weigh_classes(run.targets, resume, least=1)
        # A lone score would be read as the second of two classes, so one class has an empty second.
        base, weights = np.zeros(max(len(classes.labels), 2)), self._class_weights(classes)
        weights = np.resize(weights, len(base)) if len(weights) else weights
        objective = TreeObjective(LossKind.CLASSES, base, class_weights=weights)
        return _Objective(objective, {"classes_": classes.labels})

    def _outputs(self) -> tuple[int, int]:
        (classes,) = self.classes_.shape
        return max(classes, 2), max(classes, 2)

    def _probabilities(
        self, rows: Partitions, scores: RowBuffer, *, logarithm: bool = False
    ) -> Any:
        found = super()._probabilities(rows, scores, logarithm=logarithm)
        return found if len(self.classes_) > 1 else found[:, :1]


class AveragedRegressor(TreeRegressor, _Averaged):
    def _objective(self, run: Training, resume: bool) -> _Objective:
        target = self._target(run)
        # No target is further from this than from zero, so none loses digits to it.
        base = self._base if resume else np.clip(0.0, target.low, target.high)
        reach = float(np.maximum(target.high - base, base - target.low)[0])
        return _Objective(TreeObjective(LossKind.SQUARED, base, unit_for(reach)), {})


class SingleTree(_Averaged):
    def decision_path(self, X: Any) -> csr_matrix:
        """Mark the nodes that each row passes, from the root to its leaf.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.

        Returns
        -------
        indicator : scipy.sparse.csr_matrix of shape (n_samples, n_nodes)
            A column for each row of `dump_trees`, with 1 where the row passes that node.
        """
        return path_indicator(self.apply(X), self._trees)

    def get_depth(self) -> int:
        """Return the depth of the fitted tree.

        Returns
        -------
        depth : int
            The number of splits on the longest path from the root to a leaf.
        """
        check_is_fitted(self)
        return int(self._trees.depths[0])

    def get_n_leaves(self) -> int:
        """Return the number of leaves of the fitted tree.

        Returns
        -------
        n_leaves : int
            The number of leaves; 1 if there was no split.
        """
        check_is_fitted(self)
        return len(self._trees.values)


class ForestModel(_Averaged):
    _stored = (*_Averaged._stored, "_draws", *OUT_OF_BAG_ATTRIBUTES)

    n_estimators: int
    bootstrap: bool
    warm_start: bool
    _tree_class: ClassVar[type[SingleTree]]

    @property
    def estimators_(self) -> list[SingleTree]:
        check_is_fitted(self)
        settings = self._tree_class().get_params()
        left_out = {*self.get_params(), "_draws", *OUT_OF_BAG_ATTRIBUTES} - settings.keys()
        shared = {name: value for name, value in vars(self).items() if name not in left_out}
        members = [self._tree_class() for _ in range(self._rounds)]
        for at, member in enumerate(members):
            tree = self._trees[at : at + 1]
            member.__dict__.update(shared, _trees=tree, _gains=self._gains_of(tree))
        return members

    def decision_path(self, X: Any) -> tuple[csr_matrix, Array]:
        """Mark the nodes that each row passes, from the root to its leaf.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.

        Returns
        -------
        indicator : scipy.sparse.csr_matrix of shape (n_samples, n_nodes)
            A column for each row of `dump_trees`, with 1 where the row passes that node.
        n_nodes_ptr : ndarray of shape (n_estimators + 1,)
            Each tree's first column, and then the end.
        """
        return path_indicator(self.apply(X), self._trees), self._trees.starts[:, 0].copy()

    def _gains_of(self, tree: Trees) -> Array:
        """By column. They are NaN if the tree was stored without them."""
        if len(tree.gains) != len(tree.nodes):
            return np.full(self.n_features_in_, np.nan)
        splits = tree.nodes[:, RULE] != LEAF_RULE
        columns = self._binning.columns[tree.nodes[splits, FEATURE]]
        return np.bincount(columns, tree.gains[splits], self.n_features_in_).astype(np.float64)

    def _check_restored(self) -> None:
        super()._check_restored()
        draws = self._draws
        if draws is not None and (draws.shape != (self._rounds, 3) or draws.dtype != np.uint64):
            raise ValueError("the draws do not fit the trees")

    def _planned_rounds(self) -> Rounds:
        return (
            Rounds(int(self.n_estimators), "n_estimators")
            if is_count(self.n_estimators)
            else Rounds()
        )

    def _settings(self) -> _Settings:
        return _Settings(
            parameters.count("n_estimators", self.n_estimators, parameters.MOST_TREES),
            Bagging.of(self),
            parameters.flag("warm_start", self.warm_start),
        )
