"""The CPU kernel that finds splits. It visits only occupied bins, so a small node costs little."""

from typing import Any

import numpy as np
from numpy import float64, int64, uint64

from gpugnok.arrays import Array, DType
from gpugnok.fallback.common.hashing import mix
from gpugnok.fallback.runtime.dispatch import Chunk, CpuKernel, Whole, cpu_kernel
from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.fallback.runtime.shares import cut, each
from gpugnok.fallback.runtime.simd import advance, pointer_at, pointer_to
from gpugnok.ops.tree.binning import BINS
from gpugnok.ops.tree.gradients import COUNT_BITS
from gpugnok.ops.tree.histograms import COUNT, GRADIENTS, HESSIAN
from gpugnok.ops.tree.splits import (
    MASK_CELL,
    SMOOTHING_ROWS,
    SUMS_OFFSET,
    FindSplits,
    SplitParameters,
)

Pointer = Any

# Up to this many occupied bins, sorting them is quicker than looking through all.
_FEW = 16


def arguments_of(split: SplitParameters) -> tuple[Any, ...]:
    """The last arguments of `find`."""
    shape = split.layout.bins, split.layout.classes, split.layout.entry_cells, split.categorical
    limits = split.min_rows, float(split.min_hessian), float(split.penalty)
    return *shape, *limits, split.features, split.key is not None, uint64(split.key or 0)


@cpu_kernel.register
def _(op: FindSplits, width: int, dtype: DType) -> CpuKernel:
    parameters, layout, settings = op.parameters, op.parameters.layout, arguments_of(op.parameters)

    def run(chunk: Chunk) -> int:
        given = [accumulators.view(np.int64) for accumulators in chunk.given]
        out = chunk.accumulators.view(np.int64).reshape(len(op.jobs), -1)
        cells = int(np.where(op.jobs[:, 2], op.jobs[:, 2], layout.bins).sum()) * parameters.features

        def work(_: int, first: int, stop: int) -> None:
            find(*given, op.jobs[first:stop], out[first:stop], *settings)

        each(cut(len(out), cells * (1 + layout.channels)), work)
        return 0

    return Whole(run)


@compiled
def find(
    built: Array, derived: Array, jobs: Array, out: Array, bins: int, classes: int,
    entry_cells: int, categorical: Array, min_rows: int, min_hessian: float, penalty: float,
    features: int, shuffle: bool, key: uint64,
) -> None:  # fmt: skip
    width, channels = len(categorical), GRADIENTS + max(classes, 1)
    integers = np.zeros((bins + 1) * channels + BINS + 1, np.int64)
    means, like = np.empty(BINS), np.empty(0, np.uint8)
    scratch, limits = pointer_to(integers), (min_rows, min_hessian, penalty)
    running, occupied = advance(scratch, bins * channels), advance(scratch, (bins + 1) * channels)

    for job in range(len(jobs)):
        start, entries, result = jobs[job, 1], jobs[job, 2], pointer_to(out[job])
        source = built[start:] if start < len(built) else derived[start - len(built) :]
        data, whole = pointer_to(source), advance(result, SUMS_OFFSET + channels)
        for e in range(entries):
            _add_entry(advance(data, e * entry_cells), classes, whole)
        for b in range(0 if entries else bins):
            for c in range(channels):
                whole[c] += data[b * channels + c]
        heaviest = GRADIENTS
        for c in range(GRADIENTS + 1, channels):
            heaviest = c if whole[c] > whole[heaviest] else heaviest

        best, tried, node_key = -1.0, 0, mix(key, uint64(jobs[job, 0]))
        for turn in range(width):
            j = _shuffled(turn, width, node_key) if shuffle else turn
            cells, count = scratch if entries else advance(data, j * bins * channels), 0
            if entries:
                found = pointer_at(source.ctypes.data + 16 + j, like)
                count = _spread(data, found, entries, entry_cells, classes, cells, occupied)
            if entries and count <= _FEW:
                _sort(occupied, count)
            else:
                count = 0
                for b in range(bins):
                    occupied[count] = b
                    count += cells[b * channels + COUNT] != 0

            if count > 1:
                tried += 1
                if categorical[j]:
                    _order(cells, channels, whole, heaviest, occupied, count, pointer_to(means))
                missing = not categorical[j] and occupied[0] == 0
                for skipped in range(1 + missing):
                    own = cells, whole, occupied, running, skipped, int(missing), count
                    if channels == GRADIENTS + 1:  # a constant lets the loops over classes unroll
                        score, last = _scan(GRADIENTS + 1, own, limits)
                    elif channels == GRADIENTS + 2:
                        score, last = _scan(GRADIENTS + 2, own, limits)
                    else:
                        score, last = _scan(channels, own, limits)
                    if score > best:
                        best, result[0] = score, j + 1
                        _record(
                            cells, channels, occupied, skipped, last, count, categorical[j], result
                        )
            for k in range(count if entries else 0):
                for c in range(channels):
                    cells[occupied[k] * channels + c] = 0
            if tried == features:
                break
    means[0] = integers[0]  # keeps both alive until here


@inner
def _shuffled(turn: int, width: int, key: uint64) -> int:
    """A permutation of the columns: scramble a few bits, again until they name one."""
    bits = 1
    while 1 << bits < width:
        bits += 1
    mask, x = (1 << bits) - 1, turn
    while True:
        for step in range(4):
            part: Any = int64(key >> uint64(16 * step) & uint64(0xFFFF))
            x = (x * (part >> 7 | 1) + part) & mask
            x ^= x >> (bits + 1) // 2
        if x < width:
            return x


@inner
def _add_entry(entry: Pointer, classes: int, cell: Pointer) -> None:
    hessian = entry[1] >> COUNT_BITS
    cell[COUNT] += entry[1] & 1
    cell[HESSIAN] += hessian
    cell[GRADIENTS + (entry[0] if classes else 0)] += hessian if classes else entry[0]


@inner
def _spread(
    data: Pointer, found: Pointer, entries: int, entry_cells: int, classes: int, cells: Pointer,
    occupied: Pointer,
) -> int:  # fmt: skip
    """Add a column of entries to its bins. Gives how many are occupied, and lists them."""
    count, channels = 0, GRADIENTS + max(classes, 1)
    for e in range(entries):
        entry, b = advance(data, e * entry_cells), int64(found[8 * e * entry_cells])
        occupied[count] = b
        count += (cells[b * channels + COUNT] == 0) & entry[1]
        _add_entry(entry, classes, advance(cells, b * channels))
    return count


@inner
def _sort(occupied: Pointer, count: int) -> None:
    for k in range(1, count):
        b, at = occupied[k], k
        while at and occupied[at - 1] > b:
            occupied[at], at = occupied[at - 1], at - 1
        occupied[at] = b


@inner
def _order(
    cells: Pointer, channels: int, whole: Pointer, channel: int, occupied: Pointer, count: int,
    means: Pointer,
) -> None:  # fmt: skip
    """Sort categories by their smoothed mean, and equal ones by number."""
    centre = float64(whole[channel]) / float64(whole[HESSIAN])
    prior = SMOOTHING_ROWS * float64(whole[HESSIAN]) / float64(whole[COUNT])
    for k in range(count):
        b, at = occupied[k], k
        hessian = float64(cells[b * channels + HESSIAN])
        mean = (float64(cells[b * channels + channel]) - hessian * centre) / (hessian + prior)
        while at and means[at - 1] > mean:
            occupied[at], means[at], at = occupied[at - 1], means[at - 1], at - 1
        occupied[at], means[at] = b, mean


@inner
def _scan(
    channels: int, column: tuple[Any, ...], limits: tuple[int, float, float]
) -> tuple[float, int]:
    """The best score with the occupied bins from `first` to some last one on the left, and that
    last one, which is not before `earliest`."""
    cells, whole, occupied, running, first, earliest, count = column
    min_rows, min_hessian, penalty = limits
    best, last, rows, hessian, value = -1.0, 0, 0, 0, 0
    all_rows, all_hessian, all_value = whole[COUNT], whole[HESSIAN], whole[GRADIENTS]
    for c in range(GRADIENTS + 1, channels):
        running[c] = 0
    for k in range(first, count):
        cell = advance(cells, occupied[k] * channels)
        rows, hessian, value = rows + cell[COUNT], hessian + cell[HESSIAN], value + cell[GRADIENTS]
        if all_rows - rows < min_rows:
            break
        left, right = float64(hessian), float64(all_hessian - hessian)
        a, b = left + penalty, right + penalty
        gap = float64(value) * b - float64(all_value - value) * a
        square = gap * gap
        for c in range(GRADIENTS + 1, channels):
            running[c] += cell[c]
            gap = float64(running[c]) * b - float64(whole[c] - running[c]) * a
            square += gap * gap
        score = square / (a * b)
        allowed = (k >= earliest) & (rows >= min_rows) & (min(left, right) >= min_hessian)
        if allowed & (score > best):
            best, last = score, k
    return best, last


@inner
def _record(
    cells: Pointer, channels: int, occupied: Pointer, first: int, last: int, count: int,
    categorical: bool, result: Pointer,
) -> None:  # fmt: skip
    mask, left = advance(result, MASK_CELL), advance(result, SUMS_OFFSET)
    for c in range(channels):
        left[c] = 0
        for k in range(first, last + 1):
            left[c] += cells[occupied[k] * channels + c]
    unseen_right = 2 * left[HESSIAN] < left[channels + HESSIAN]

    if categorical:
        for word in range(BINS // 64):
            mask[word] = -1 if unseen_right else 0
        for k in range(count):
            if (k > last) != unseen_right:
                mask[occupied[k] >> 6] ^= 1 << (occupied[k] & 63)
        return
    threshold = (occupied[last] + occupied[last + 1] - 1) // 2 if last + 1 < count else BINS - 1
    for word in range(BINS // 64):
        below = threshold + 1 - 64 * word
        mask[word] = 0 if below >= 64 else -1 << max(below, 0)
    mask[0] |= first if occupied[0] == 0 else unseen_right
