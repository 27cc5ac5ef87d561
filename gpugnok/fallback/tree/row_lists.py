"""The steps that keep each slice's rows in order of their nodes."""

from numpy import int64, uint64

from gpugnok.arrays import BLOCK_ROWS
from gpugnok.fallback.common.hashing import mix
from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.fallback.runtime.simd import advance
from gpugnok.fallback.runtime.structs import Words, address, as_indices, as_words, clear_words
from gpugnok.fallback.runtime.team import PLAN
from gpugnok.fallback.tree.constraints import start_path
from gpugnok.fallback.tree.routing import partition_vectors
from gpugnok.fallback.tree.state import (
    BUILT,
    GOES_RIGHT,
    GROUP,
    HESSIAN_MASK,
    OPEN_FIELDS,
    SMALL,
    as_open_node,
    as_tree,
    node_sums,
    open_node,
    path_of,
    record,
    row_order,
    row_range,
)
from gpugnok.ops.tree.growth import COUNT, SPLIT_WORDS


@inner
def times_drawn(key: int, row: int, thresholds: Words, count: int) -> int:
    hashed, times = int64(mix(uint64(key), uint64(row)) >> uint64(32)), int64(count == 0)
    for at in range(count):
        times += hashed >= thresholds[at]
    return times  # type: ignore[return-value]


@compiled
def start_at_root(state: int, task: int, thread: int) -> int:
    tree = as_tree(state)
    root = as_open_node(tree.open)
    if task == PLAN:
        clear_words(tree.nodes, SPLIT_WORDS + tree.channels)
        clear_words(root, OPEN_FIELDS + 2 * tree.n_slices + tree.n_panels)
        if tree.constrained:
            start_path(path_of(tree, root))
        tree.n_nodes = tree.n_leaves = tree.n_open = root.searched = 1
        tree.depth = tree.queue_head = tree.queue_tail = 0
        root.key, root.room, root.histogram = tree.feature_key, tree.n_rows, address(tree.exchange)
        if tree.n_rows <= tree.small_rows:
            root.kind = SMALL
            tree.exchange_words = tree.ranks * tree.n_rows * (1 + tree.row_bytes // 8)
        else:
            root.kind, tree.exchange_words = BUILT, tree.channels * tree.n_cells
            if not tree.shared:
                tree.n_free -= 1
                root.histogram, root.pooled = tree.free[tree.n_free], 1
        node_sums(tree, tree.depth)[COUNT] = tree.n_rows  # a bound, until the root is searched
        tree.cycles = 2 * tree.n_rows
        return tree.n_slices

    piece, outputs, count = tree.slices[task], tree.n_outputs, 0
    pairs, drawn, order = advance(piece.pairs, tree.output), piece.drawn, piece.order
    if tree.n_thresholds:
        key, first, thresholds = tree.row_key, piece.first_row, tree.draw_thresholds
        n_thresholds, multiplied = tree.n_thresholds, HESSIAN_MASK if tree.n_classes else -1
        for row in range(piece.n_rows):
            times, pair = (
                times_drawn(key, first + row, thresholds, n_thresholds),
                pairs[row * outputs],
            )
            drawn[row] = (pair & ~multiplied) * (times > 0) + (pair & multiplied) * times
    elif outputs > 1:
        for row in range(piece.n_rows):
            drawn[row] = pairs[row * outputs]
    for row in range(piece.n_rows):
        order[count] = row
        count += drawn[row] != 0
    row_range(root, task)[1] = count
    return 0


@compiled
def partition_rows(state: int, task: int, thread: int) -> int:
    """Left rows fill the parent's range from its start, and right ones from its stop. So every
    list stays in ascending or descending order, and nothing is copied back."""
    tree = as_tree(state)
    n_pairs = tree.n_open // 2
    if task == PLAN:
        for pair in range(n_pairs):
            tree.cycles += 3 * node_sums(tree, open_node(tree, tree.parents, pair).number)[COUNT]
        return n_pairs * tree.n_slices

    at, pair = task // n_pairs, task % n_pairs
    piece, parent = tree.slices[at], open_node(tree, tree.parents, pair)
    split, start, stop = (
        record(tree, parent.number),
        row_range(parent, at)[0],
        row_range(parent, at)[1],
    )
    mask, group = as_indices(advance(as_words(split), GOES_RIGHT)), int64(split[GROUP])
    rows, out = row_order(piece, parent.depth), row_order(piece, parent.depth + 1)
    tiles, others, whole = piece.tiles, tree.n_groups - 1, piece.n_rows & -BLOCK_ROWS
    column, last_column = group * BLOCK_ROWS, group * (piece.n_rows - whole)

    tiling = tiles, piece.n_rows * tree.n_groups, others, whole, column, last_column
    done, left, right = partition_vectors(rows, out, start, stop, mask, tiling)
    for k in range(done, stop):
        row = int64(rows[k])
        found = tiles[row + (row & -BLOCK_ROWS) * others + (column if row < whole else last_column)]
        goes_right = int64(mask[found >> 5] >> (found & 31) & 1)
        out[left] = out[right - 1] = row
        left, right = left + 1 - goes_right, right - goes_right
    for side in range(2):
        own = row_range(open_node(tree, tree.open, 2 * pair + side), at)
        own[0], own[1] = left if side else start, stop if side else left
    return 0
