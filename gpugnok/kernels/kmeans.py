"""Launchers for k-means, and the choice of kernel for a shape.

The choice depends on the shape alone, never on the card, because it sets the order of the sums.
"""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from gpugnok.arrays import BLOCK_ROWS, DType, ceil_div, power_of_two, round_up
from gpugnok.fixedpoint import Scale
from gpugnok.kernels.kernel import (
    MAX_SHARED_BYTES,
    WARP,
    Kernel,
    pack_length,
    shared_size,
    specialise,
)
from gpugnok.kernels.launching import (
    DevicePass,
    DeviceRows,
    Parameters,
    launch,
    parameters,
    upcoming,
)
from gpugnok.kernels.runtime import Buffer
from gpugnok.kernels.scores import pack_scorers, send_scorers, tiled_kernel
from gpugnok.ops import kmeans as ops

_CELLS: dict[str, Any] = {
    "FINGERPRINT_CELL": ops.FINGERPRINT_CELL,
    "INERTIA_CELL": ops.INERTIA_CELL,
    "SUMS_CELL": ops.SUMS_CELL,
}


def _specialise(source: str, dtype: DType, **settings: Any) -> Kernel:
    return specialise(source, dtype, **_CELLS, **settings)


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
    common = size(width, padded_k * width, padded_k) + 8 * (ops.SUMS_CELL + 2 * k * (width + 1))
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


def nearest_kernel(k: int, width: int, dtype: DType) -> Kernel:
    return tiled_kernel("kmeans_nearest", k, width, dtype, 8 * ops.SUMS_CELL, **_CELLS)


def distances_kernel(k: int, width: int, dtype: DType) -> Kernel:
    return tiled_kernel("kmeans_distances", k, width, dtype, **_CELLS)


def _team(width: int) -> tuple[int, int]:
    """Lanes that share a row in kmeans_sum.cu, and the columns that each takes."""
    # The teams of a warp close their runs together, so small teams share that cost. Below 8 lanes
    # a load would not fill a sector.
    team = min(max(power_of_two(ceil_div(width, 4)), 8), WARP)
    return team, min(power_of_two(ceil_div(width, team)), 4)


@cache
def sum_kernel(k: int, width: int, dtype: DType) -> Kernel:
    team, lane_columns = _team(width)
    key_bytes = 4 if k * BLOCK_ROWS < 2**32 else 8
    return _specialise(
        "kmeans_sum",
        dtype,
        shared_bytes=8 * ops.SUMS_CELL + key_bytes * BLOCK_ROWS,
        resident_blocks=3 if dtype.itemsize == 4 else 2,
        WIDTH=width,
        TEAM=team,
        LANE_COLUMNS=lane_columns,
        KEY=f"u{8 * key_bytes}",
    )


def _find_nearest(
    on: DevicePass, centres: Buffer, k: int, first: int, labels: Buffer, distances: Buffer | None
) -> None:
    rows, kernel = on.rows, nearest_kernel(k, on.rows.width, on.rows.dtype)
    on.stream.launch(
        kernel,
        on.stream.grid(kernel, rows.count, kernel.threads),
        *(rows.values, rows.weights, rows.count, centres, k, first, labels, distances, on.totals),
    )


def _sum_by_label(
    on: DevicePass, labels: Buffer, centres: Buffer | None, k: int, scale: Scale, factors: Buffer
) -> None:
    rows, width = on.rows, len(scale.factors) - 1
    kernel = sum_kernel(k, width, rows.dtype)
    team, lane_columns = _team(width)
    slabs = max(ceil_div(width, team * lane_columns), 1)
    on.stream.launch(
        kernel,
        on.stream.grid(kernel, ceil_div(rows.count, BLOCK_ROWS) * slabs),
        *(rows.values if width else None, rows.weights, rows.count, rows.first_row),
        *(labels, centres, k, factors, scale.row_limit, on.totals),
    )


@parameters.register
def _(op: ops.AssignAndSum, rows: DeviceRows) -> Parameters:
    k, width = op.centres.lines.shape
    tiled = fused_kernel(k, width, rows.values.dtype, rows.weights is not None) is None
    return (k, op.scale.row_limit), (pack_scorers(op.centres, tiled), op.scale.factors)


@launch.register
def _(op: ops.AssignAndSum, on: DevicePass) -> int:
    rows, k = on.rows, len(op.centres)
    kernel = fused_kernel(k, rows.width, rows.dtype, rows.weights is not None)
    centres, factors = on.parameters
    if kernel is None:
        labels = on.stream.scratch(rows.count, np.int32)
        _find_nearest(on, centres, k, 0, labels, None)
        _sum_by_label(on, labels, centres, k, op.scale, factors)
        return 2
    on.stream.launch(
        kernel,
        on.stream.grid(kernel, rows.count, BLOCK_ROWS),
        *(rows.values, rows.weights, rows.count, rows.first_row),
        *(centres, factors, op.scale.row_limit, on.totals),
    )
    return 1


@launch.register
def _(op: ops.Nearest, on: DevicePass) -> int:
    labels, distances = on.fields[ops.LABELS], on.fields[ops.SQUARED_DISTANCES]
    centres = send_scorers(op.centres, on.stream)
    _find_nearest(on, centres, len(op.centres), op.first_label, labels, distances)
    return 1


@launch.register
def _(op: ops.LabelWeights, on: DevicePass) -> int:
    factors = on.stream.send(op.scale.factors)
    _sum_by_label(on, on.fields[ops.LABELS], None, op.count, op.scale, factors)
    return 0


@launch.register
def _(op: ops.Distances, on: DevicePass) -> int:
    rows, k = on.rows, len(op.centres)
    kernel = distances_kernel(k, rows.width, rows.dtype)
    on.stream.launch(
        kernel,
        on.stream.grid(kernel, rows.count, kernel.threads),
        *(rows.values, rows.count, send_scorers(op.centres, on.stream), k, on.fields[op.output]),
    )
    return 1


@upcoming.register
def _(op: ops.AssignAndSum, rows: DeviceRows) -> Iterator[Kernel]:
    shape = len(op.centres), rows.width, rows.dtype
    yield fused_kernel(*shape, rows.weights is not None) or sum_kernel(*shape)
    yield nearest_kernel(*shape)
