"""The CPU kernel for trees' SHAP values. A tile of rows is one vector, and visits every leaf."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from gpugnok.arrays import Array, DType, ceil_div
from gpugnok.config import current_config
from gpugnok.fallback.runtime import simd
from gpugnok.fallback.runtime.dispatch import Chunk, CpuKernel, Whole, cpu_kernel
from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.fallback.runtime.pool import share_out
from gpugnok.fallback.runtime.scratch import aligned_zeros
from gpugnok.ops.tree.ensemble import MASK_WORDS
from gpugnok.ops.tree.shap import (
    COLUMN,
    COMPLEMENT,
    FEATURE,
    NODE,
    OUTPUT,
    PARENT,
    POINT,
    RIGHT,
    RULE,
    SLOT,
    SLOTS,
    TILE_ROWS,
    UNMET_WEIGHT,
    WEIGHT,
    AddShapValues,
)

Pointer = Any

# A row costs so much that threads share out pieces far smaller than a block.
_MOST_PIECE_TILES, _PIECES_A_THREAD = 16, 4


@cpu_kernel.register
def _(op: AddShapValues, width: int, dtype: DType) -> CpuKernel:
    paths, threads = op.paths, current_config().thread_count
    model = paths.edges, paths.shares, paths.masks, paths.leaves, paths.values, paths.points
    # Arrays that came from another process may be read-only, for which Numba would compile again.
    *arrays, columns = (a if a.flags.carray else a.copy() for a in (*model, paths.columns))

    def run(chunk: Chunk) -> int:
        bins, out = chunk.row_buffers[op.reads[0]], chunk.row_buffers[op.output]
        tiles = ceil_div(chunk.count, TILE_ROWS * _PIECES_A_THREAD * threads)
        step = TILE_ROWS * min(max(tiles, 1), _MOST_PIECE_TILES)

        def work(tops: Iterator[int]) -> None:
            sums = aligned_zeros((len(columns) * op.outputs, TILE_ROWS), np.dtype(np.float64))
            vectors = aligned_zeros((2 * paths.most_slots + 1, TILE_ROWS), np.dtype(np.float64))
            for top in tops:
                own = out[top : top + step]
                if op.fresh:
                    own.fill(0)
                _add_values(
                    bins[top : top + step], *arrays, columns, op.outputs, sums, vectors, own
                )

        share_out(range(0, chunk.count, step), work, threads)
        return 1

    return Whole(run)


@simd.typed_intrinsic
def _indicators(_: Any, bits: Any) -> Any:
    """A lane for each row of a tile, which is 1.0 where the row's bit is set and else 0.0."""
    result = simd.Vector(types.float64, TILE_ROWS)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = builder.trunc(values[0], ir.IntType(TILE_ROWS))
        flags = builder.bitcast(word, ir.VectorType(ir.IntType(1), TILE_ROWS))
        vector = context.get_value_type(result)
        return builder.select(flags, vector([1.0] * TILE_ROWS), vector(None))

    return result(types.int64), emit


@inner
def _route(rows: Pointer, pitch: int, tile: int, edges: Array, masks: Array, taken: Array) -> None:
    """Set a bit for each row that would take an edge, if it came to the edge's parent."""
    for edge in range(len(edges)):
        if edges[edge, RIGHT]:
            mask = simd.advance(simd.pointer_to(masks), edges[edge, RULE] * MASK_WORDS)
            column, bits = simd.advance(rows, edges[edge, FEATURE]), 0
            for i in range(tile - 1, -1, -1):
                found = column[i * pitch]
                bits = 2 * bits + (mask[found >> 5] >> (found & 31) & 1)
            taken[edge - 1], taken[edge] = ~bits, bits


@compiled
def _add_values(
    bins: Array, edges: Array, shares: Array, masks: Array, leaves: Array, values: Array,
    points: Array, columns: Array, outputs: int, sums: Array, vectors: Array, out: Array,
) -> None:  # fmt: skip
    """`vectors` has room for each slot's o, and for P at each point."""
    (count, pitch), most, zero = bins.shape, len(vectors) // 2, _indicators(0)
    taken, met = np.empty(len(edges), np.int64), np.empty(most, np.int64)
    deepest, z = np.empty(most, np.int64), np.empty(most)
    o, totals = simd.pointer_to(vectors), simd.pointer_to(sums)
    products, size = simd.advance(o, most * TILE_ROWS), values.shape[1]
    for top in range(0, count, TILE_ROWS):
        tile = min(TILE_ROWS, count - top)
        _route(simd.advance(simd.pointer_to(bins), top * pitch), pitch, tile, edges, masks, taken)
        sums[:] = 0
        for leaf in range(len(leaves)):
            edge, slots = leaves[leaf, NODE], leaves[leaf, SLOTS]
            for j in range(slots):
                met[j], deepest[j] = -1, 0
            while edges[edge, PARENT] >= 0:
                j = edges[edge, SLOT]
                met[j] &= taken[edge]
                deepest[j] = max(deepest[j], edge)
                edge = edges[edge, PARENT]
            for j in range(slots):
                z[j] = shares[deepest[j]]
                simd.store(o, j * TILE_ROWS, _indicators(met[j]))

            n_points, unmet = (slots + 1) // 2, zero
            first = n_points * (n_points - 1) // 2
            for q in range(n_points):
                t, rest = simd.splat(points[first + q, POINT], zero), points[first + q, COMPLEMENT]
                product = simd.splat(1.0, zero)
                for j in range(slots):
                    own = simd.load_like(o, j * TILE_ROWS, zero)
                    product = simd.multiply(
                        product, simd.fma(own, t, simd.splat(z[j] * rest, zero))
                    )
                simd.store(products, q * TILE_ROWS, product)
                unmet = simd.fma(product, simd.splat(-points[first + q, UNMET_WEIGHT], zero), unmet)

            for j in range(slots):
                term = zero
                for q in range(n_points):
                    factor = z[j] * points[first + q, COMPLEMENT] + points[first + q, POINT]
                    weight = simd.splat(points[first + q, WEIGHT] * (1 - z[j]) / factor, zero)
                    term = simd.fma(simd.load_like(products, q * TILE_ROWS, zero), weight, term)
                term = simd.if_less(zero, simd.load_like(o, j * TILE_ROWS, zero), term, unmet)
                cell = edges[deepest[j], COLUMN] * outputs + leaves[leaf, OUTPUT]
                for c in range(size):
                    if values[leaf, c] != 0:
                        at, value = (cell + c) * TILE_ROWS, simd.splat(values[leaf, c], zero)
                        simd.store(
                            totals, at, simd.fma(term, value, simd.load_like(totals, at, zero))
                        )

        for i in range(tile):
            for k in range(len(columns)):
                for c in range(outputs):
                    out[top + i, columns[k] * outputs + c] += sums[k * outputs + c, i]
