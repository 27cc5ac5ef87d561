"""Grown trees, and the passes that send rows down them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

import numpy as np

from gpugnok.arrays import Array
from gpugnok.ops.base import OnRowBuffers, RowBuffer
from gpugnok.ops.tree.binning import BINS, bins_row_buffer

#: The columns of a node. A row goes to CHILD, or to the node after it if the RULE says "right".
FEATURE, RULE, CHILD, LEAF = range(4)

#: Rule 2t + m sends the bins above t to the right, and missing values too if m is 1. The rules
#: from here on are a model's own sets of categories.
THRESHOLD_RULES = 2 * BINS
#: A leaf sends every row left, and is its own child.
LEAF_RULE = 2 * (BINS - 1)
#: A rule's mask has a bit for each bin that goes right, in this many 32-bit words.
MASK_WORDS = BINS // 32
_NOTHING = np.empty(0, np.float32)


@cache
def _threshold_masks() -> Array:
    rules = np.arange(THRESHOLD_RULES)
    right = np.arange(BINS) > rules[:, None] // 2
    right[:, 0] = rules % 2
    return np.packbits(right, axis=1, bitorder="little").view("<u4")


@dataclass(frozen=True, eq=False)
class Trees:
    """Trees end to end. CHILD and LEAF count from their own tree's first node and first leaf."""

    nodes: Array
    #: The masks of the rules from `THRESHOLD_RULES` on.
    masks: Array
    #: A row for each leaf: one value, or one for each class.
    values: Array
    #: Each tree's first node and first leaf, and then the ends.
    starts: Array
    depths: Array
    #: For each node, in float32: the weight of the training rows that reached it, or in boosting by
    #: a loss whose hessian varies, their number; and the gain of its split. Trees of format 1 have
    #: neither, and then both are empty.
    covers: Array = field(default_factory=lambda: _NOTHING)
    gains: Array = field(default_factory=lambda: _NOTHING)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"covers": _NOTHING, "gains": _NOTHING} | state)

    def __len__(self) -> int:
        return len(self.depths)

    def __getitem__(self, part: slice) -> Self:
        first, stop, _ = part.indices(len(self))
        starts = self.starts[first : stop + 1]
        (node, leaf), (node_stop, leaf_stop) = starts[0], starts[-1]
        nodes, values = self.nodes[node:node_stop], self.values[leaf:leaf_stop]
        masks = self.masks[: max(nodes[:, RULE].max(initial=0) + 1 - THRESHOLD_RULES, 0)]
        statistics = self.covers[node:node_stop], self.gains[node:node_stop]
        return type(self)(
            nodes, masks, values, starts - starts[0], self.depths[first:stop], *statistics
        )

    @classmethod
    def none(cls) -> Self:
        nodes, masks = np.empty((0, 4), np.int32), np.empty((0, MASK_WORDS), np.uint32)
        return cls(
            nodes, masks, np.empty((0, 1)), np.zeros((1, 2), np.int64), np.empty(0, np.int32)
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        if len(parts) > 1:
            parts = [part for part in parts if len(part)] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        nodes = np.concatenate([part.nodes for part in parts])
        masks_before = np.cumsum([0, *(len(part.masks) for part in parts[:-1])], dtype=np.int32)
        shifts = np.repeat(masks_before, [len(part.nodes) for part in parts])
        nodes[:, RULE] += shifts * (nodes[:, RULE] >= THRESHOLD_RULES)
        sizes = np.concatenate([[[0, 0]], *(np.diff(part.starts, axis=0) for part in parts)])
        known = parts if all(len(part.covers) for part in parts) else []
        return cls(
            nodes,
            np.concatenate([part.masks for part in parts]),
            np.concatenate([part.values for part in parts]),
            np.cumsum(sizes, axis=0),
            np.concatenate([part.depths for part in parts]),
            np.concatenate([_NOTHING, *(part.covers for part in known)]),
            np.concatenate([_NOTHING, *(part.gains for part in known)]),
        )

    def every_mask(self) -> Array:
        plain = _threshold_masks()
        return np.concatenate([plain, self.masks]) if len(self.masks) else plain

    def check(self, n_features: int) -> None:
        """Raise ValueError unless every walk stays in bounds. The passes do not check."""
        nodes, sizes = self.nodes, np.diff(self.starts, axis=0)
        kinds = [array.dtype.name for array in (nodes, self.masks, self.starts, self.depths)]
        if (
            kinds != ["int32", "uint32", "int64", "int32"]
            or self.values.dtype.kind != "f"
            or (nodes.shape[1:], self.masks.shape[1:], self.values.ndim) != ((4,), (MASK_WORDS,), 2)
            or sizes.shape != (*self.depths.shape, 2)
            or self.starts[[0, -1]].tolist() != [[0, 0], [len(nodes), len(self.values)]]
            or sizes.min() < 1
            or {self.covers.shape, self.gains.shape} not in ({(0,)}, {(len(nodes),)})
            or np.any(self.depths > sizes[:, 0])
        ):
            raise ValueError("the trees' arrays do not fit one another")
        own_nodes, own_leaves = np.repeat(sizes, sizes[:, 0], axis=0).T
        rules = THRESHOLD_RULES + len(self.masks)
        limits = n_features, rules, own_nodes - (nodes[:, RULE] != LEAF_RULE), own_leaves
        if nodes.min() < 0 or any(np.any(c >= top) for c, top in zip(nodes.T, limits, strict=True)):
            raise ValueError("a tree's node points outside the model")


@cache
def sums_row_buffer(outputs: int) -> RowBuffer:
    """Each row's sums of leaf values. They leave out the model's base, which would blur them."""
    return RowBuffer("sums", None, (outputs,))


@dataclass(frozen=True, eq=False)
class AddTrees(OnRowBuffers):
    """Add each row's leaves to its sums, tree by tree.

    Where leaves have one value and there are more outputs, the trees take the outputs in turn.
    With no trees it reads no bins.
    """

    trees: Trees
    #: The rows' bins must be those of each feature alone, with no bundles.
    n_features: int
    outputs: int
    #: Start from zero, rather than from the sums so far.
    fresh: bool
    #: Rows of no weight may be passed over.
    weighted_only: bool = False
    #: A line for each tree, whose leaves then have several values: a key and a threshold. A tree is
    #: added only to the rows whose hash has an upper half below it, which it did not draw.
    out_of_bag: Array | None = None

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        earlier = () if self.fresh else self.writes
        return (bins_row_buffer(self.n_features), *earlier) if len(self.trees) else earlier

    @property
    def writes(self) -> tuple[RowBuffer, ...]:
        return (sums_row_buffer(self.outputs),)


@dataclass(frozen=True, eq=False)
class ScaleSums(OnRowBuffers):
    """base + sums / divisor + offset, or its exponential."""

    base: Array
    divisor: int = 1
    exponential: bool = False
    #: Whether the last target is an offset. There is then one output.
    offset: bool = False

    @property
    def output(self) -> RowBuffer:
        return RowBuffer("scores", None, () if len(self.base) == 1 else (len(self.base),))

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        return (sums_row_buffer(len(self.base)),)

    @property
    def writes(self) -> tuple[RowBuffer, ...]:
        return (self.output,)
