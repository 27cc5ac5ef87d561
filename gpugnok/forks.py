"""A forked child has only the thread that forked, so no lock may be left to another one."""

import os
import sys
import threading
from functools import cached_property
from typing import Any, TypeVar, cast

Lock = TypeVar("Lock")

_register = getattr(os, "register_at_fork", lambda **_: None)  # Windows has no fork
_held: list[Any] = []


def freed_at_fork(lock: Lock) -> Lock:
    """For a lock that lasts as long as the process. A child gets it unlocked."""
    _register(after_in_child=cast(Any, lock)._at_fork_reinit)
    return lock


def _wait_for_compiler() -> None:
    """Numba's state is not whole while it compiles or loads a kernel, so a fork must wait."""
    module = sys.modules.get("numba.core.compiler_lock")
    if (lock := getattr(module, "global_compiler_lock", None)) is not None:
        lock.acquire()
        _held.append(lock)


def _release_compiler() -> None:
    if _held:
        _held.pop().release()


def _free_cached_properties() -> None:
    """In Python 3.11, each has one lock for all the objects of its class."""
    modules = [module for name, module in sys.modules.items() if name.startswith("gpugnok.")]
    for kind in {v for module in modules for v in vars(module).values() if isinstance(v, type)}:
        for member in vars(kind).values():
            if isinstance(member, cached_property):
                vars(member)["lock"] = threading.RLock()


_register(
    before=_wait_for_compiler, after_in_parent=_release_compiler, after_in_child=_release_compiler
)
if sys.version_info < (3, 12):
    _register(after_in_child=_free_cached_properties)
