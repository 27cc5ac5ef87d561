"""The twin that turns values into bins."""

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.fallback.jit import compiled
from gpugnok.fallback.simd import advance, pointer_to
from gpugnok.fallback.twins import Chunk, Twin, twin
from gpugnok.ops.binning import BINS, Bin

_TILE_ROWS = 128


@twin.register
def _(op: Bin, width: int, dtype: DType) -> Twin:
    cuts, (field,) = op.cuts_for(dtype), op.writes
    # The first step of each column's search: few cuts need few steps.
    reach = np.maximum(np.count_nonzero(cuts < np.inf, axis=1), 1)
    steps = 1 << np.floor(np.log2(reach)).astype(np.int64)
    column, found = np.empty(_TILE_ROWS, dtype), np.empty(_TILE_ROWS, np.int64)

    def run(chunk: Chunk) -> int:
        _bin(chunk.values, cuts, steps, column, found, chunk.fields[field], chunk.totals)
        return 1

    return run


@compiled
def _bin(
    rows: Array, cuts: Array, steps: Array, column: Array, found: Array, bins: Array, totals: Array
) -> None:
    """A tile's searches take each step together, so none waits for its own last load."""
    (count, width), pitch = rows.shape, bins.shape[1]
    values, below, infinite = pointer_to(column), pointer_to(found), 0
    for top in range(0, count, _TILE_ROWS):
        tile = min(_TILE_ROWS, count - top)
        source, out = advance(pointer_to(rows), top * width), advance(pointer_to(bins), top * pitch)
        for j in range(width):
            for i in range(tile):
                values[i], below[i] = source[i * width + j], 0
            step = steps[j]
            while step:
                probes = advance(pointer_to(cuts), j * BINS + step - 1)
                for i in range(tile):
                    below[i] += step * (probes[below[i]] < values[i])
                step >>= 1
            for i in range(tile):
                out[i * pitch + j] = below[i] + (values[i] == values[i])
                infinite += abs(values[i]) == np.inf
        for j in range(width, pitch):
            for i in range(tile):
                out[i * pitch + j] = 0
    totals[0] += np.uint64(infinite)
