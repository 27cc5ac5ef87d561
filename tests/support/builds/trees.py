"""The kernels of trees, for test_nvrtc.py."""

import numpy as np

from gpugnok.kernels.tree import binning, ensemble, gradients, histograms, splits

SINGLE, DOUBLE = np.dtype("float32"), np.dtype("float64")

BENCHMARKED = [
    binning.bin_kernel(32, SINGLE),
    gradients.loss_kernel(SINGLE),
    gradients.pairs_kernel(SINGLE),
    gradients.digits_kernel(SINGLE),
    histograms.list_kernel(),
    histograms.pairs_kernel(2),
    histograms.classes_kernel(),
    histograms.siblings_kernel(),
    splits.splits_kernel(),
    ensemble.add_kernel(32, SINGLE),
    ensemble.scale_kernel(SINGLE),
]
AWKWARD = [
    binning.bin_kernel(3, DOUBLE),
    gradients.loss_kernel(DOUBLE),
    gradients.pairs_kernel(DOUBLE),
    histograms.pairs_kernel(1),
    ensemble.add_kernel(1000, DOUBLE),
]
