"""The CPU kernels of the ops, in NumPy and Numba, and the threads that run them."""
