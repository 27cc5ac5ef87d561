"""The kernels of multi-layer perceptrons, for test_nvrtc.py."""

import numpy as np

from gpugnok.kernels.mlp import network as mlp
from gpugnok.kernels.mlp.wide_layers import plain_kernel
from gpugnok.ops.mlp.network import Network

SINGLE, DOUBLE = np.dtype("float32"), np.dtype("float64")
PLAIN = ("mlp_adam", "mlp_gather", "mlp_copy", "mlp_activate", "mlp_residuals", "mlp_collect")


def kernels_for(network, dtype):
    return [
        mlp.fused_kernel("mlp_gradient", network, dtype, True),
        mlp.fused_kernel("mlp_forward", network, dtype, True),
        mlp.loss_kernel(dtype),
        *(plain_kernel(name, dtype) for name in PLAIN),
    ]


BENCHMARK = Network((32, 64, 64, 1), "relu")
BENCHMARKED = [
    *kernels_for(BENCHMARK, SINGLE),
    mlp.fused_kernel("mlp_gradient", BENCHMARK, SINGLE, False),
]
AWKWARD = kernels_for(Network((19, 33, 1, 7, 26), "tanh"), DOUBLE)
