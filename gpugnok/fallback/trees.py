"""Twins that send rows down grown trees."""

from typing import Any

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.fallback.jit import compiled, inner
from gpugnok.fallback.simd import advance, pointer_to, prefetch
from gpugnok.fallback.twins import Chunk, Twin, twin
from gpugnok.ops.trees import CHILD, FEATURE, LEAF, MASK_WORDS, NODES, RULE, AddTrees, ScaleSums

Pointer = Any

# A tile's bins stay in the first cache while every tree passes over them.
_TILE_ROWS = 512
# Down to this depth most rows are still on their way, so none is worth setting aside.
_LOCKSTEP_DEPTH = 8
_NO_TAGS = np.empty(0, np.int32)


@twin.register
def _(op: AddTrees, width: int, dtype: DType) -> Twin:
    trees, (sums,), bins = op.trees, op.writes, op.reads[0]
    # Arrays from a file may be read-only, for which Numba would compile another copy.
    arrays = trees.nodes, trees.every_mask(), trees.values.astype(dtype, copy=False)
    model = [a if a.flags.carray else a.copy() for a in (*arrays, trees.starts, trees.depths)]

    def run(chunk: Chunk) -> int:
        if op.fresh:
            chunk.fields[sums].fill(0)
        weights = chunk.weights if op.weighted_only else chunk.weights[:0]
        tags = chunk.fields[NODES] if op.from_nodes else _NO_TAGS
        _add_trees(chunk.fields[bins], weights, tags, *model, chunk.fields[sums])
        return int(len(trees) > 0)

    return run


@inner
def _step(table: Pointer, rules: Pointer, row: Pointer, at: int) -> int:
    node = advance(table, 4 * at)
    found = row[node[FEATURE]]
    return node[CHILD] + (rules[node[RULE] * MASK_WORDS + (found >> 5)] >> (found & 31) & 1)


@compiled
def _add_trees(
    bins: Array, weights: Array, tags: Array, nodes: Array, masks: Array, values: Array,
    starts: Array, depths: Array, sums: Array,
) -> None:  # fmt: skip
    """A tile's rows take each step together, so no walk waits for its own loads."""
    (count, pitch), outputs, leaf_size = bins.shape, sums.shape[1], values.shape[1]
    places, rows, rules = np.empty(3 * _TILE_ROWS, np.int64), pointer_to(bins), pointer_to(masks)
    at, numbers = pointer_to(places), advance(pointer_to(places), _TILE_ROWS)
    walking = advance(numbers, _TILE_ROWS)
    for top in range(0, count, _TILE_ROWS):
        tile = 0
        for row in range(top, min(top + _TILE_ROWS, count)):
            numbers[tile] = row
            tile += weights.size == 0 or weights[row] > 0
        for tree in range(len(depths)):
            table, left = advance(pointer_to(nodes), 4 * starts[tree, 0]), 0
            if tags.size:
                for i in range(tile):
                    at[i], walking[left] = tags[numbers[i]] >> 1, i
                    left += tags[numbers[i]] & 1
            else:
                for i in range(tile):
                    prefetch(rows, (numbers[i] + _TILE_ROWS) * pitch)
                    at[i] = _step(table, rules, advance(rows, numbers[i] * pitch), 0)
                for _ in range(1, min(depths[tree], _LOCKSTEP_DEPTH)):
                    for i in range(tile):
                        at[i] = _step(table, rules, advance(rows, numbers[i] * pitch), at[i])
                left = tile * (depths[tree] > _LOCKSTEP_DEPTH)
                for i in range(left):
                    walking[i] = i
            for _ in range(0 if tags.size else _LOCKSTEP_DEPTH, depths[tree]):
                before, left = left, 0
                for k in range(before):
                    i = walking[k]
                    child = _step(table, rules, advance(rows, numbers[i] * pitch), at[i])
                    prefetch(table, 4 * child)
                    walking[left] = i
                    left += child != at[i]
                    at[i] = child

            leaves = advance(pointer_to(values), starts[tree, 1] * leaf_size)
            out = advance(pointer_to(sums), tree * leaf_size % outputs)
            if leaf_size == 1:
                for i in range(tile):
                    out[numbers[i] * outputs] += leaves[table[4 * at[i] + LEAF]]
            else:
                for i in range(tile):
                    leaf = advance(leaves, table[4 * at[i] + LEAF] * leaf_size)
                    for c in range(leaf_size):
                        out[numbers[i] * outputs + c] += leaf[c]
    places[0] = 0  # keeps it alive until here


@twin.register
def _(op: ScaleSums, width: int, dtype: DType) -> Twin:
    def run(chunk: Chunk) -> int:
        scores = op.base + chunk.fields[op.reads[0]].astype(np.float64) / op.divisor
        with np.errstate(over="ignore"):
            scores = np.exp(scores) if op.exponential else scores
            chunk.fields[op.output].reshape(scores.shape)[:] = scores
        return 0

    return run
