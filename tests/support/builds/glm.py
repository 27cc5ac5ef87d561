"""The kernels of the families without classes, for test_nvrtc.py."""

import numpy as np

from gpugnok.kernels.linear import logistic
from gpugnok.ops.linear.families import Link

SINGLE, DOUBLE = np.dtype("float32"), np.dtype("float64")

BENCHMARKED = [
    logistic.fused_kernel(1, 32, SINGLE, False, Link.LOG, False),
    logistic.inverse_link_kernel(SINGLE),
]
AWKWARD = [
    logistic.fused_kernel(1, 19, DOUBLE, True, Link.IDENTITY, True),
    logistic.residuals_kernel(1, SINGLE, Link.LINEAR, True),
]
