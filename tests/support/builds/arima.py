"""The kernels of ARIMA, for test_nvrtc.py. Each has one build, for all orders."""

from gpugnok.kernels.arima import kalman as arima

BENCHMARKED = [arima.likelihoods_kernel(), arima.states_kernel()]
AWKWARD = []
