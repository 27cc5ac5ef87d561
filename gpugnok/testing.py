"""Fault injection, for testing how a program behaves when a device fails."""

from contextlib import AbstractContextManager
from typing import Literal

from gpugnok.errors import InputError
from gpugnok.kernels.runtime.fault_injection import inject

__all__ = ["inject_fault"]


def inject_fault(kind: Literal["oom", "lost"], after: int = 0) -> AbstractContextManager[None]:
    """Make one kernel launch fail, inside a `with` block.

    Launches are counted on real and emulated devices, from every thread. The CPU launches nothing,
    so a fit with ``device="cpu"`` is not affected.

    Parameters
    ----------
    kind : {"oom", "lost"}
        "oom" makes the launch run out of memory. "lost" takes its device, and all that the device
        holds, away until the block ends.
    after : int, default=0
        The number of launches that succeed before the one that fails.

    Returns
    -------
    context manager
        The fault is armed while the block runs.

    Raises
    ------
    InputError
        If `kind` is unknown, or `after` is not a whole number of at least 0.

    Examples
    --------
    >>> import warnings
    >>> import gpugnok as gg
    >>> model = gg.KMeans(2, random_state=0, device="emulated")
    >>> with warnings.catch_warnings(), gg.testing.inject_fault("lost"):
    ...     warnings.simplefilter("ignore", gg.FallbackWarning)
    ...     model = model.fit([[0.0], [1.0], [5.0]])
    >>> model.report_.to_dict()["faults"][0]["kind"]
    'lost'
    """
    if kind not in ("oom", "lost"):
        raise InputError(f"kind must be 'oom' or 'lost', not {kind!r}")
    if isinstance(after, bool) or not isinstance(after, int) or after < 0:
        raise InputError(f"after must be a whole number of at least 0, not {after!r}")
    return inject(kind, after)
