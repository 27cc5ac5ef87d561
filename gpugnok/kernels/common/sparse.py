"""Launchers on sparse rows: expansion, column statistics, linear scores and taking rows."""

from functools import cache, singledispatch

import numpy as np

from gpugnok.arrays import DType
from gpugnok.kernels.runtime.arguments import Argument
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.kernel import Kernel, specialise
from gpugnok.kernels.runtime.launching import DeviceCsr, DevicePass
from gpugnok.kernels.runtime.stream import Stream
from gpugnok.ops.base import Op
from gpugnok.ops.common.columns import ColumnRanges, ColumnSpread
from gpugnok.ops.common.sampling import TakeRows
from gpugnok.ops.common.scores import Score
from gpugnok.ops.common.sparse import import_sparse_backend, uncentred

# As in sparse.cuh: the lanes that share a row, and the size of `ColumnSums`.
_GROUP = 8
COLUMN_SUMS_BYTES = 1024 * (8 + 16)


@singledispatch
def launch_sparse(op: Op, on: DevicePass) -> int:
    """As `launch`, for rows that have `sparse` in place of `values`."""
    raise NotImplementedError(f"{type(op).__name__} has no sparse launcher")


@cache
def has_sparse_launcher(kind: type) -> bool:
    import_sparse_backend(kind, "gpugnok.kernels")
    return launch_sparse.dispatch(kind) is not launch_sparse.dispatch(Op)


@cache
def sparse_kernel(name: str, dtype: DType) -> Kernel:
    """One build serves every width."""
    shared = COLUMN_SUMS_BYTES if name == "sparse_spread" else 0
    return specialise(name, dtype, shared_bytes=shared)


def launch_on_rows(kernel: Kernel, stream: Stream, rows: DeviceCsr | None, *more: Argument) -> None:
    assert rows is not None
    blocks = stream.grid(kernel, rows.starts.size - 1, kernel.threads // _GROUP)
    stream.launch(kernel, blocks, rows.starts, rows.columns, rows.values, *more)


def expand(stream: Stream, rows: DeviceCsr, width: int, zeros: Buffer) -> None:
    kernel = sparse_kernel("sparse_expand", zeros.dtype)
    launch_on_rows(kernel, stream, rows, rows.starts.size - 1, width, zeros)


@launch_sparse.register
def _(op: ColumnRanges, on: DevicePass) -> int:
    rows, stream = on.rows, on.stream
    kernel, zeros = (sparse_kernel(name, rows.dtype) for name in ("sparse_ranges", "sparse_zeros"))
    counts = stream.zeros(op.width + 1, np.uint64)
    more = rows.weights, rows.count, op.width, counts, on.accumulators
    launch_on_rows(kernel, stream, rows.sparse, *more)
    blocks = stream.grid(zeros, op.width, zeros.threads)
    stream.launch(zeros, blocks, counts, op.width, on.accumulators)
    return 1


@launch_sparse.register
def _(op: ColumnSpread, on: DevicePass) -> int:
    rows, stream = on.rows, on.stream
    launch_on_rows(
        *(sparse_kernel("sparse_spread", rows.dtype), stream, rows.sparse),
        *(rows.weights, rows.count, rows.width, stream.send(op.shift), stream.send(op.shrink)),
        *(float(op.scale.factors[0]), op.scale.row_limit, on.accumulators),
    )
    return 1


@launch_sparse.register
def _(op: Score, on: DevicePass) -> int:
    rows, (slopes, offsets) = on.rows, map(on.stream.send, uncentred(op.coefficients))
    launch_on_rows(
        *(sparse_kernel("sparse_score", rows.dtype), on.stream, rows.sparse, rows.count),
        *(slopes, offsets, offsets.size, on.row_buffers[op.output], on.accumulators),
    )
    return 1


@launch_sparse.register
def _(op: TakeRows, on: DevicePass) -> int:
    rows, numbers = on.rows, on.stream.send(op.numbers)
    launch_on_rows(
        *(sparse_kernel("sparse_take", rows.dtype), on.stream, rows.sparse, rows.weights),
        *(rows.count, rows.first_row, op.width, numbers, numbers.size, on.accumulators),
    )
    return 0
