"""The kernels of trees, for test_nvrtc.py."""

import numpy as np

from gpugnok.kernels.tree import binning, ensemble, gradients, growth, leaves, shap

SINGLE, DOUBLE = np.dtype("float32"), np.dtype("float64")

BENCHMARKED = [
    binning.bin_kernel(32, SINGLE),
    gradients.gradients_kernel(SINGLE),
    gradients.marking_kernel(SINGLE),
    *growth.growth_kernels(classes=False),
    growth.histograms_kernel(classes=True),
    growth.small_kernel("start_lists"),
    *(
        leaves.leaves_kernel(name, SINGLE)
        for name in ("assign_leaves", "residual_digits", "clipped_gradients", "huber_gradients")
    ),
    ensemble.add_kernel(32, SINGLE),
    ensemble.scale_kernel(SINGLE),
    shap.shap_kernel(),
]
AWKWARD = [
    binning.bin_kernel(3, DOUBLE),
    gradients.gradients_kernel(DOUBLE),
    growth.splits_kernel(general=True),
    growth.small_kernel("copy_by_depth"),
    growth.route_kernel("uint16"),
    growth.route_kernel("uint32"),
    ensemble.add_kernel(1000, DOUBLE),
]
