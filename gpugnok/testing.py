"""Failure drills."""

from contextlib import AbstractContextManager
from typing import Literal

from gpugnok.errors import InputError
from gpugnok.kernels.runtime.fault_injection import inject

__all__ = ["inject_fault"]


def inject_fault(kind: Literal["oom", "lost"], after: int = 0) -> AbstractContextManager[None]:
    """A context in which the device launch that follows `after` others fails, once.

    "oom" makes that launch run out of memory. "lost" takes its device, and all that it holds, away
    until the context ends. Launches count on real and emulated devices, from every thread; the
    CPU launches nothing.
    """
    if kind not in ("oom", "lost"):
        raise InputError(f"kind must be 'oom' or 'lost', not {kind!r}")
    if isinstance(after, bool) or not isinstance(after, int) or after < 0:
        raise InputError(f"after must be a whole number of at least 0, not {after!r}")
    return inject(kind, after)
