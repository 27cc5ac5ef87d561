"""Twins that send rows down grown trees."""

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.fallback.jit import compiled
from gpugnok.fallback.simd import advance, pointer_to, prefetch
from gpugnok.fallback.twins import Chunk, Twin, twin
from gpugnok.ops.trees import CHILD, FEATURE, LEAF, MASK_WORDS, RULE, AddTrees, ScaleSums

# A tile's bins stay in the first cache while every tree passes over them.
_TILE_ROWS = 512
# Down to this depth most rows are still on their way, so none is worth setting aside.
_LOCKSTEP_DEPTH = 8


@twin.register
def _(op: AddTrees, width: int, dtype: DType) -> Twin:
    trees, (sums,), bins = op.trees, op.writes, op.reads[0]
    # Arrays from a file may be read-only, for which Numba would compile another copy.
    arrays = trees.nodes, trees.every_mask(), trees.values.astype(dtype, copy=False)
    model = [np.require(array, None, ["C", "W"]) for array in (*arrays, trees.starts, trees.depths)]
    places = np.empty((2, _TILE_ROWS), np.int64)

    def run(chunk: Chunk) -> int:
        if op.fresh:
            chunk.fields[sums].fill(0)
        _add_trees(chunk.fields[bins], *model, places, chunk.fields[sums])
        return int(len(trees) > 0)

    return run


@compiled
def _add_trees(
    bins: Array, nodes: Array, masks: Array, values: Array, starts: Array, depths: Array,
    places: Array, sums: Array,
) -> None:  # fmt: skip
    """A tile's rows take each step together, so no walk waits for its own loads."""
    (count, pitch), outputs, leaf_size = bins.shape, sums.shape[1], values.shape[1]
    rules, at = pointer_to(masks), pointer_to(places)
    walking = advance(at, _TILE_ROWS)
    for top in range(0, count, _TILE_ROWS):
        tile, rows = min(_TILE_ROWS, count - top), advance(pointer_to(bins), top * pitch)
        for tree in range(len(depths)):
            table = advance(pointer_to(nodes), 4 * starts[tree, 0])
            column, root = advance(rows, table[FEATURE]), advance(rules, table[RULE] * MASK_WORDS)
            for i in range(tile):
                found = column[i * pitch]
                at[i] = table[CHILD] + (root[found >> 5] >> (found & 31) & 1)
            for level in range(1, min(depths[tree], _LOCKSTEP_DEPTH)):
                coming = tile * pitch if level == 1 and tree == 0 else 0
                for i in range(tile):
                    prefetch(rows, i * pitch + coming)
                    node = advance(table, 4 * at[i])
                    found = rows[i * pitch + node[FEATURE]]
                    word = rules[node[RULE] * MASK_WORDS + (found >> 5)]
                    at[i] = node[CHILD] + (word >> (found & 31) & 1)
            left = tile * (depths[tree] > _LOCKSTEP_DEPTH)
            for i in range(left):
                walking[i] = i
            for _ in range(_LOCKSTEP_DEPTH, depths[tree]):
                before, left = left, 0
                for k in range(before):
                    i = walking[k]
                    node = advance(table, 4 * at[i])
                    found = rows[i * pitch + node[FEATURE]]
                    word = rules[node[RULE] * MASK_WORDS + (found >> 5)]
                    child = node[CHILD] + (word >> (found & 31) & 1)
                    prefetch(table, 4 * child)
                    walking[left] = i
                    left += child != at[i]
                    at[i] = child

            leaves = advance(pointer_to(values), starts[tree, 1] * leaf_size)
            out = advance(pointer_to(sums), top * outputs + tree * leaf_size % outputs)
            if leaf_size == 1:
                for i in range(tile):
                    out[i * outputs] += leaves[table[4 * at[i] + LEAF]]
            else:
                for i in range(tile):
                    leaf = advance(leaves, table[4 * at[i] + LEAF] * leaf_size)
                    for c in range(leaf_size):
                        out[i * outputs + c] += leaf[c]


@twin.register
def _(op: ScaleSums, width: int, dtype: DType) -> Twin:
    def run(chunk: Chunk) -> int:
        scores = op.base + chunk.fields[op.reads[0]].astype(np.float64) / op.divisor
        with np.errstate(over="ignore"):
            scores = np.exp(scores) if op.exponential else scores
            chunk.fields[op.output].reshape(scores.shape)[:] = scores
        return 0

    return run
