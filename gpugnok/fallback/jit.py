"""How the twins are compiled: without the GIL, without fast math, and cached on disk."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from gpugnok import arrays, fixedpoint
from gpugnok.ops import kmeans

# Numba's cache watches only a function's own file, yet a twin bakes in intrinsics and constants
# from others. Its name in the cache therefore carries a digest of them all.
_SOURCES = [
    *sorted(Path(__file__).parent.glob("*.py")),
    *(Path(str(module.__file__)) for module in (arrays, fixedpoint, kmeans)),
]
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def compiled(function: Callable[..., Any]) -> Any:
    """A function that Python calls."""
    function.__qualname__ += f"_{_DIGEST}"
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # Numba found no folder that it may write to
        return numba.njit(**_OPTIONS)(function)


def inner(function: Callable[..., Any]) -> Any:
    """A function that only compiled code calls."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)
