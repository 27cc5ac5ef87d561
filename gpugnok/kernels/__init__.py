"""The CUDA kernels, their launchers, and the two runtimes that execute them."""
