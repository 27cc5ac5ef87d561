"""Launchers for k-means, and the choice of kernel for a shape.

The choice depends on the shape alone, never on the card, because it sets the order of the sums.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from gpugnok.arrays import BLOCK_ROWS, Array, DType, ceil_div, round_up
from gpugnok.fixedpoint import Scale
from gpugnok.kernels.common.scores import pack_coefficients, send_coefficients, tiled_kernel
from gpugnok.kernels.kmeans.screening import (
    label_rows,
    recheck_kernel,
    screen_kernel,
    screen_operands,
    screens,
)
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.kernel import (
    MAX_SHARED_BYTES,
    WARP,
    Kernel,
    pack_length,
    shared_size,
    specialise,
)
from gpugnok.kernels.runtime.launching import (
    DevicePass,
    DeviceRows,
    Parameters,
    launch,
    parameters,
    upcoming,
)
from gpugnok.ops.kmeans import lloyd as ops

_OFFSETS: dict[str, Any] = {
    "FINGERPRINT_OFFSET": ops.FINGERPRINT_OFFSET,
    "INERTIA_OFFSET": ops.INERTIA_OFFSET,
    "SUMS_OFFSET": ops.SUMS_OFFSET,
}

#: Blocks of rows that a thread block of kmeans_sum.cu adds up before it touches global memory.
_SUM_SPAN = 32


def _specialise(source: str, dtype: DType, **settings: Any) -> Kernel:
    return specialise(source, dtype, **_OFFSETS, **settings)


@cache
def fused_kernel(k: int, width: int, dtype: DType, weighted: bool) -> Kernel | None:
    """The one-pass kernel, or None where a warp's tile and sums are too large for it.

    The sizes mirror `Shared` in kmeans_assign_sum.cu, whose build fails if they fall short.
    """
    pack = pack_length(width, dtype)
    packs = width // pack
    groups = max(WARP // packs, 1)
    batch = ceil_div(k, ceil_div(k, 8))
    padded_k = round_up(k, batch)

    size = partial(shared_size, dtype)
    common = size(width, padded_k * width, padded_k) + 8 * (ops.SUMS_OFFSET + 2 * k * (width + 1))
    # Two rows a lane halve the reads of centres; more warps a block share more of `common`.
    for warps, lane_rows in ((4, 2), (4, 1), (2, 2), (2, 1)):
        own = size(WARP * lane_rows * (packs | 1) * pack, k * groups * width, k * WARP)
        shared = round_up(common + warps * own, 16)
        if shared <= MAX_SHARED_BYTES:
            shape = {"WIDTH": width, "K": k, "LANE_ROWS": lane_rows, "WEIGHTED": int(weighted)}
            return _specialise(
                "kmeans_assign_sum", dtype, threads=WARP * warps, shared_bytes=shared, **shape
            )
    return None


def nearest_kernel(k: int, width: int, dtype: DType, labelled: bool = False) -> Kernel:
    """A `labelled` one is given each row's centre, and only measures the distance."""
    k, shape = 1 if labelled else k, {**_OFFSETS, "LABELLED": int(labelled)}
    return tiled_kernel("kmeans_nearest", k, width, dtype, 8 * ops.SUMS_OFFSET, **shape)


def distances_kernel(k: int, width: int, dtype: DType) -> Kernel:
    return tiled_kernel("kmeans_distances", k, width, dtype, **_OFFSETS)


def _sum_range(dtype: DType) -> int:
    """Clusters whose sums one thread block of kmeans_sum.cu keeps."""
    return 256 // dtype.itemsize


@cache
def sum_kernel(width: int, dtype: DType, weighted: bool) -> Kernel:
    """The sizes mirror `Shared` in kmeans_sum.cu, whose build fails if they fall short."""
    warps, clusters = 8, _sum_range(dtype)
    own = 2 * BLOCK_ROWS + clusters * (4 + dtype.itemsize)
    common = 8 * (ops.SUMS_OFFSET + WARP) + clusters * (16 * (WARP + 1) + WARP * dtype.itemsize)
    return _specialise(
        "kmeans_sum",
        dtype,
        threads=WARP * warps,
        shared_bytes=round_up(common, 16) + warps * own,
        resident_blocks=3 if dtype.itemsize == 4 and not weighted else 2,
        WIDTH=width,
        RANGE=clusters,
        SPAN=_SUM_SPAN,
        WEIGHTED=int(weighted),
    )


def _tiled_centres(centres: ops.Centres) -> list[Array]:
    """For the float tiles and then, where they are used, for tensor cores."""
    return [pack_coefficients(centres), *(screen_operands(centres) if screens(centres) else ())]


def _find_nearest(
    on: DevicePass,
    op: ops.Nearest,
    centres: Sequence[Buffer],
    labels: Buffer,
    distances: Buffer | None,
) -> int:
    """Gives the times that it scans the rows."""
    rows, k, found = on.rows, len(op.centres), None
    if len(centres) > 1:
        # Earlier passes' labels must outlive this one's until their distances are compared.
        found = on.stream.scratch(rows.count, np.int32) if op.first_label else labels
        label_rows(on, k, centres, found)
        if distances is None:
            return 1
    kernel = nearest_kernel(k, rows.width, rows.dtype, found is not None)
    on.stream.launch(
        kernel,
        on.stream.grid(kernel, rows.count, kernel.threads),
        *(rows.values, rows.weights, rows.count, centres[0], k, op.first_label),
        *(found, labels, distances, on.accumulators),
    )
    return 1 if found is None else 2


def _sum_by_label(
    on: DevicePass, labels: Buffer, centres: Buffer | None, k: int, scale: Scale, factors: Buffer
) -> None:
    rows, width = on.rows, len(scale.factors) - 1
    tiles = max(ceil_div(width, WARP), 1) * ceil_div(k, _sum_range(rows.dtype))
    on.stream.launch(
        sum_kernel(width, rows.dtype, rows.weights is not None),
        tiles * ceil_div(rows.count, _SUM_SPAN * BLOCK_ROWS),
        *(rows.values if width else None, rows.weights, rows.count, rows.first_row),
        *(labels, centres, k, factors, scale.row_limit, on.accumulators),
    )


@parameters.register
def _(op: ops.AssignAndSum, rows: DeviceRows) -> Parameters:
    k = len(op.centres)
    if fused_kernel(k, rows.width, rows.values.dtype, rows.weights is not None) is None:
        arrays = _tiled_centres(op.centres)
    else:
        arrays = [pack_coefficients(op.centres, tiled=False)]
    return (k, len(arrays), op.scale.row_limit), [op.scale.factors, *arrays]


@launch.register
def _(op: ops.AssignAndSum, on: DevicePass) -> int:
    rows, k = on.rows, len(op.centres)
    kernel = fused_kernel(k, rows.width, rows.dtype, rows.weights is not None)
    factors, *centres = on.parameters
    if kernel is None:
        labels = on.stream.scratch(rows.count, np.int32)
        _find_nearest(on, ops.Nearest(op.centres), centres, labels, None)
        _sum_by_label(on, labels, centres[0], k, op.scale, factors)
        return 2
    on.stream.launch(
        kernel,
        on.stream.grid(kernel, rows.count, BLOCK_ROWS),
        *(rows.values, rows.weights, rows.count, rows.first_row),
        *(centres[0], factors, op.scale.row_limit, on.accumulators),
    )
    return 1


@launch.register
def _(op: ops.Nearest, on: DevicePass) -> int:
    labels, distances = on.row_buffers[ops.LABELS], on.row_buffers[ops.SQUARED_DISTANCES]
    centres = [on.stream.send(array) for array in _tiled_centres(op.centres)]
    return _find_nearest(on, op, centres, labels, distances)


@launch.register
def _(op: ops.LabelWeights, on: DevicePass) -> int:
    factors = on.stream.send(op.scale.factors)
    _sum_by_label(on, on.row_buffers[ops.LABELS], None, op.count, op.scale, factors)
    return 0


@launch.register
def _(op: ops.Distances, on: DevicePass) -> int:
    rows, k = on.rows, len(op.centres)
    kernel = distances_kernel(k, rows.width, rows.dtype)
    on.stream.launch(
        kernel,
        on.stream.grid(kernel, rows.count, kernel.threads),
        *(
            rows.values,
            rows.count,
            send_coefficients(op.centres, on.stream),
            k,
            on.row_buffers[op.output],
        ),
    )
    return 1


@upcoming.register
def _(op: ops.AssignAndSum, rows: DeviceRows) -> Iterator[Kernel]:
    k, width, dtype, weighted = len(op.centres), rows.width, rows.dtype, rows.weights is not None
    yield fused_kernel(k, width, dtype, weighted) or sum_kernel(width, dtype, weighted)
    yield nearest_kernel(k, width, dtype, screens(op.centres))
    if screens(op.centres):
        yield from (screen_kernel(width), recheck_kernel(k, width))
