"""`twin`, with every op's twin registered on it."""

from gpugnok.fallback import columns, kmeans, sampling  # noqa: F401
from gpugnok.fallback.twins import twin

__all__ = ["twin"]
