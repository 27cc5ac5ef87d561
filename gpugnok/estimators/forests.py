"""`gpugnok.DecisionTreeClassifier`, `RandomForestClassifier`, and their regressors."""

from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from gpugnok.algos.tree.builder import EVERY_ROW
from gpugnok.algos.tree.forests import BOOTSTRAP, forest
from gpugnok.config import is_count
from gpugnok.engine.report import History
from gpugnok.errors import InputError
from gpugnok.estimators.registry import (
    CLASSIFICATION,
    REGRESSION,
    SqlType,
)
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.base import Rounds, Training
from gpugnok.estimators.shared.trees import TreeClassifier, TreeModel, TreeRegressor, unit_for
from gpugnok.ops.tree.ensemble import ScaleSums, Trees
from gpugnok.ops.tree.gradients import Kind, TreeObjective

_TREE = SqlType(("decision_tree",), CLASSIFICATION, weights="importances")
_FOREST = _TREE._replace(names=("random_forest",), spellings={"max_iters": "n_estimators"})


class _Settings(NamedTuple):
    trees: int = 1
    bootstrap: bool = False
    warm_start: bool = False


class _Objective(NamedTuple):
    objective: TreeObjective
    #: How far a target may be from the base.
    reach: float
    #: Attributes of this kind of model alone.
    fitted: dict[str, Any]


class _Averaged(TreeModel):
    min_weight_fraction_leaf: float

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """`X` is an array, a frame or a `Dataset`. It may have missing values and text."""
        count, bootstrap, warm = self._settings()
        resume = warm and hasattr(self, "_trees")
        planner = self._planner(BOOTSTRAP if bootstrap else EVERY_ROW)
        share = parameters.non_negative("min_weight_fraction_leaf", self.min_weight_fraction_leaf)
        if share > 0.5:
            raise InputError(f"min_weight_fraction_leaf must be at most 0.5, not {share}")
        if resume and count < self._rounds:
            raise InputError(f"n_estimators is {count}, but a warm start has {self._rounds} trees")

        history = History()
        with self._training(X, sample_weight, y, resume=resume) as run:
            objective, reach, fitted = self._objective(run, resume)
            plan = planner(run, resume)
            trees = [self._trees] if resume else []
            gains = self._gains.copy() if resume else np.zeros(run.rows.width)
            numbers = range(self._rounds if resume else 0, count)
            least = share * _total_weight(run, objective)
            for tree, own in forest(run.rows, plan, objective, reach, least, numbers, history):
                trees.append(tree)
                gains += own / (own.sum() or 1)
            fitted["report_"] = run.rows.report(history)
        fitted.update(_trees=Trees.joined(trees), _binning=plan.binning, _gains=gains)
        self._adopt(run.table, _base=objective.base, **fitted)
        return self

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


class _Classifier(TreeClassifier, _Averaged):
    _by_class = True
    _logits = False

    def _objective(self, run: Training, resume: bool) -> _Objective:
        classes = self._weigh_classes(run.targets, resume)
        base, weights = np.zeros(len(classes.labels)), self._class_weights(classes)
        objective = TreeObjective(Kind.CLASSES, base, class_weights=weights)
        return _Objective(objective, 1.0, {"classes_": classes.labels})

    def _outputs(self) -> tuple[int, int]:
        (classes,) = self.classes_.shape
        return max(classes, 2), classes


class _Regressor(TreeRegressor, _Averaged):
    def _objective(self, run: Training, resume: bool) -> _Objective:
        target = self._target(run)
        # No target is further from this than from zero, so none loses digits to it.
        base = self._base if resume else np.clip(0.0, target.low, target.high)
        reach = float(np.maximum(target.high - base, base - target.low)[0])
        return _Objective(TreeObjective(Kind.SQUARED, base, unit_for(reach)), reach, {})


class _Single(_Averaged):
    def get_depth(self) -> int:
        check_is_fitted(self)
        return int(self._trees.depths[0])

    def get_n_leaves(self) -> int:
        check_is_fitted(self)
        return len(self._trees.values)


class _Forest(_Averaged):
    n_estimators: int
    bootstrap: bool
    warm_start: bool

    def _planned_rounds(self) -> Rounds:
        return (
            Rounds(int(self.n_estimators), "n_estimators")
            if is_count(self.n_estimators)
            else Rounds()
        )

    def _settings(self) -> _Settings:
        return _Settings(
            parameters.count("n_estimators", self.n_estimators),
            parameters.flag("bootstrap", self.bootstrap),
            parameters.flag("warm_start", self.warm_start),
        )


class DecisionTreeClassifier(_Classifier, _Single):
    """A tree that lowers the Gini impurity, on columns cut into bins.

    Parameters
    ----------
    max_depth : int or None
    min_samples_split, min_samples_leaf : int or float
        The fewest rows in a node that is split, and in a leaf: a count, or a share of the rows.
    min_weight_fraction_leaf : float
        The least share of all the weight that a leaf holds.
    max_features : int, float, "sqrt", "log2" or None
        How many columns each node searches, drawn anew from those that vary in it.
    max_bins : int
        The most bins of a column, up to 255. Missing values have one more.
    categorical_features : list of str or int, optional
        Columns whose numbers are categories. Text and categorical columns need no listing.
    class_weight : None, "balanced" or a mapping from label to weight
    random_state, partitions, device, verbose
        As for `KMeans`.

    Attributes
    ----------
    classes_, feature_importances_, n_features_in_, feature_names_in_
        As in scikit-learn.
    report_
    """

    _algorithm = "decision_tree_classifier"
    _sql = _TREE

    def __init__(
        self,
        *,
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: int | float | str | None = None,
        max_bins: int = 255,
        categorical_features: Any = None,
        class_weight: Any = None,
        random_state: Any = None,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
    ) -> None:
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.max_features = max_features
        self.max_bins = max_bins
        self.categorical_features = categorical_features
        self.class_weight = class_weight
        self.random_state = random_state
        self.partitions = partitions
        self.device = device
        self.verbose = verbose


class DecisionTreeRegressor(_Regressor, _Single):
    """A tree that lowers the squared error. See `DecisionTreeClassifier` for the parameters."""

    _algorithm = "decision_tree_regressor"
    _sql = _TREE._replace(task=REGRESSION)

    def __init__(
        self,
        *,
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: int | float | str | None = None,
        max_bins: int = 255,
        categorical_features: Any = None,
        random_state: Any = None,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
    ) -> None:
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.max_features = max_features
        self.max_bins = max_bins
        self.categorical_features = categorical_features
        self.random_state = random_state
        self.partitions = partitions
        self.device = device
        self.verbose = verbose


class RandomForestClassifier(_Classifier, _Forest):
    """The mean of many trees' probabilities.

    Parameters
    ----------
    n_estimators : int
    bootstrap : bool
        Weigh each row, for each tree, by a Poisson count of mean one.
    warm_start : bool
        Keep the last fit's trees and bins, and grow the rest of `n_estimators`.

    The other parameters, and the attributes, are those of `DecisionTreeClassifier`.
    """

    _algorithm = "random_forest_classifier"
    _sql = _FOREST

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: int | float | str | None = "sqrt",
        max_bins: int = 255,
        categorical_features: Any = None,
        bootstrap: bool = True,
        warm_start: bool = False,
        class_weight: Any = None,
        random_state: Any = None,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
    ) -> None:
        self.n_estimators = n_estimators
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.max_features = max_features
        self.max_bins = max_bins
        self.categorical_features = categorical_features
        self.bootstrap = bootstrap
        self.warm_start = warm_start
        self.class_weight = class_weight
        self.random_state = random_state
        self.partitions = partitions
        self.device = device
        self.verbose = verbose


class RandomForestRegressor(_Regressor, _Forest):
    """The mean of many trees' predictions. See `RandomForestClassifier` for the parameters."""

    _algorithm = "random_forest_regressor"
    _sql = _FOREST._replace(task=REGRESSION)

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_features: int | float | str | None = 1.0,
        max_bins: int = 255,
        categorical_features: Any = None,
        bootstrap: bool = True,
        warm_start: bool = False,
        random_state: Any = None,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
    ) -> None:
        self.n_estimators = n_estimators
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.max_features = max_features
        self.max_bins = max_bins
        self.categorical_features = categorical_features
        self.bootstrap = bootstrap
        self.warm_start = warm_start
        self.random_state = random_state
        self.partitions = partitions
        self.device = device
        self.verbose = verbose
