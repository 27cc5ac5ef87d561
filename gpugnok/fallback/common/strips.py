"""Scoring strips of rows, for every CPU kernel that needs it.

A strip is transposed so that a vector holds one column of many rows. A score is then one fused
multiply-add a column. No lane is wasted at any shape, so nothing is compiled for a shape.
"""

from typing import Any, NamedTuple

import numpy as np

from gpugnok.arrays import Array, round_up
from gpugnok.fallback.common.accumulators import Pointer
from gpugnok.fallback.runtime import simd
from gpugnok.fallback.runtime.jit import inner
from gpugnok.fallback.runtime.scratch import aligned_zeros, padded, padded_width
from gpugnok.ops.common.scores import Coefficients

#: The scores that are computed together, each in a strip of running values.
BATCH = 4


class StripScratch(NamedTuple):
    """One thread's copy of the coefficients, padded with zeros, and its buffers for a strip."""

    origin: Array
    #: The lines, negated so that scoring adds. Padded with coefficients that give infinity.
    negated: Array
    offsets: Array
    #: The strip less the origin, a column to a line.
    columns: Array
    #: Holds a last, short strip, which cannot be read in place.
    spare: Array
    labels: Array


def prepare(coefficients: Coefficients) -> StripScratch:
    (count, width), dtype = coefficients.lines.shape, coefficients.lines.dtype
    pitch, strip = padded_width(width, dtype), simd.STRIP_BYTES // dtype.itemsize
    offsets = np.full(round_up(count, BATCH), np.inf, dtype)
    offsets[:count] = coefficients.offsets
    return StripScratch(
        padded(coefficients.origin, (pitch,)),
        padded(-coefficients.lines, (len(offsets), pitch)),
        offsets,
        aligned_zeros((pitch, strip), dtype),
        np.zeros(strip * width, dtype),
        np.zeros(strip, np.int32),
    )


@inner
def turn(
    rows: Pointer, count: int, width: int, origin: Pointer, spare: Pointer, lines: Pointer,
    pitch: int,
) -> None:  # fmt: skip
    """Write a strip's columns, less the origin, as lines `pitch` apart.

    Lines are written in whole registers' worth, and past `count` rows they repeat the first row.
    """
    strip, lanes = simd.strip_rows(rows), simd.lanes(rows)
    if count < strip:
        for r in range(strip):
            row, copy = simd.advance(rows, r * width * (r < count)), simd.advance(spare, r * width)
            for j in range(width):
                copy[j] = row[j]
        rows = spare
    for top in range(0, strip, lanes):
        for j in range(0, width, lanes):
            square = simd.advance(rows, top * width + j)
            target = simd.advance(lines, j * pitch + top)
            simd.transpose(square, width, width - j, simd.load(origin, j), target, pitch)


@inner
def turn_strip(rows: Pointer, count: int, width: int, scratch: StripScratch) -> Pointer:
    origin, columns = simd.pointer_to(scratch.origin), simd.pointer_to(scratch.columns)
    turn(rows, count, width, origin, simd.pointer_to(scratch.spare), columns, simd.strip_rows(rows))
    return columns


@inner
def start_batch(scratch: StripScratch, first: int) -> tuple[Any, ...]:
    """The offsets of four scores, for each row of the strip."""
    offsets, x = (
        simd.pointer_to(scratch.offsets),
        simd.load_strip(simd.pointer_to(scratch.columns), 0),
    )
    s0, s1 = simd.splat(offsets[first], x), simd.splat(offsets[first + 1], x)
    return s0, s1, simd.splat(offsets[first + 2], x), simd.splat(offsets[first + 3], x)


@inner
def add_column(
    batch: tuple[Any, ...], columns: Pointer, lines: Pointer, pitch: int, j: int
) -> tuple[Any, ...]:
    """Add column j's terms to four scores, whose coefficients are in `lines`."""
    x = simd.load_strip(columns, j * simd.strip_rows(columns))
    return (
        simd.fma(x, simd.splat(lines[j], x), batch[0]),
        simd.fma(x, simd.splat(lines[pitch + j], x), batch[1]),
        simd.fma(x, simd.splat(lines[2 * pitch + j], x), batch[2]),
        simd.fma(x, simd.splat(lines[3 * pitch + j], x), batch[3]),
    )


@inner
def score_batch(rows: Pointer, width: int, scratch: StripScratch, first: int) -> tuple[Any, ...]:
    """Four scores for each row of the strip. The first batches also prefetch the next strip."""
    columns, pitch = simd.pointer_to(scratch.columns), scratch.origin.size
    strip, batch = simd.strip_rows(columns), start_batch(scratch, first)
    lines = simd.advance(simd.pointer_to(scratch.negated), first * pitch)
    cache_line = simd.CACHE_LINE_BYTES * strip // simd.STRIP_BYTES
    fetched = first // BATCH * width * 2 * cache_line
    for j in range(width):
        if fetched < strip * width:
            simd.prefetch(rows, strip * width + fetched)
            simd.prefetch(rows, strip * width + fetched + cache_line)
            fetched += 2 * cache_line
        batch = add_column(batch, columns, lines, pitch, j)
    return batch


@inner
def fetch_ahead(rows: Pointer, width: int, part: int) -> None:
    """Ask for one of the 2 × width parts of the strip after next. Spread over the loops of a
    strip, the requests never queue."""
    strip = simd.strip_rows(rows)
    for at in range(0, strip // 2, simd.CACHE_LINE_BYTES * strip // simd.STRIP_BYTES):
        simd.prefetch_far(rows, 2 * width * strip + part * (strip // 2) + at)


@inner
def score_one(rows: Pointer, width: int, scratch: StripScratch) -> Any:
    """Like `score_batch`, for a model with one score a row."""
    columns, line = simd.pointer_to(scratch.columns), simd.pointer_to(scratch.negated)
    strip = simd.strip_rows(columns)
    score = simd.splat(scratch.offsets[0], simd.load_strip(columns, 0))
    for j in range(width):
        fetch_ahead(rows, width, j)
        score = simd.fma(simd.load_strip(columns, j * strip), simd.splat(line[j], score), score)
    return score


@inner
def store_batch(lines: Pointer, batch: tuple[Any, ...]) -> None:
    strip = simd.strip_rows(lines)
    simd.store(lines, 0, batch[0])
    simd.store(lines, strip, batch[1])
    simd.store(lines, 2 * strip, batch[2])
    simd.store(lines, 3 * strip, batch[3])


@inner
def write_batch(lines: Pointer, result: Array, top: int, count: int, first: int) -> None:
    """Copy a stored batch into its columns of a row-major result."""
    out, width, strip = simd.pointer_to(result), result.shape[1], simd.strip_rows(lines)
    for i in range(min(BATCH, width - first)):
        for r in range(count):
            out[(top + r) * width + first + i] = lines[i * strip + r]
