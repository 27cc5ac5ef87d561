"""CPU kernels for the Gram matrix.

A block is transposed into a line for each column of z, and the entries are the lines' dot products.
Lanes hold different rows, so none is wasted on a narrow table, and each adds few terms.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from gpugnok.arrays import BLOCK_ROWS, Array, DType
from gpugnok.fallback.common.accumulators import Pointer, add_scaled
from gpugnok.fallback.common.scores import Scoring
from gpugnok.fallback.common.strips import turn
from gpugnok.fallback.linear import one_hot_gram, wide_gram
from gpugnok.fallback.runtime import simd
from gpugnok.fallback.runtime.dispatch import Chunk, CpuKernel, cpu_kernel
from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.fallback.runtime.scratch import aligned_zeros, padded, padded_width
from gpugnok.ops.common.scores import affine
from gpugnok.ops.linear.gram import Gram, GroupGram, GroupReach, triangle

# The lines of a square must fit the first cache together, so float64 is summed by half blocks.
_LINE_BYTES = 4 * BLOCK_ROWS

# Lines meet in panels of this many bytes, which stay in the second cache.
_PANEL_BYTES = 384 << 10

# From this size on, the padding of `wide_gram` costs less than the lines' trips to the cache.
_WIDE = 256


class _GramScratch(NamedTuple):
    shift: Array
    shrink: Array
    #: A line for each column of z; a little longer than it need be, to fall in other cache sets.
    lines: Array
    spare: Array
    sums: Array
    factors: Array


def _prepare(shift: Array, shrink: Array, factor: float) -> _GramScratch:
    dtype, size = shift.dtype, len(shift) + 1
    most = padded_width(size + simd.SQUARE, dtype)
    return _GramScratch(
        padded(shift, (most,)),
        shrink,
        aligned_zeros((most, (_LINE_BYTES + simd.CACHE_LINE_BYTES) // dtype.itemsize), dtype),
        np.zeros(simd.STRIP_BYTES // dtype.itemsize * size, dtype),
        aligned_zeros((size + simd.SQUARE, most), dtype),
        np.full(size, factor),
    )


def _read_only(values: Array, dtype: DType) -> Array:
    """One array type, so that Numba compiles once."""
    view = np.ascontiguousarray(values, dtype).view()
    view.flags.writeable = False
    return view


@cpu_kernel.register
def _(op: Gram, width: int, dtype: DType) -> CpuKernel:
    factor, columns = op.scale.factors[0], op.size - 1
    wide = op.size >= _WIDE
    prepare, multiply = (wide_gram.prepare, wide_gram.add_gram) if wide else (_prepare, _add_gram)
    skips = op.sparse is not None and op.transform is None
    scratch: Any
    if skips:
        scratch, multiply = one_hot_gram.prepare(op, width, dtype), one_hot_gram.add_gram
    elif op.transform is None:
        scratch = prepare(op.shift, op.shrink, factor)
    else:
        scratch = prepare(np.zeros_like(op.shift), np.ones_like(op.shift), factor)
        coefficients = op.transform[:-1, :-1] * op.shrink
        transform = Scoring(affine(op.shift, coefficients, op.transform[:-1, -1], op.dtype))
    read_as = dtype if skips else op.dtype
    plain = op.transform is None and read_as == dtype

    def run(chunk: Chunk) -> int:
        if op.sample is None:
            add(chunk)
            return 1
        for part in op.parts(chunk.first_row, chunk.count):
            rows = slice(part.start, part.stop)
            buffers = {name: row_buffer[rows] for name, row_buffer in chunk.row_buffers.items()}
            fewer = replace(chunk, first_row=chunk.first_row + part.start, count=len(part))
            add(replace(fewer, weights=chunk.weights[rows], row_buffers=buffers))
        return 0

    def add(chunk: Chunk) -> None:
        values, weights = chunk.values, chunk.weights
        targets = chunk.targets if columns > width else values[:, :0]
        if op.pair is not None:
            probabilities = chunk.row_buffers[op.pair.row_buffer]
            weights = probabilities[:, op.pair.first] * probabilities[:, op.pair.second]
        roots = np.sqrt(weights, dtype=np.float64 if skips else op.dtype)
        # Rows that must be widened or transformed first are, a few blocks at a time.
        step = chunk.count if plain else 2 * BLOCK_ROWS
        for part in (slice(top, top + step) for top in range(0, chunk.count, step)):
            x, y = values[part], targets[part]
            if op.transform is not None:
                joined = _read_only(np.hstack([x, y]), op.dtype)
                x, y = np.empty_like(joined), y[:, :0]
                transform(joined, x)
            x, y = _read_only(x, read_as), _read_only(y, read_as)
            multiply(x, y, roots[part], scratch, op.scale.row_limit, chunk.accumulators)

    return run


@inner
def _write_lines(
    values: Array, targets: Array, roots: Array, scratch: _GramScratch, start: int, count: int
) -> None:
    """Fill the lines with √w·z for a block, and with zeros to the end of its last strip."""
    width, columns, pitch = values.shape[1], scratch.shrink.size, scratch.lines.shape[1]
    shift, shrink = simd.pointer_to(scratch.shift), simd.pointer_to(scratch.shrink)
    strip, y = simd.strip_rows(shift), simd.pointer_to(targets)
    for top in range(0, count, strip):
        first, rows_here = start + top, min(strip, count - top)
        rows = simd.advance(simd.pointer_to(values), first * width)
        lines = simd.advance(simd.pointer_to(scratch.lines), top)
        turn(rows, rows_here, width, shift, simd.pointer_to(scratch.spare), lines, pitch)
        for j in range(width, columns):
            for r in range(rows_here):
                lines[j * pitch + r] = y[(first + r) * (columns - width) + j - width] - shift[j]
        for r in range(strip):
            lines[columns * pitch + r] = r < rows_here
        for r in range(rows_here if roots.size else 0):
            lines[columns * pitch + r] = roots[first + r]

        root = simd.load_strip(lines, columns * pitch)
        zero = simd.splat(0, root)
        for j in range(columns):
            z = simd.multiply(simd.load_strip(lines, j * pitch), simd.splat(shrink[j], root))
            simd.store(lines, j * pitch, simd.if_less(zero, root, simd.multiply(z, root), zero))


@compiled
def _add_gram(
    values: Array,
    targets: Array,
    roots: Array,
    scratch: _GramScratch,
    row_limit: float,
    result: Array,
) -> None:
    size, pitch, step = scratch.shrink.size + 1, scratch.lines.shape[1], scratch.sums.shape[1]
    lines, sums = simd.pointer_to(scratch.lines), simd.pointer_to(scratch.sums)
    accumulators, factors = simd.pointer_to(result), simd.pointer_to(scratch.factors)
    panel = _PANEL_BYTES // scratch.lines.strides[0] // simd.SQUARE * simd.SQUARE
    squares = (size // simd.SQUARE + 1) * (size // simd.SQUARE + 2) // 2
    for start in range(0, len(values), _LINE_BYTES // values.itemsize):
        count = min(_LINE_BYTES // values.itemsize, len(values) - start)
        _write_lines(values, targets, roots, scratch, start, count)

        length = count + -count % simd.lanes(lines)
        # The next block is fetched a share at a time, while this one is multiplied.
        ahead = simd.advance(simd.pointer_to(values), (start + count) * values.shape[1])
        share = count * values.shape[1] // squares if size <= panel else 0
        for corner in range(0, size, panel):
            for i in range(0, min(corner + panel, size), simd.SQUARE):
                for j in range(max(i, corner), min(corner + panel, size), simd.SQUARE):
                    left, right = simd.advance(lines, i * pitch), simd.advance(lines, j * pitch)
                    out = simd.advance(sums, i * step + j)
                    simd.dot_square(left, right, pitch, length, out, step, ahead)
                    ahead = simd.advance(ahead, share)

        offset, low = 1, size * (size + 1) // 2
        for i in range(size):
            line = simd.advance(sums, i * step + i)
            add_scaled(accumulators, offset, low, line, factors, size - i, count * row_limit)
            offset += size - i


@cpu_kernel.register
def _(op: GroupReach, width: int, dtype: DType) -> CpuKernel:
    def run(chunk: Chunk) -> int:
        reach = chunk.accumulators.view(np.float64).reshape(op.shifts.shape)
        _group_reach(chunk.values, chunk.targets, op.first_group, op.shifts, reach)
        return 1

    return run


@compiled
def _group_reach(
    values: Array, targets: Array, first_group: int, shifts: Array, reach: Array
) -> None:
    width, last = values.shape[1], targets.shape[1] - 1
    for row in range(len(values)):
        group = np.int64(targets[row, last]) - first_group
        if 0 <= group < len(shifts):
            at = uint64(group)
            for j in range(width + last):
                value = values[row, j] if j < width else targets[row, j - width]
                distance = abs(value - shifts[at, j])
                reach[at, j] = distance if reach[at, j] < distance < np.inf else reach[at, j]


@cpu_kernel.register
def _(op: GroupGram, width: int, dtype: DType) -> CpuKernel:
    z, sums = np.ones(op.size), np.zeros(triangle(op.size))
    factors = np.repeat(op.scale.factors, len(sums))

    def run(chunk: Chunk) -> int:
        _group_gram(
            *(chunk.values, chunk.targets, op.first_group, op.shifts, op.shrinks),
            *(z, sums, factors, op.scale.row_limit, chunk.accumulators),
        )
        return 1

    return run


@inner
def _add_triangle(sums: Pointer, z: Pointer, size: int) -> None:
    for i in range(size):
        for j in range(size - i):
            sums[j] += z[i] * z[i + j]
        sums = simd.advance(sums, size - i)


@compiled
def _group_gram(
    values: Array, targets: Array, first_group: int, shifts: Array, shrinks: Array, z: Array,
    sums: Array, factors: Array, row_limit: float, result: Array,
) -> None:  # fmt: skip
    (n, width), groups, last = values.shape, len(shifts), targets.shape[1] - 1
    run = 0
    for row in range(n):
        group = np.int64(targets[row, last]) - first_group
        if not 0 <= group < groups:
            continue
        at = uint64(group)
        for j in range(width):
            z[j] = (values[row, j] - shifts[at, j]) * shrinks[at, j]
        for j in range(width, width + last):
            z[j] = (targets[row, j - width] - shifts[at, j]) * shrinks[at, j]
        _add_triangle(simd.pointer_to(sums), simd.pointer_to(z), z.size)
        run += 1
        if (
            row + 1 == n
            or (row + 1) % BLOCK_ROWS == 0
            or targets[row + 1, last] != targets[row, last]
        ):
            # Offsets are counted from the group's own overflow count.
            own = simd.advance(simd.pointer_to(result), group)
            add_scaled(
                own, groups - group + group * sums.size, groups * sums.size,
                simd.pointer_to(sums), simd.pointer_to(factors), sums.size, run * row_limit,
            )  # fmt: skip
            run = 0
