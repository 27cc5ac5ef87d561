"""The launcher that merges other devices' accumulators into this one's."""

from functools import cache

import numpy as np

from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.kernel import Kernel, specialise
from gpugnok.kernels.runtime.stream import Stream
from gpugnok.ops.base import Merge


@cache
def merge_kernel() -> Kernel:
    return specialise("merge_accumulators", np.dtype(np.float64))


def merge_accumulators(stream: Stream, others: Buffer, accumulators: Buffer, merge: Merge) -> None:
    kernel = merge_kernel()
    blocks = stream.grid(kernel, accumulators.size, kernel.threads)
    count = others.size // accumulators.size
    stream.launch(kernel, blocks, others, count, accumulators.size, merge == "max", accumulators)
