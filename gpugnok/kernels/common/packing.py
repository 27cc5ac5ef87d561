"""The launcher that turns device columns of any type and stride into row-major rows."""

from collections.abc import Sequence
from functools import cache

from gpugnok.arrays import Array, DType, ceil_div
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.kernel import C_TYPES, WARP, Kernel, specialise
from gpugnok.kernels.runtime.stream import Stream


@cache
def pack_kernel(source: DType, dtype: DType) -> Kernel:
    shared = WARP * (WARP + 1) * dtype.itemsize
    return specialise("pack_rows", dtype, shared_bytes=shared, SOURCE=C_TYPES[source.name])


def pack_rows(
    stream: Stream,
    source: DType,
    layout: Array,
    memory: Sequence[Buffer],
    encoding: Array,
    rows: Buffer,
) -> None:
    """Fill some columns of `rows`. See pack_rows.cu for `layout` and `encoding`."""
    kernel, width = pack_kernel(source, rows.dtype), len(encoding)
    count = rows.size // width
    along_rows = len(layout) > 1 and abs(layout[1, 0] - layout[0, 0]) < abs(layout[0, 1])
    stream.launch(
        kernel,
        stream.grid(kernel, ceil_div(count, WARP) * ceil_div(len(layout), WARP)),
        *(stream.send(layout), len(layout), bool(along_rows), stream.send(encoding)),
        *(count, width, rows),
        indirect=memory,
    )
