"""The CPU kernels of the kernels, in NumPy and Numba, and the threads that run them."""
