"""What decision trees, forests and boosting share: their settings, their columns, and scoring."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from gpugnok.algos.tree import binning
from gpugnok.algos.tree.binning import Binning
from gpugnok.algos.tree.grower import Grower, turn_words
from gpugnok.algos.tree.quantization import power_of_two_under
from gpugnok.arrays import Array, ceil_div
from gpugnok.config import current_config, is_count
from gpugnok.data.binding import listed
from gpugnok.data.statistics import Statistics
from gpugnok.data.targets import as_labels
from gpugnok.engine.partitions import Partitions
from gpugnok.errors import InputError
from gpugnok.estimators import export
from gpugnok.estimators.inspection.trees import TreeInspection
from gpugnok.estimators.shared import parameters, tree_constraints
from gpugnok.estimators.shared.base import FitSize, Training
from gpugnok.estimators.shared.predicting import Classes, Classifier, Regressor
from gpugnok.ops.base import RowBuffer
from gpugnok.ops.tree.binning import BINS, WORD_BINS
from gpugnok.ops.tree.ensemble import AddTrees, ScaleSums, Trees
from gpugnok.ops.tree.gradients import LossKind, TreeObjective
from gpugnok.ops.tree.growth import CONSTRAINT, GRADIENT, Growth, SplitParameters

if TYPE_CHECKING:
    import treelite

# A row's drawn pair, its node and two places in lists; and then a pair for each output.
_ROW_BYTES, _PAIR_BYTES = 8 + 4 + 8, 8
# A turn's histograms live beside those that are kept for subtraction, which may take twice as much.
_TURNS_KEPT = 3


class TreeModel(TreeInspection):
    """A *round* is one tree, or in boosting past two classes one for each class."""

    _native = True
    _format_version = 2
    _stored: ClassVar[tuple[str, ...]] = ("classes_", "_trees", "_binning", "_base", "_gains")
    #: Whether a histogram has a sum for each class, rather than one of gradients.
    _by_class: ClassVar[bool] = False

    max_depth: int | None
    min_samples_split: float
    min_samples_leaf: float
    max_features: int | float | str | None
    max_bins: int
    categorical_features: Any
    random_state: Any
    max_leaf_nodes: int | None
    monotonic_cst: Any
    # A model whose constructor lacks one of these has it turned off.
    criterion: str = "squared_error"
    min_impurity_decrease: float = 0.0
    interaction_cst: Any = None
    min_child_weight: float = 0.0
    n_jobs: int | None = None
    splitter: str = "best"
    ccp_alpha: float = 0.0

    _trees: Trees
    _binning: Binning
    #: What each output's sum of leaves is added to.
    _base: Array
    _gains: Array

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    @property
    def feature_importances_(self) -> Array:
        """Each column's share of the gain of all splits; zeros if there was no split."""
        check_is_fitted(self)
        return self._gains / (self._gains.sum() or 1)

    @property
    def max_features_(self) -> int:
        return _columns_searched(self.max_features, self.n_features_in_)

    def to_treelite(self) -> "treelite.Model":
        """Convert the fitted trees to Treelite, which nvForest and TL2cgen read.

        It needs the `treelite` package.

        Returns
        -------
        model : treelite.Model
            It takes one float64 matrix, with the training columns in order and NaN for missing
            values. Text is given as its position in `model.attributes["levels"][column]`, and
            times as days since 1970-01-01. It gives predictions, or classes' probabilities.
        """
        check_is_fitted(self)
        export.refuse_transform(self, "Treelite")
        export.require("treelite")
        from gpugnok.estimators.export.treelite_model import to_treelite

        return to_treelite(self)

    @property
    def _round_trees(self) -> int:
        return len(self._base) // self._trees.values.shape[1]

    @property
    def _rounds(self) -> int:
        return len(self._trees) // self._round_trees

    def _categorical_columns(self) -> Sequence[Any]:
        return listed(self.categorical_features)

    def _bytes(self, size: FitSize) -> int:
        bins = min(parameters.count_or_one(self.max_bins) + 1, BINS)
        channels, outputs = (size.outputs, 1) if self._by_class else (1, size.outputs)
        histogram = size.width * bins * (GRADIENT + channels)
        nodes = 2 ** min(parameters.count_or_one(self.max_depth or 30) - 1, 30)
        turn = turn_words(size.rows, 1 + ceil_div(size.width, WORD_BINS)) + histogram
        row_bytes = _ROW_BYTES + _PAIR_BYTES * outputs
        return size.device_rows * row_bytes + _TURNS_KEPT * 8 * min(nodes * histogram, turn)

    def _planner(
        self, draw_thresholds: Array, cat_smooth: float = 10.0
    ) -> Callable[[Training, TreeObjective, bool], Grower]:
        """Check the settings at once. What it gives bins the rows, anew or as the last were."""
        depth = -1 if self.max_depth is None else parameters.count("max_depth", self.max_depth)
        least = {name: getattr(self, name) for name in ("min_samples_split", "min_samples_leaf")}
        for name, given in least.items():
            if not is_count(given) and not (_is_share(given) and given < 1):
                raise InputError(f"{name} must be a count, or a share below 1; not {given!r}")
        if not is_count(self.max_bins) or not 2 <= self.max_bins < BINS:
            raise InputError(f"max_bins must be from 2 to {BINS - 1}, not {self.max_bins!r}")
        _columns_searched(self.max_features, 1)
        if (leaves := self.max_leaf_nodes) is not None and not (is_count(leaves) and leaves > 1):
            raise InputError(
                f"max_leaf_nodes must be None or a count of at least 2, not {leaves!r}"
            )
        entropy = self._uses_entropy()
        nearest = "max_features searches columns that are drawn at random"
        parameters.supported("splitter", self.splitter, ("best",), nearest)
        nearest = "trees are not pruned, so limit their growth by max_leaf_nodes"
        parameters.supported("ccp_alpha", self.ccp_alpha, (0,), nearest)
        min_gain = parameters.non_negative("min_impurity_decrease", self.min_impurity_decrease)
        min_hessian = parameters.non_negative("min_child_weight", self.min_child_weight)
        seed = parameters.seed(self.random_state)

        def plan(run: Training, objective: TreeObjective, resume: bool) -> Grower:
            rows, constraints = run.rows, self._constraints(run, objective)
            split_rows, leaf_rows = (_rows_meant(given, rows) for given in least.values())
            most_leaves = min(rows.count // leaf_rows, 2**depth if 0 <= depth < 64 else rows.count)
            # A limit that cannot bind leaves the same tree, which grows faster without it.
            max_leaves = int(leaves) if leaves and leaves < most_leaves else 0
            if rows.on_cpu:
                from gpugnok.fallback.tree.ahead import compile_for_trees

                general, cores = entropy or len(constraints) > 0, current_config().thread_count
                compile_for_trees(rows.dtype, objective.kind, general, max_leaves > 0, cores)
            # A warm start adds the earlier trees to the rows, which takes bins with no bundles.
            bins, usage = (
                (self._binning, None)
                if resume
                else binning.learn(rows, run.table.levels, self.max_bins)
            )
            n_classes = len(objective.base) * (objective.kind == LossKind.CLASSES)
            (n_outputs,), layout = objective.pairs.shape, bins.apply_for_training(rows, usage)
            max_features = _columns_searched(self.max_features, len(bins.cuts))
            splits = SplitParameters(
                max_depth=min(depth, rows.count),
                min_samples_split=min(max(split_rows, 2 * leaf_rows), rows.count + 1),
                min_samples_leaf=min(leaf_rows, rows.count),
                max_features=max_features,
                # Shuffling also settles ties by chance, which keeps trees on drawn rows apart.
                shuffle=max_features < len(bins.cuts) or len(draw_thresholds) > 0,
                cat_smooth=cat_smooth,
                # These two are in the source's units, until the pairs' are known.
                min_child_hessian=min_hessian,
                min_gain=min_gain,
                max_leaves=max_leaves,
                entropy=entropy,
                pairwise=isinstance(self.interaction_cst, str)
                and self.interaction_cst == "pairwise",
            )
            by_feature = constraints[bins.columns] if len(constraints) else constraints
            growth = Growth(layout, rows.count, n_outputs, n_classes, draw_thresholds, by_feature)
            return Grower(bins, growth, splits, seed)

        return plan

    def _uses_entropy(self) -> bool:
        if self._by_class:
            criteria = ("gini", "entropy", "log_loss")
            return parameters.choice("criterion", self.criterion, criteria) != "gini"
        if self.criterion != "deprecated":  # the default of scikit-learn's boosting
            nearest = "gradient boosting has other losses, such as 'absolute_error' and 'poisson'"
            criteria_of_numbers = ("squared_error", "friedman_mse")
            parameters.supported("criterion", self.criterion, criteria_of_numbers, nearest)
        return False

    def _constraints(self, run: Training, objective: TreeObjective) -> Array:
        """One for each column, or none if nothing is constrained."""
        given = self.monotonic_cst, self.interaction_cst
        found = tree_constraints.by_column(*given, run.table.names, run.table.levels)
        is_monotone = found["direction"].any()
        if is_monotone and (classes := len(objective.base)) > 2:
            raise InputError(
                f"monotonic_cst needs a regression or two classes, but y has {classes}"
            )
        return found if is_monotone or self.interaction_cst is not None else np.empty(0, CONSTRAINT)

    def _gains_by_column(self, bins: Binning, gains: Array, resume: bool) -> Array:
        """From those of the features, with the last fit's if it is resumed."""
        return np.bincount(bins.columns, gains) + (self._gains if resume else 0.0)

    def _scale(self, rounds: int) -> ScaleSums:
        """What makes scores of the sums of this many rounds."""
        raise NotImplementedError

    def _staged_scores(
        self,
        rows: Partitions,
        stops: Iterable[int],
        weighted_only: bool = False,
        offset: bool = False,
    ) -> Iterator[RowBuffer]:
        """The scores after each of these ascending numbers of rounds. Rows are binned once."""
        self._binning.apply(rows)
        done, step = 0, self._round_trees
        for stop in stops:
            trees = self._trees[done * step : stop * step]
            rows.map(
                AddTrees(trees, len(self._binning.cuts), len(self._base), not done, weighted_only)
            )
            rows.map(op := replace(self._scale(stop), offset=offset))
            yield op.output
            done = stop

    def _raw_scores(self, rows: Partitions) -> RowBuffer:
        return next(self._staged_scores(rows, [self._rounds]))

    def _validation_scores(self, rows: Partitions, stops: Sequence[int]) -> Iterable[RowBuffer]:
        return self._staged_scores(rows, stops or [self._rounds], weighted_only=True)

    def _prefix(self, rounds: int) -> Self:
        model = copy.copy(self)
        model._trees = self._trees[: rounds * self._round_trees]
        return model

    def _check_restored(self) -> None:
        self._trees = Trees(**self._trees)  # type: ignore[arg-type]
        self._binning = Binning.restored(**self._binning)  # type: ignore[arg-type]
        self._binning.check(self.n_features_in_)
        self._trees.check(len(self._binning.cuts))
        outputs, leaf_size = self._outputs()
        if self._base.shape != (outputs,) or self._base.dtype != np.float64:
            raise ValueError("the base does not fit the outputs")
        if self._trees.values.shape[1] != leaf_size or len(self._trees) % self._round_trees:
            raise ValueError("the trees do not fit the outputs")
        if self._gains.shape != (self.n_features_in_,):
            raise ValueError("the gains do not fit the columns")

    def _outputs(self) -> tuple[int, int]:
        """How many sums a row has, and how many values a leaf."""
        return 1, 1


class TreeClassifier(Classifier, TreeModel):
    @property
    def n_classes_(self) -> int:
        return len(self.classes_)

    def _class_weights(self, classes: Classes) -> Array:
        """Empty if all are one, which spares the kernels a lookup."""
        return classes.weights[: 0 if np.all(classes.weights == 1) else None]


class TreeRegressor(Regressor, TreeModel):
    def _target(self, run: Training) -> Statistics:
        assert run.targets and run.targets.statistics
        if run.targets.table.width - (run.targets.offsets is not None) > 1:
            raise InputError(
                f"y should be a 1d array, but has {run.targets.table.width} columns; "
                "fit a model for each"
            )
        if not run.targets.flat and run.targets.table.names is None:
            as_labels(np.zeros((1, 1)), "y")  # for its warning about a column vector
        return run.targets.statistics


def unit_for(reach: float) -> float:
    return power_of_two_under(1.0, reach)


def _is_share(given: Any) -> bool:
    return isinstance(given, Real) and not isinstance(given, bool) and 0 < float(given) <= 1


def _rows_meant(given: Any, rows: Partitions) -> int:
    """A share is of the rows that have weight."""
    if is_count(given):
        return int(given)
    weights = rows.placement.weights
    return math.ceil(given * (rows.count if weights is None else np.count_nonzero(weights)))


def _columns_searched(given: Any, width: int) -> int:
    if given is None:
        return width
    if isinstance(given, str) and given in ("sqrt", "log2"):
        return max(int(math.sqrt(width) if given == "sqrt" else math.log2(width)), 1)
    if is_count(given):
        return min(int(given), width)
    if _is_share(given):
        return max(int(float(given) * width), 1)
    raise InputError(
        f"max_features must be a count, a share up to 1.0, 'sqrt', 'log2' or None, not {given!r}"
    )
