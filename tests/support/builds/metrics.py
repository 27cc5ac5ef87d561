"""The kernels that evaluate a model, for test_nvrtc.py."""

import numpy as np

from gpugnok.kernels.common import metrics

_EVERY = metrics.residuals_kernel, metrics.tallies_kernel, metrics.ranks_kernel

BENCHMARKED = [kernel(np.dtype("float32")) for kernel in _EVERY]
AWKWARD = [kernel(np.dtype("float64")) for kernel in _EVERY]
