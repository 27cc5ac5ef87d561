"""The kernels on sparse rows, for test_nvrtc.py."""

import numpy as np

from gpugnok.kernels.common.sparse import sparse_kernel

_NAMES = [f"sparse_{name}" for name in ("expand", "ranges", "zeros", "spread", "score")]

BENCHMARKED = [sparse_kernel(name, np.dtype("float32")) for name in _NAMES]
AWKWARD = [sparse_kernel(name, np.dtype("float64")) for name in _NAMES]
