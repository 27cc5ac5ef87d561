"""A tree model as both formats take it: nodes that compare float64 values, and leaves."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from gpugnok.algos.tree.binning import Binning
from gpugnok.arrays import Array, DType
from gpugnok.estimators.inspection.splits import thresholds_of
from gpugnok.estimators.shared.predicting import Classifier
from gpugnok.estimators.shared.trees import TreeModel
from gpugnok.ops.tree.ensemble import FEATURE, LEAF_RULE, RULE, ScaleSums, Trees


class Ensemble(NamedTuple):
    #: There is at least one for each output.
    trees: Trees
    binning: Binning
    #: From sums of leaves to scores, with the loss's inverse link, as the model predicts.
    scale: ScaleSums
    #: What the model computes in, when it is given float64.
    dtype: DType
    #: For each node: whether it splits, and whether it splits a category.
    is_split: Array
    is_categorical: Array
    #: For each node: a number goes left if it is at most this. It is 0 where no number is split.
    thresholds: Array
    missing_left: Array
    #: Each rule's mask of the bins that go right.
    masks: Array

    @classmethod
    def of(cls, model: TreeModel) -> Self:
        trees, binning, scale = model._trees, model._binning, model._scale(model._rounds)
        if not len(trees):  # early stopping may keep no round
            trees = Trees.joined([_lone_leaf()] * len(scale.base))
        if isinstance(model, Classifier) and len(model.classes_) == 1:  # the second is padding
            trees = replace(trees, values=trees.values[:, :1])
            scale = replace(scale, base=scale.base[:1])
        rules, masks = trees.nodes[:, RULE], trees.every_mask()
        is_split = rules != LEAF_RULE
        is_categorical = is_split & binning.categorical[trees.nodes[:, FEATURE]]
        thresholds = np.where(is_split & ~is_categorical, thresholds_of(trees, binning), 0.0)
        dtype = np.dtype(np.float64) if model._encoding is None else model._encoding.dtype
        if dtype == np.float32:
            thresholds = _before_rounding(thresholds)
        missing_left = masks[rules, 0] & 1 == 0
        return cls(
            trees, binning, scale, dtype, is_split, is_categorical, thresholds, missing_left, masks
        )

    def tree_outputs(self) -> Array:
        """The output that each tree adds to, where leaves have one value."""
        return np.arange(len(self.trees)) % len(self.scale.base)

    def bins_of_codes(self, feature: int, levels: int) -> Array:
        return 1 + np.searchsorted(self.binning.cuts[feature], np.arange(levels))

    def goes_right(self, nodes: Array) -> Array:
        """A row for each of these nodes, and a column for each bin."""
        words = self.masks[self.trees.nodes[nodes, RULE]].astype("<u4")
        return np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").view(bool)


def _lone_leaf() -> Trees:
    nodes, starts = np.zeros((1, 4), np.int32), np.array([[0, 0], [1, 1]])
    nodes[:, RULE] = LEAF_RULE
    return Trees(nodes, Trees.none().masks, np.zeros((1, 1)), starts, np.zeros(1, np.int32))


@np.errstate(over="ignore")
def _before_rounding(thresholds: Array) -> Array:
    """The greatest float64 values that are at most the thresholds once rounded to float32."""
    near = thresholds.astype(np.float32)
    below = np.where(near > thresholds, np.nextafter(near, np.float32(-np.inf)), near)
    middle = (below.astype(np.float64) + np.nextafter(below, np.float32(np.inf))) / 2
    return np.where(middle.astype(np.float32) > below, np.nextafter(middle, -np.inf), middle)
