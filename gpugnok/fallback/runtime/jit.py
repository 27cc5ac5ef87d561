"""How the CPU kernels are compiled: without the GIL, without fast math, and cached on disk."""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from gpugnok.notices import announce_compiling

_ROOT = Path(__file__).parents[3]

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


_only_loading = ContextVar("only_loading", default=False)


class _NotCachedError(Exception):
    pass


class _Cache(FunctionCache):
    """Numba's disk cache, changed so that it loads quickly and its failures never fail a fit.

    `cache=True`, the public way, does neither, and has no setting or hook that would.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        loaded = self._load(sig, target_context)
        # Two processes that save different signatures at once may choose one file for both.
        if loaded is not None and loaded.signature.args == tuple(sig):
            return loaded
        if _only_loading.get():
            raise _NotCachedError
        return None

    def _load(self, sig: Any, target_context: Any) -> Any:
        # Numba's own method first imports the whole compiler and every installed extension, which
        # takes longer than most fits. Compiled code needs only the runtime.
        with suppress(Exception):
            rtsys.initialize(target_context)
            return self._load_overload(sig, target_context)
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


class _Announcer(event.Listener):
    def on_start(self, started: Any) -> None:
        if (started.data["dispatcher"].py_func.__module__ or "").startswith("gpugnok."):
            announce_compiling()

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Announcer())


def compiled(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls."""
    function.__qualname__ += f"_{_digest(function.__module__)}"
    dispatcher = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # Numba found no folder that it may write to
        dispatcher._cache = _Cache(function)
    return dispatcher


def is_missing(kernel: Any, signature: tuple[Any, ...]) -> bool:
    """Load a kernel if the cache has it. False also where there is no cache to put it in."""
    token = _only_loading.set(True)
    try:
        if isinstance(kernel._cache, _Cache):
            kernel.compile(signature)
    except _NotCachedError:
        return True
    finally:
        _only_loading.reset(token)
    return False


@cache
def _digest(module: str) -> str:
    """A hash of the source of a module and of all our modules that it imports.

    Numba's cache checks only a function's own file, yet a CPU kernel compiles in intrinsics and
    constants from others. So the function's name in the cache includes this hash.
    """
    hashes, waiting = {}, [module]
    while waiting:
        if (name := waiting.pop()) not in hashes and (source := _read_module(name)):
            hashes[name] = source[0]
            waiting += source[1]
    return hashlib.sha256(repr(sorted(hashes.items())).encode()).hexdigest()[:12]


@cache
def _read_module(name: str) -> tuple[str, list[str]] | None:
    """The hash of its source, and the modules that it may import. None if it is not ours."""
    path = _ROOT.joinpath(*name.split("."))
    # The package's own `__init__` names every estimator, and gives compiled code nothing.
    path = path / "__init__.py" if "." in name and path.is_dir() else path.with_suffix(".py")
    if not path.is_file():
        return None
    source, imported = path.read_text(encoding="utf-8"), []
    for home, names in re.findall(r"from (gpugnok\S*) import (\([^)]*|.*)", source):
        imported.append(home)
        if _is_package(home):
            imported += [f"{home}.{part}" for part in re.findall(r"\w+", names)]
    return hashlib.sha256(source.encode()).hexdigest(), imported


@cache
def _is_package(name: str) -> bool:
    return _ROOT.joinpath(*name.split(".")).is_dir()


def inner(function: Callable[..., Any]) -> Any:
    """Compile a function that only compiled code calls."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)
