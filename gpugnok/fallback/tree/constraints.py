"""What the splits above a node allow in it: which features, and which values for its leaves."""

from numpy import float64, inf

from gpugnok.fallback.runtime.jit import inner
from gpugnok.fallback.runtime.structs import copy_words
from gpugnok.fallback.tree.state import (
    FEATURE,
    PATH_WORDS,
    RULE,
    Constraint,
    OpenNode,
    Path,
    Tree,
    node_sums,
    path_of,
    record,
)
from gpugnok.ops.tree.binning import BINS
from gpugnok.ops.tree.growth import HESSIAN


@inner
def start_path(path: Path) -> None:
    path.lower, path.upper = -inf, inf
    path.sets = path.first_column = path.second_column = -1


@inner
def allows(tree: Tree, path: Path, own: Constraint) -> bool:
    if path.first_column < 0 or own.column == path.first_column:
        return True
    if tree.pairwise:
        return path.second_column < 0 or own.column == path.second_column
    return path.sets & own.sets != 0


@inner
def clipped(path: Path, value: float) -> float:
    return min(max(value, path.lower), path.upper)


@inner
def clip_children(
    tree: Tree, path: Path, left: int, right: int, a: float, b: float
) -> tuple[float, float, float]:
    """The values of children with these sums within the node's bounds, and the gain that costs."""
    one, other, both = float64(left) / a, float64(right) / b, float64(left + right) / (a + b)
    low, high = clipped(path, one), clipped(path, other)
    one, other, both = one - low, other - high, both - clipped(path, both)
    cost = max(a * (one * one) + b * (other * other) - (a + b) * (both * both), 0.0)
    cost *= 0.0 if tree.entropy else 2.0 if tree.n_classes else 1.0
    return low, high, inf if low == high and (one != 0 or other != 0) else cost


@inner
def clip_nodes(tree: Tree, path: Path, first: int) -> tuple[float, float, float]:
    """The same for a node and the next, which are siblings."""
    left, right, last = node_sums(tree, first), node_sums(tree, first + 1), tree.channels - 1
    a, b = float64(left[HESSIAN]) + tree.l2, float64(right[HESSIAN]) + tree.l2
    return clip_children(tree, path, left[last], right[last], a, b)


@inner
def extend_path(tree: Tree, parent: OpenNode, left: OpenNode, right: OpenNode) -> None:
    split, path = record(tree, parent.number), path_of(tree, left)
    own = tree.constraints[split[FEATURE]]
    copy_words(path, path_of(tree, parent), PATH_WORDS)
    path.sets &= own.sets
    if path.first_column < 0:
        path.first_column = own.column
    elif own.column != path.first_column:
        path.second_column = own.column
    copy_words(path_of(tree, right), path, PATH_WORDS)
    if own.direction and split[RULE] >> 1 != BINS - 1:
        low, high, _ = clip_nodes(tree, path, left.number)
        below, above = (left, right) if own.direction > 0 else (right, left)
        path_of(tree, below).upper = path_of(tree, above).lower = (low + high) / 2
