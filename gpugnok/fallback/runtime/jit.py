"""How the CPU kernels are compiled: without the GIL, without fast math, and cached on disk."""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

_ROOT = Path(__file__).parents[3]

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


class _Cache(FunctionCache):
    """Numba's disk cache, changed so that it loads quickly and its failures never fail a fit."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Numba's own method first imports the whole compiler and every installed extension, which
        # takes longer than most fits. Compiled code needs only the runtime.
        with suppress(Exception):
            rtsys.initialize(target_context)
            if loaded := self._load_overload(sig, target_context):
                return loaded
        with suppress(Exception):  # a damaged file is a miss
            return super().load_overload(sig, target_context)
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        # Either the index is damaged, or it now names a file that could not be written. Both are
        # cured by deleting it, and the second attempt starts a new one.
        for _ in range(2):
            with suppress(Exception):
                super().save_overload(sig, data)
                return
            with suppress(OSError):
                Path(self._cache_file._index_path).unlink()


def compiled(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls."""
    function.__qualname__ += f"_{_digest(function.__module__)}"
    dispatcher = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # Numba found no folder that it may write to
        dispatcher._cache = _Cache(function)
    return dispatcher


@cache
def _digest(module: str) -> str:
    """A hash of the source of a module and of all our modules that it imports.

    Numba's cache checks only a function's own file, yet a CPU kernel compiles in intrinsics and
    constants from others. So the function's name in the cache includes this hash.
    """
    sources, waiting = {}, [module]
    while waiting:
        name = waiting.pop()
        path = _ROOT.joinpath(*name.split("."))
        # The package's own `__init__` names every estimator, and gives compiled code nothing.
        path = path / "__init__.py" if "." in name and path.is_dir() else path.with_suffix(".py")
        if name not in sources and path.is_file():
            sources[name] = path.read_text(encoding="utf-8")
            for home, names in re.findall(r"from (gpugnok\S*) import (\([^)]*|.*)", sources[name]):
                waiting += [home, *(f"{home}.{part}" for part in re.findall(r"\w+", names))]
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:12]


def inner(function: Callable[..., Any]) -> Any:
    """Compile a function that only compiled code calls."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)
