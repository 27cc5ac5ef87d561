"""The kernels of ARIMA, for test_nvrtc.py. Each has one build, for all orders."""

from gpugnok.kernels import arima

BENCHMARKED = [arima.likelihoods_kernel(), arima.states_kernel()]
AWKWARD = []
