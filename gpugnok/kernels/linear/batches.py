"""Passes that are too wide for a fused kernel: blocks of rows go through cuBLAS, in batches.

Every product of a table has one shape and one batch size, padded with zero rows where a shard
ends. So cuBLAS picks one algorithm, and a block's result does not depend on the partitioning.
"""

from collections.abc import Iterator
from functools import cache

from gpugnok.arrays import BLOCK_ROWS, Array, DType, ceil_div, power_of_two
from gpugnok.fixedpoint import Scale
from gpugnok.kernels.runtime.device import Buffer, Matrices
from gpugnok.kernels.runtime.kernel import C_TYPES, Kernel, specialise
from gpugnok.kernels.runtime.launching import DevicePass
from gpugnok.kernels.runtime.stream import Argument

# About what a large card's second cache holds, so that cuBLAS finds the staged rows there.
_BATCH_BYTES = 32 << 20


@cache
def stage_kernel(width: int, targets: int, source: DType, dtype: DType) -> Kernel:
    return specialise(
        "stage_rows", dtype, WIDTH=width, TARGETS=targets, SOURCE=C_TYPES[source.name]
    )


@cache
def collect_kernel(dtype: DType) -> Kernel:
    return specialise("collect_batch", dtype)


class BlasBatches:
    def __init__(self, on: DevicePass, dtype: DType, widest: int, scale: Scale) -> None:
        """`widest` is the longest row of any matrix that has a row for each of the table's."""
        self._on, self._dtype, self._scale = on, dtype, scale
        self._factors = on.stream.send(scale.factors)
        fitting = max(_BATCH_BYTES // (BLOCK_ROWS * widest * dtype.itemsize), 1)
        self.size = min(fitting, power_of_two(ceil_div(on.rows.table_rows, BLOCK_ROWS)))

    def starts(self) -> Iterator[int]:
        return iter(range(0, self._on.rows.count, self.size * BLOCK_ROWS))

    def scratch(self, lines: int, length: int) -> Matrices:
        """A matrix for each block of a batch."""
        buffer = self._on.stream.scratch(self.size * lines * length, self._dtype)
        return Matrices(buffer, (lines, length), length, lines * length)

    def constant(self, matrix: Array) -> Matrices:
        """The transpose of one matrix, for every block."""
        buffer = self._on.stream.send(matrix.astype(self._dtype))
        return Matrices(buffer, (matrix.shape[0], matrix.shape[1]), matrix.shape[1], 0, True)

    def stage(self, z: Matrices, start: int, weigh: bool, sources: tuple[Argument, ...]) -> None:
        """`sources` are the arguments that gram.cu and stage_rows.cu both begin with."""
        rows, stream = self._on.rows, self._on.stream
        kernel = stage_kernel(rows.width, z.pitch - 1 - rows.width, rows.dtype, self._dtype)
        blocks = stream.grid(kernel, z.buffer.size, kernel.threads)
        stream.launch(kernel, blocks, *sources, weigh, start, self.size * BLOCK_ROWS, z.buffer)

    def collect(
        self, results: Matrices, start: int, corner: tuple[int, int], size: int, offset: int
    ) -> None:
        """Add results to the accumulators' matrix, which is symmetric if it has one factor."""
        stream, accumulators = self._on.stream, self._on.accumulators
        kernel = collect_kernel(self._dtype)
        assert isinstance(accumulators, Buffer)
        stream.launch(
            kernel,
            stream.grid(kernel, results.stride, kernel.threads),
            *(results.buffer, self.size, self._on.rows.count - start, *results.shape, *corner),
            *(size, len(self._scale.factors) == 1, self._factors, self._scale.row_limit),
            *(offset, (accumulators.size - offset) // 2, accumulators),
        )
