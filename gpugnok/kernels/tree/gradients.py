"""The launcher of a boosting round's pass over the rows."""

import struct
from collections.abc import Iterator
from functools import cache

import numpy as np

from gpugnok.arrays import BLOCK_ROWS, Array, DType, power_of_two
from gpugnok.fixedpoint import EXACT_DIGITS
from gpugnok.kernels.runtime.kernel import WARP, Kernel
from gpugnok.kernels.runtime.launching import (
    DevicePass,
    DeviceRows,
    Parameters,
    launch,
    parameters,
    upcoming,
)
from gpugnok.kernels.tree.ensemble import tree_kernel
from gpugnok.kernels.tree.growth import growth_kernels
from gpugnok.ops.tree import gradients
from gpugnok.ops.tree.gradients import (
    ComputeGradients,
    LossKind,
    MarkValidationRows,
    Quantization,
    TreeObjective,
)

_THREADS = 256
#: Nodes whose splits wait in shared memory.
_STAGED = 2048
#: Larger updates are not replayed, which spares pinning memory for them.
_MOST_REPLAYED_NODES = 1 << 14

_OBJECTIVE = struct.Struct("4q2Q7d")
_UNSCALED = Quantization(1.0, 1.0, 0.0, 0.0)


@cache
def gradients_kernel(dtype: DType) -> Kernel:
    names = "EXACT_SUMS", "MAGNITUDES", "MAGNITUDE_OF_ONE", "PROBABILITY_BITS"
    words = _STAGED + gradients.FIRST_MAGNITUDE + _THREADS // WARP * gradients.EXACT_SUMS
    return tree_kernel(
        "compute_gradients",
        dtype,
        threads=_THREADS,
        shared_bytes=8 * words + 4 * gradients.MAGNITUDES,
        resident_blocks=3,
        STAGED=_STAGED,
        EXACT_DIGITS=EXACT_DIGITS,
        **{name: getattr(gradients, name) for name in names},
    )


@cache
def marking_kernel(dtype: DType) -> Kernel:
    return tree_kernel("mark_validation_rows", dtype)


def packed_objective(objective: TreeObjective, quantization: Quantization | None) -> Array:
    """As objective.cuh reads it."""
    head = _OBJECTIVE.pack(
        *(objective.kind, len(objective.base), len(objective.class_weights), objective.has_offsets),
        *(objective.held_key, objective.held_threshold, objective.unit, objective.quantile),
        *(objective.parameter, *(quantization or _UNSCALED)),
    )
    tail = np.concatenate([objective.base, objective.class_weights], dtype=np.float64)
    return np.frombuffer(head + tail.tobytes(), np.int64)


def _padded(array: Array, length: int) -> Array:
    padded = np.zeros(length, array.dtype)
    padded[: len(array)] = array
    return padded


@parameters.register
def _(op: ComputeGradients, rows: DeviceRows) -> Parameters:
    """Trees are padded to a few lengths, so that the rounds share their recorded launches."""
    arrays, room = [packed_objective(op.objective, op.quantization)], 0
    if op.update is not None:
        extents, nodes = op.update.trees
        room, words = power_of_two(len(nodes)), nodes.view(np.int64)
        arrays += [extents.view(np.int64), _padded(words, room * nodes.itemsize // 8)]
        arrays.append(_padded(op.update.values, room))
    key = op.reads, op.writes, len(arrays[0]), room
    return key if room <= _MOST_REPLAYED_NODES else None, arrays


@launch.register
def _(op: ComputeGradients, on: DevicePass) -> int:
    rows, kernel, objective = on.rows, gradients_kernel(on.rows.dtype), op.objective
    packed, *trees = on.parameters
    update = None, 0, None, None, 0, None
    if op.update is not None:
        (extents, nodes, values), layout = trees, op.update.layout
        tiles = on.row_buffers[layout.tiles]
        update = tiles, layout.n_groups, extents, nodes, values.size, values  # type: ignore[assignment]
    on.stream.launch(
        kernel,
        on.stream.grid(kernel, rows.count, BLOCK_ROWS),
        *(packed, rows.targets, rows.weights),
        on.row_buffers[objective.sums] if op.reads else None,
        *(rows.count, rows.first_row, *update),
        on.row_buffers[objective.pairs] if op.quantization else None,
        on.accumulators,
    )
    return int(op.update is not None)


@upcoming.register
def _(op: ComputeGradients, rows: DeviceRows) -> Iterator[Kernel]:
    yield from growth_kernels(op.objective.kind == LossKind.CLASSES)


@launch.register
def _(op: MarkValidationRows, on: DevicePass) -> int:
    rows, kernel = on.rows, marking_kernel(on.rows.dtype)
    on.stream.launch(
        kernel,
        on.stream.grid(kernel, rows.count, kernel.threads),
        *(on.stream.send(packed_objective(op.objective, None)), rows.targets, rows.weights),
        *(rows.count, rows.first_row),
        *(on.row_buffers[own] for own in op.writes),
    )
    return 0
