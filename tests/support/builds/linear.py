"""The kernels of linear models and PCA, for test_nvrtc.py."""

import numpy as np

from gpugnok.kernels.common import scores
from gpugnok.kernels.linear import batches, gram, logistic

SINGLE, DOUBLE = np.dtype("float32"), np.dtype("float64")

BENCHMARKED = [
    gram.fused_kernel(32, 0, SINGLE, SINGLE),
    gram.fused_kernel(32, 1, SINGLE, SINGLE),
    gram.group_kernel(8, 1, SINGLE, DOUBLE),
    gram.reach_kernel(8, 1, SINGLE, DOUBLE),
    logistic.fused_kernel(2, 32, SINGLE, False),
    logistic.fused_kernel(10, 32, SINGLE, False),
    logistic.residuals_kernel(10, SINGLE),
    batches.stage_kernel(512, 1, SINGLE, SINGLE),
    batches.collect_kernel(SINGLE),
    scores.score_kernel(1, 32, SINGLE),
    scores.classify_kernel(SINGLE),
]
AWKWARD = [
    gram.fused_kernel(1, 0, DOUBLE, DOUBLE),
    gram.fused_kernel(67, 4, SINGLE, DOUBLE),
    gram.fused_kernel(19, 2, SINGLE, SINGLE),
    logistic.fused_kernel(3, 67, DOUBLE, True),
    logistic.residuals_kernel(2, DOUBLE),
    batches.stage_kernel(2051, 0, SINGLE, DOUBLE),
]
