"""The kernels of placement and of k-means, for test_nvrtc.py."""

import numpy as np

from gpugnok.kernels.common import columns, merging, packing, sampling
from gpugnok.kernels.kmeans import lloyd as kmeans
from gpugnok.kernels.kmeans import screening

SINGLE, DOUBLE = np.dtype("float32"), np.dtype("float64")


def kernels_for(width, dtype, weighted):
    return [
        columns.ranges_kernel(width, dtype),
        columns.spread_kernel(width, dtype),
        kmeans.fused_kernel(8, min(width, 33), dtype, weighted),
        kmeans.nearest_kernel(8, width, dtype),
        kmeans.nearest_kernel(256, width, dtype),
        kmeans.nearest_kernel(256, width, dtype, labelled=True),
        screening.screen_kernel(width),
        screening.recheck_kernel(256, width),
        kmeans.sum_kernel(width, dtype, weighted),
        kmeans.sum_kernel(0, dtype, weighted),
        kmeans.distances_kernel(8, width, dtype),
        sampling.draw_kernel(dtype),
        sampling.take_kernel(dtype),
        packing.pack_kernel(np.dtype("int16") if weighted else dtype, dtype),
        merging.merge_kernel(),
    ]


BENCHMARKED = [*kernels_for(32, SINGLE, False), kmeans.fused_kernel(16, 16, SINGLE, False)]
AWKWARD = kernels_for(2051, DOUBLE, True)
