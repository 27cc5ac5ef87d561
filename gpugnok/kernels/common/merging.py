"""The launcher that merges other devices' totals into this one's."""

from functools import cache

import numpy as np

from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.kernel import Kernel, specialise
from gpugnok.kernels.runtime.stream import Stream
from gpugnok.ops.base import Merge


@cache
def merge_kernel() -> Kernel:
    return specialise("merge_totals", np.dtype(np.float64))


def merge_totals(stream: Stream, others: Buffer, totals: Buffer, merge: Merge) -> None:
    kernel = merge_kernel()
    blocks = stream.grid(kernel, totals.size, kernel.threads)
    count = others.size // totals.size
    stream.launch(kernel, blocks, others, count, totals.size, merge == "max", totals)
