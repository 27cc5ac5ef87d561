"""What every tree model shows of itself: its leaves, its nodes, its rules and its SHAP values."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.utils.validation import check_is_fitted

from gpugnok.algos.tree.binning import Binning
from gpugnok.algos.tree.shap import shap_values
from gpugnok.arrays import Array
from gpugnok.engine.partitions import Partitions
from gpugnok.errors import InputError
from gpugnok.estimators.inspection.explanation import Explainable
from gpugnok.estimators.inspection.node_table import node_table, rules
from gpugnok.estimators.inspection.splits import Splits
from gpugnok.ops.tree.ensemble import LEAF, LEAF_RULE, RULE, AddTrees, ScaleSums, Trees

# A node's number passes through the rows' float type, in digits that float32 holds exactly.
_DIGIT = 1 << 24


class TreeInspection(Explainable):
    _trees: Trees
    _binning: Binning
    _base: Array

    def apply(self, X: Any) -> Array:
        """Find the leaf that each row reaches in each tree.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.

        Returns
        -------
        leaves : ndarray of int32
            Each leaf's `node` in `dump_trees`. The shape is (n_samples,) for a decision tree, and
            (n_samples, n_trees) for a forest or a boosted regressor. For a boosted classifier it is
            (n_samples, n_rounds, n_classes), with 1 in place of two classes.
        """
        with self._scoring(X) as (rows, _):
            trees = _numbered(self._trees)
            digits = trees.values.shape[1]
            self._binning.apply(rows)
            rows.map(op := AddTrees(trees, len(self._binning.cuts), len(trees) * digits, True))
            found = rows.fetch(op.writes[0]).astype(np.int32)
        leaves = found if digits == 1 else found[:, ::2] + _DIGIT * found[:, 1::2]
        if not hasattr(self, "n_estimators"):
            return leaves[:, 0]
        by_round = hasattr(self, "classes_") and self._boosts
        return leaves.reshape(len(leaves), -1, len(self._base)) if by_round else leaves

    def dump_trees(self) -> pa.Table:
        """List the nodes of every tree, in the source's column names, levels and units.

        Returns
        -------
        nodes : pyarrow.Table
            A row for each node, with its `tree`, `node`, `depth` and `cover`; in boosting past two
            classes, also its tree's `class`. A split has a `feature`, a `gain`, and the children
            `left` and `right`. A row goes left if its value is at most `threshold` or is among
            `left_levels`; a missing value or an unseen level does if `missing_left`. A leaf has a
            `value`: a prediction, a list of probabilities, or in boosting a term of the raw score.
            The first round's terms include the initial score.
        """
        check_is_fitted(self)
        return self._nodes(0, len(self._trees))[0]

    def export_text(self, tree: int = 0) -> str:
        """Write one tree as nested rules, in the source's column names, levels and units.

        Parameters
        ----------
        tree : int, default=0
            The tree's number, as in `dump_trees`. A negative one counts from the end.

        Returns
        -------
        rules : str
            A line for each branch and each leaf. Thresholds have all their digits.
        """
        check_is_fitted(self)
        if not (count := len(self._trees)):
            raise InputError("the model has no trees, as early stopping kept none of its rounds")
        if isinstance(tree, bool) or not isinstance(tree, Integral) or not -count <= tree < count:
            raise InputError(f"tree must be a number from 0 to {count - 1}, not {tree!r}")
        nodes, splits = self._nodes(tree % count, tree % count + 1)
        classes = None if self._boosts else getattr(self, "classes_", None)
        lines = list(rules(nodes, splits, self._encoding.times if self._encoding else (), classes))
        if "class" in nodes.column_names:
            lines.insert(0, f"# adds to the score of class {nodes['class'][0].as_py()!r}")
        return "\n".join(lines) + "\n"

    @property
    def _boosts(self) -> bool:
        """Whether its trees are added up, rather than averaged."""
        return self._scale(2).divisor == 1

    def _scale(self, rounds: int) -> ScaleSums:
        raise NotImplementedError

    def _nodes(self, first: int, stop: int) -> tuple[pa.Table, Splits]:
        trees, base = self._trees[first:stop], self._base
        values, classes = trees.values.astype(np.float64), getattr(self, "classes_", None)
        if self._boosts:
            tree = np.repeat(np.arange(first, stop), np.diff(trees.starts[:, 1]))
            values = values[:, 0] + np.where(tree < len(base), base[tree % len(base)], 0.0)
        else:
            values = values[:, 0] + base if classes is None else values[:, : len(classes)]
        in_turn = self._boosts and len(base) > 1
        owners = np.roll(classes, -first) if in_turn and classes is not None else None
        splits = Splits.of(trees, self._binning, self._encoding)
        return node_table(trees, splits, self._source_names(), values, owners), splits

    def _shap_values(self, rows: Partitions) -> tuple[Array, Array]:
        trees, outputs = self._trees, len(self._base)
        if len(trees.covers) != len(trees.nodes):
            raise InputError(
                "explain needs to know how many training rows reached each node, which the release "
                "that trained this model did not store; train it again, with no warm start"
            )
        divisor = 1 if self._boosts else len(trees)
        values, expected = shap_values(rows, trees, self._binning, outputs, divisor)
        # A forest of one class has an empty second.
        kept = slice(len(getattr(self, "classes_", self._base))) if outputs > 1 else 0
        return values[:, :, kept], (self._base + expected)[kept]


def _numbered(trees: Trees) -> Trees:
    """The same trees, whose leaves hold the digits of their own node numbers."""
    leaves = np.flatnonzero(trees.nodes[:, RULE] == LEAF_RULE)
    firsts = trees.starts[np.searchsorted(trees.starts[:, 0], leaves, side="right") - 1]
    numbers = np.zeros(len(trees.values), np.int64)
    numbers[firsts[:, 1] + trees.nodes[leaves, LEAF]] = leaves - firsts[:, 0]
    high, low = np.divmod(numbers, _DIGIT)
    return replace(trees, values=np.stack([low, high][: 1 + high.any()], axis=1, dtype=np.float32))
