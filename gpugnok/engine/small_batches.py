"""Running a prediction's ops on a few rows, in the calling thread and without a placement.

The ops are recorded once from an ordinary run on the CPU. Later batches go through the same CPU
kernels, already prepared, and so get the same bits.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpugnok.arrays import Array, DType
from gpugnok.engine.lineage import StepResult
from gpugnok.engine.partitions import Partitions, Pending
from gpugnok.engine.placement import Placement
from gpugnok.fallback.runtime.dispatch import Chunk, prepare_kernel
from gpugnok.ops.base import Accumulating, Op, RowBuffer

_NO_ACCUMULATORS = np.zeros(0, np.uint64)


class Recorder(Partitions):
    """Partitions that list the ops which they run."""

    def __init__(self, placement: Placement) -> None:
        super().__init__(placement)
        self.ops: list[Op] = []

    def _run(self, op: Op, given: Sequence[Pending[Any]]) -> StepResult:
        assert not given, "a replay keeps no accumulators"
        self.ops.append(op)
        return super()._run(op, given)


class PreparedOp:
    """An op with its CPU kernel. The kernel has working memory, so it serves one thread at once."""

    def __init__(self, op: Op, width: int, dtype: DType) -> None:
        self.run = prepare_kernel(op, width, dtype)
        self.writes = [(written, written.dtype_beside(dtype)) for written in op.writes]
        self.accumulating = op if isinstance(op, Accumulating) else None


class SmallBatch:
    """At most one block of rows, with the calls of `Partitions` that finish a prediction."""

    def __init__(self, values: Array, targets: Array | None) -> None:
        """Both are read-only and row-major."""
        (self.count, self.width), self.dtype = values.shape, values.dtype
        self.row_buffers: dict[RowBuffer, Array] = {}
        read_targets = None if targets is None else lambda start, stop: targets[start:stop]
        self._chunk = Chunk(
            0, self.count, lambda start, stop: values[start:stop], read_targets,
            values[0, :0], self.row_buffers, _NO_ACCUMULATORS, in_place=True,
        )  # fmt: skip

    def run(self, prepared: PreparedOp) -> None:
        """Raises what decoding the op's accumulators would."""
        for row_buffer, dtype in prepared.writes:
            if row_buffer not in self.row_buffers:
                self.row_buffers[row_buffer] = np.empty((self.count, *row_buffer.shape), dtype)
        chunk, op = self._chunk, prepared.accumulating
        chunk.accumulators = np.zeros(op.n_accumulators, np.uint64) if op else _NO_ACCUMULATORS
        prepared.run(chunk)
        if op:
            op.decode(chunk.accumulators)

    def map(self, op: Op) -> None:
        self.run(PreparedOp(op, self.width, self.dtype))

    def fetch(self, row_buffer: RowBuffer) -> Array:
        return self.row_buffers.pop(row_buffer)

    deliver = fetch

    def forget(self, row_buffer: RowBuffer) -> None:
        self.row_buffers.pop(row_buffer, None)
