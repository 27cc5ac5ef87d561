"""`launch`, with every op's launcher registered on it."""

from gpugnok.kernels import columns, kmeans, sampling  # noqa: F401
from gpugnok.kernels.launching import launch

__all__ = ["launch"]
