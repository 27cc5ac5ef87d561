"""The kernels of ARIMA, for test_nvrtc.py. Each has one build a float type, for all orders."""

import numpy as np

from gpugnok.kernels.arima import kalman as arima

_KERNELS = arima.likelihoods_kernel, arima.states_kernel
BENCHMARKED = [kernel(np.dtype("float32")) for kernel in _KERNELS]
AWKWARD = [kernel(np.dtype("float64")) for kernel in _KERNELS]
