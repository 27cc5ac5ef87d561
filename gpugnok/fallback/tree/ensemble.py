"""CPU kernels that send rows down grown trees."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types

from gpugnok.arrays import Array, DType
from gpugnok.fallback.common.hashing import mix
from gpugnok.fallback.runtime.dispatch import Chunk, CpuKernel, cpu_kernel
from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.fallback.runtime.simd import advance, broadcast, pointer_to, prefetch, typed_intrinsic
from gpugnok.ops.tree.binning import bins_row_buffer
from gpugnok.ops.tree.ensemble import (
    CHILD,
    FEATURE,
    LEAF,
    LEAF_RULE,
    MASK_WORDS,
    RULE,
    THRESHOLD_RULES,
    AddTrees,
    ScaleSums,
    Trees,
)

Pointer = Any

# A tile's bins stay in the first cache while every tree passes over them.
_TILE_ROWS = 512
# Between a tile's columns: not a power of two, at which they would crowd one set of the cache.
_PITCH = _TILE_ROWS + 64
# Down to this depth most rows are still on their way, so none is worth setting aside.
_LOCKSTEP_DEPTH = 8
# A small tree of thresholds is *swept*: each of its nodes in turn moves those rows of a vector that
# are at it, a byte to a row. That needs the tile's bins by column, which this many trees repay for
# each column.
_MOST_SWEPT_NODES, _SWEPT_ROWS, _TREES_A_COLUMN = 255, 128, 0.1
# A sweep costs the same however few rows it moves, so fewer than this walk.
_LEAST_SWEPT_ROWS = 32


@cpu_kernel.register
def _(op: AddTrees, width: int, dtype: DType) -> CpuKernel:
    trees, (sums,), bins = op.trees, op.writes, bins_row_buffer(op.n_features)
    # Arrays from a file may be read-only, for which Numba would compile another copy.
    arrays = trees.nodes, trees.every_mask(), trees.values.astype(dtype, copy=False)
    swept = _swept(trees, op.n_features)
    model = [a if a.flags.carray else a.copy() for a in (*arrays, trees.starts, trees.depths)]
    draws = np.empty((0, 2), np.uint64) if op.out_of_bag is None else op.out_of_bag.copy()

    def run(chunk: Chunk) -> int:
        if op.fresh:
            chunk.row_buffers[sums].fill(0)
        if not len(trees):
            return 0
        weights = chunk.weights if op.weighted_only else chunk.weights[:0]
        own_bins, own_sums = chunk.row_buffers[bins], chunk.row_buffers[sums]
        own_swept = swept if chunk.count >= _LEAST_SWEPT_ROWS else swept[:0]
        _add_trees(own_bins, weights, *model, own_swept, draws, chunk.first_row, own_sums)
        return 1

    return run


def _swept(trees: Trees, width: int) -> Array:
    """Which trees to sweep; empty for none."""
    if len(trees) <= 1 + width * _TREES_A_COLUMN:
        return np.empty(0, bool)
    plain = np.maximum.reduceat(trees.nodes[:, RULE], trees.starts[:-1, 0]) < THRESHOLD_RULES
    swept = plain & (np.diff(trees.starts[:, 0]) <= _MOST_SWEPT_NODES)
    return swept if swept.sum() > 1 + width * _TREES_A_COLUMN else swept[:0]


@typed_intrinsic
def _sweep(_: Any, places: Any, column: Any, node: Any, child: Any, rule: Any) -> Any:
    """Taking the rule's last bit from both sides wraps a missing value round to the far right."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        byte, (node, child, rule) = ir.IntType(8), values[2:]
        vector, missing = ir.VectorType(byte, _SWEPT_ROWS), builder.and_(rule, rule.type(1))
        last_left = builder.sub(builder.lshr(rule, rule.type(1)), missing)
        node, child, missing, last_left = (
            broadcast(builder, builder.trunc(value, byte), _SWEPT_ROWS)
            for value in (node, child, missing, last_left)
        )
        pointers = [builder.bitcast(pointer, vector.as_pointer()) for pointer in values[:2]]
        at, bins = (builder.load(pointer, align=1, typ=vector) for pointer in pointers)
        right = builder.icmp_unsigned(">", builder.sub(bins, missing), last_left)
        moved = builder.add(child, builder.zext(right, vector))
        here = builder.icmp_unsigned("==", at, node)
        builder.store(builder.select(here, moved, at), pointers[0], align=1)

    return types.void(places, column, types.int64, types.int64, types.int64), emit


@inner
def _step(table: Pointer, rules: Pointer, row: Pointer, at: int) -> int:
    node = advance(table, 4 * at)
    found = row[node[FEATURE]]
    return node[CHILD] + (rules[node[RULE] * MASK_WORDS + (found >> 5)] >> (found & 31) & 1)


def signature(dtype: DType) -> tuple[Any, ...]:
    """That of `_add_trees`, for compiling it ahead."""
    real, word = from_dtype(dtype), types.int64
    weights = types.Array(real, 1, "C", readonly=True)
    model = types.int32[:, ::1], types.uint32[:, ::1], real[:, ::1], word[:, ::1]
    rest = types.int32[::1], types.boolean[::1], types.uint64[:, ::1], word, real[:, ::1]
    return types.uint8[:, ::1], weights, *model, *rest


@compiled
def _add_trees(
    bins: Array, weights: Array, nodes: Array, masks: Array, values: Array,
    starts: Array, depths: Array, swept: Array, draws: Array, first_row: int, sums: Array,
) -> None:  # fmt: skip
    """A tile's rows take each step together, so no walk waits for its own loads."""
    (count, pitch), outputs, leaf_size = bins.shape, sums.shape[1], values.shape[1]
    places, rows, rules = np.empty(3 * _TILE_ROWS, np.int64), pointer_to(bins), pointer_to(masks)
    at, numbers = pointer_to(places), advance(pointer_to(places), _TILE_ROWS)
    walking, turned = (
        advance(numbers, _TILE_ROWS),
        np.empty((1 + pitch * (swept.size > 0)) * _PITCH, np.uint8),
    )
    reached, columns = pointer_to(turned), advance(pointer_to(turned), _PITCH)
    for top in range(0, count, _TILE_ROWS):
        tile = 0
        for row in range(top, min(top + _TILE_ROWS, count)):
            numbers[tile] = row
            tile += weights.size == 0 or weights[row] > 0
        for i in range(tile if swept.size else 0):
            prefetch(rows, (numbers[i] + _TILE_ROWS) * pitch)
            for j in range(pitch):
                columns[j * _PITCH + i] = rows[numbers[i] * pitch + j]
        for tree in range(len(depths)):
            table, left = advance(pointer_to(nodes), 4 * starts[tree, 0]), 0
            if swept.size and swept[tree]:
                for i in range(_TILE_ROWS):
                    reached[i] = 0
                for k in range(starts[tree + 1, 0] - starts[tree, 0]):
                    feature, rule, child = (
                        table[4 * k + FEATURE],
                        table[4 * k + RULE],
                        table[4 * k + CHILD],
                    )
                    column = advance(columns, feature * _PITCH)
                    for i in range(0, tile * (rule != LEAF_RULE), _SWEPT_ROWS):
                        _sweep(advance(reached, i), advance(column, i), k, child, rule)
                for i in range(tile):
                    at[i] = reached[i]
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
            for _ in range(_LOCKSTEP_DEPTH, depths[tree]):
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
                    if draws.size:
                        hashed = mix(draws[tree, 0], np.uint64(first_row + numbers[i]))
                        if hashed >> np.uint64(32) >= draws[tree, 1]:
                            continue
                    leaf = advance(leaves, table[4 * at[i] + LEAF] * leaf_size)
                    for c in range(leaf_size):
                        out[numbers[i] * outputs + c] += leaf[c]
    places[0] = turned[0]  # keeps both alive until here


@cpu_kernel.register
def _(op: ScaleSums, width: int, dtype: DType) -> CpuKernel:
    def run(chunk: Chunk) -> int:
        scores = op.base + chunk.row_buffers[op.reads[0]].astype(np.float64) / op.divisor
        if op.offset:
            scores += chunk.targets[:, -1:]
        with np.errstate(over="ignore"):
            scores = np.exp(scores) if op.exponential else scores
            chunk.row_buffers[op.output].reshape(scores.shape)[:] = scores
        return 0

    return run
