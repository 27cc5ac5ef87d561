"""Building kernels and launching them, on real and emulated devices."""
