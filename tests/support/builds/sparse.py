"""The kernels on sparse rows, for test_nvrtc.py."""

import numpy as np

from gpugnok.kernels.common.sparse import sparse_kernel
from gpugnok.kernels.linear.sparse import gradient_kernel

_NAMES = [
    f"sparse_{name}" for name in ("expand", "ranges", "zeros", "spread", "score", "take", "gram")
]

BENCHMARKED, AWKWARD = (
    [gradient_kernel(dtype), *(sparse_kernel(name, dtype) for name in _NAMES)]
    for dtype in map(np.dtype, ("float32", "float64"))
)
