"""The twin of known totals."""

from gpugnok.arrays import DType
from gpugnok.fallback.twins import Chunk, Twin, Whole, twin
from gpugnok.ops.known import Known


@twin.register
def _(op: Known, width: int, dtype: DType) -> Twin:
    def run(chunk: Chunk) -> int:
        chunk.totals[:] = op.totals
        return 0

    return Whole(run)
