"""Finding a step's rows, as kernels/mlp/mlp_batches.cuh does. See ops/mlp/batching.py."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import int64, uint64

from gpugnok.arrays import BLOCK_ROWS, Array
from gpugnok.fallback.runtime.jit import compiled, inner

#: The columns of a window's shares.
ROWS, LOW, HIGH, KEY, FIRST_BLOCK, STEPS, TABLE_ROWS, HOLDOUT_KEY, HELD = range(9)


@inner
def _mix(bits: Any) -> Any:
    bits = (bits ^ bits >> uint64(30)) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> uint64(27)) * uint64(0x94D049BB133111EB)
    return bits ^ bits >> uint64(31)


@inner
def bits_for(count: int) -> int:
    bits = 1
    while 1 << bits < count:
        bits += 1
    return bits


@inner
def permute(place: int, count: int, bits: int, key: int) -> Any:
    """A bijection on `bits` bits, repeated until it lands below `count`. Key 0 moves nothing."""
    value, mask, half = uint64(place), uint64((1 << bits) - 1), uint64((bits + 1) // 2)
    while key:
        salt = uint64(key)
        for _ in range(4):
            salt = salt * uint64(0xD1342543DE82EF95) + uint64(1)
            value = (value + (salt >> uint64(24))) * uint64(0x9E3779B97F4A7C15) & mask
            value ^= value >> half
        if value < uint64(count):
            break
    return int64(value)


@inner
def is_held(row: int, table_rows: int, key: int, held: int) -> Any:
    if held == 0:
        return False
    run = ((row + 1) * held - 1) // table_rows
    first = table_rows * run // held
    length = table_rows * (run + 1) // held - first
    return row == first + int64(_mix(uint64(key) + uint64(run)) % uint64(length))


@compiled
def held_rows(first: int, count: int, table_rows: int, key: int, held: int) -> Array:
    marks = np.empty(count, np.bool_)
    for i in range(count):
        marks[i] = is_held(first + i, table_rows, key, held)
    return marks


def gather(read: Callable[[int, int], Array], blocks: Array, stop: int, room: Array) -> None:
    """Lay blocks end to end. The rows that `read` has end at `stop`."""
    for place, first in enumerate((blocks * BLOCK_ROWS).tolist()):
        rows = read(first, min(first + BLOCK_ROWS, stop))
        room[place * BLOCK_ROWS : place * BLOCK_ROWS + len(rows)] = rows
