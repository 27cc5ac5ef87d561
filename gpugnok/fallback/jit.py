"""How the twins are compiled: without the GIL, without fast math, and cached on disk."""

import hashlib
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba

_ROOT = Path(__file__).parents[2]

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def compiled(function: Callable[..., Any]) -> Any:
    """A function that Python calls."""
    function.__qualname__ += f"_{_digest(function.__module__)}"
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # Numba found no folder that it may write to
        return numba.njit(**_OPTIONS)(function)


@cache
def _digest(module: str) -> str:
    """Of a module and all of ours that it imports.

    Numba's cache watches only a function's own file, yet a twin bakes in intrinsics and constants
    from others. So its name in the cache carries this.
    """
    sources, waiting = {}, [module]
    while waiting:
        name = waiting.pop()
        path = _ROOT.joinpath(*name.split(".")).with_suffix(".py")
        if name not in sources and path.is_file():
            sources[name] = path.read_text(encoding="utf-8")
            for home, names in re.findall(r"from (gpugnok\S*) import (\([^)]*|.*)", sources[name]):
                waiting += [home, *(f"{home}.{part}" for part in re.findall(r"\w+", names))]
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:12]


def inner(function: Callable[..., Any]) -> Any:
    """A function that only compiled code calls."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)
