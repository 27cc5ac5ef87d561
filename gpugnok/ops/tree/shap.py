"""Exact path-dependent SHAP values of trees, by Gauss-Legendre quadrature.

Take a leaf of value v whose path tests D distinct columns. For column j, let o_j be 1 if the row
meets all the path's conditions on j, and let z_j be the share of the training rows that those
conditions pass on. Shapley's weights are Beta integrals, so the leaf gives column i

    v · (o_i − z_i) · ∫₀¹ ∏_{j ≠ i} f_j(t) dt,    where f_j(t) = z_j · (1 − t) + o_j · t.

The integrand has degree D − 1, so ⌈D / 2⌉ points give it exactly. With P = ∏ f_j over all columns,
the term is v · ∫ P · (1 − z_i) / f_i where o_i is 1, and −v · ∫ P / (1 − t) where it is 0.
Each integral adds terms of one sign, so nothing cancels at any depth.
"""

from dataclasses import dataclass

from gpugnok.arrays import Array, ceil_div
from gpugnok.ops.base import OnRowBuffers, RowBuffer
from gpugnok.ops.tree.binning import bins_row_buffer

#: The columns of an edge, which leads from the node PARENT to the node whose number it has. It is
#: taken by the rows that the parent's RULE on its FEATURE sends RIGHT (1) or left (0). SLOT numbers
#: the distinct source columns from the root down, and COLUMN is a place in `Paths.columns`.
PARENT, FEATURE, RULE, RIGHT, SLOT, COLUMN = range(6)
#: The columns of a leaf: its node, the D of its path, and the first output that it adds to.
NODE, SLOTS, OUTPUT = range(3)
#: The columns of a quadrature point: t, 1 − t, its weight, and that over 1 − t.
POINT, COMPLEMENT, WEIGHT, UNMET_WEIGHT = range(4)
#: The CUDA kernel takes this many points at a time, so it rounds their number up.
POINT_GROUP = 4
#: Both kernels take this many rows at a time, and a thread block has this many threads for them.
TILE_ROWS, THREADS = 32, 128
_MOST_SCRATCH_BYTES = 1 << 26


@dataclass(frozen=True, eq=False)
class Paths:
    """Trees arranged for walking up from each leaf. Nodes are numbered across all the trees."""

    #: A row for each node, in int32. A root's PARENT is -1, and a right child follows its sibling.
    edges: Array
    #: For each edge, the z of its column on the path that ends with it.
    shares: Array
    #: The mask of each RULE.
    masks: Array
    #: A row for each leaf that is not a root, in int32.
    leaves: Array
    #: A row for each of those leaves, in float64: its part of the score.
    values: Array
    #: The source columns that the trees split on.
    columns: Array
    #: The quadrature rules end to end. That of q points begins at q · (q − 1) / 2.
    points: Array
    #: The greatest D.
    most_slots: int


@dataclass(frozen=True, eq=False)
class AddShapValues(OnRowBuffers):
    """Add what some trees give each column of each row. No sum runs across rows."""

    paths: Paths
    #: The rows' bins must be those of each feature alone, with no bundles.
    n_features: int
    #: The number of source columns.
    width: int
    outputs: int
    #: Start from zero, rather than from the values so far.
    fresh: bool

    @property
    def output(self) -> RowBuffer:
        return RowBuffer("shap values", "float64", (self.width * self.outputs,))

    @property
    def reads(self) -> tuple[RowBuffer, ...]:
        return (bins_row_buffer(self.n_features), *(() if self.fresh else self.writes))

    @property
    def writes(self) -> tuple[RowBuffer, ...]:
        return (self.output,)

    @property
    def thread_bytes(self) -> int:
        """The scratch of a thread of the CUDA kernel: its sums, and an edge for each slot."""
        return 8 * len(self.paths.columns) * self.outputs + 4 * self.paths.most_slots

    def most_blocks(self, rows: int) -> int:
        """As many thread blocks as the rows can use, and a fixed amount of scratch allows."""
        allowed = _MOST_SCRATCH_BYTES // max(THREADS * self.thread_bytes, 1)
        return max(min(ceil_div(rows, TILE_ROWS), allowed), 1)

    def scratch_bytes(self, rows: int) -> int:
        return self.most_blocks(rows) * THREADS * self.thread_bytes
