"""Settings that apply to every fit: `set_config` and `config_context`."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any, Literal

from gpugnok.errors import InputError


@dataclass(frozen=True)
class Config:
    on_fault: Literal["fallback", "raise"] = "fallback"
    memory_limit: int | None = None
    threads: int | None = None
    temp_directory: str | os.PathLike[str] | None = None
    #: An address, or a `distributed.Client`.
    cluster: Any = None

    def __post_init__(self) -> None:
        if self.on_fault not in ("fallback", "raise"):
            raise InputError(f"on_fault must be 'fallback' or 'raise', not {self.on_fault!r}")
        for name in ("memory_limit", "threads"):
            value = getattr(self, name)
            if value is not None and not is_count(value):
                raise InputError(f"{name} must be a positive whole number or None, not {value!r}")
        if not isinstance(self.temp_directory, str | os.PathLike | None):
            raise InputError(f"temp_directory must be a path or None, not {self.temp_directory!r}")
        client = getattr(sys.modules.get("distributed"), "Client", str)
        if not isinstance(self.cluster, str | client | None) or self.cluster == "":
            raise InputError(
                "cluster must be a Dask scheduler's address, such as 'tcp://head:8786', a Dask "
                f"Client or None, not {self.cluster!r}"
            )

    @property
    def thread_count(self) -> int:
        if self.threads is not None:
            return int(self.threads)
        if hasattr(os, "sched_getaffinity"):
            return len(os.sched_getaffinity(0))
        return os.cpu_count() or 1


_process_config = Config()
_overrides: ContextVar[Mapping[str, Any] | None] = ContextVar("overrides", default=None)


def is_count(value: object) -> bool:
    """Whether `value` is a whole number of at least 1. A boolean is not."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1


def current_config() -> Config:
    overrides = _overrides.get()
    return replace(_process_config, **overrides) if overrides else _process_config


def set_config(**settings: Any) -> None:
    """Change settings for the whole process.

    Parameters
    ----------
    **settings
        Any of the settings below. Those that are not named keep their values.

    Other Parameters
    ----------------
    on_fault : {"fallback", "raise"}, default="fallback"
        After a device fault, finish on the CPU with a `FallbackWarning`, or raise `DeviceError`.
    memory_limit : int or None, default=None
        The bytes that gpugnok may hold on one device, whether a GPU or the CPU. Beyond it, rows are
        streamed to a GPU, and host arrays spill to a file. None allows all the free memory.
    threads : int or None, default=None
        The number of threads for passes on the CPU. None uses every core available to the process.
    temp_directory : str, path-like or None, default=None
        The folder for spill files. None is the system's temporary folder.
    cluster : str, distributed.Client or None, default=None
        A Dask scheduler's address, or a client, whose workers then do the fits. None fits in this
        process.

    Raises
    ------
    InputError
        If a setting is unknown or its value is not allowed. Nothing is changed then.

    See Also
    --------
    config_context : Change settings inside a `with` block.

    Examples
    --------
    >>> import gpugnok as gg
    >>> gg.set_config(threads=4, on_fault="raise")
    >>> gg.set_config(threads=None, on_fault="fallback")
    """
    global _process_config
    _process_config = _changed(_process_config, settings)


@contextmanager
def config_context(**settings: Any) -> Iterator[None]:
    """Override the settings of `set_config` inside a `with` block, for this thread alone.

    Parameters
    ----------
    **settings
        Any of `on_fault`, `memory_limit`, `threads`, `temp_directory` and `cluster`, as described
        in `set_config`. Blocks may be nested; the innermost value wins.

    Yields
    ------
    None

    Raises
    ------
    InputError
        If a setting is unknown or its value is not allowed.

    Examples
    --------
    >>> import gpugnok as gg
    >>> with gg.config_context(threads=1, memory_limit=2**30):
    ...     model = gg.KMeans(2).fit([[0.0], [1.0], [5.0]])
    """
    _changed(current_config(), settings)
    token = _overrides.set({**(_overrides.get() or {}), **settings})
    try:
        yield
    finally:
        _overrides.reset(token)


def _changed(config: Config, settings: Mapping[str, Any]) -> Config:
    known = [field.name for field in fields(Config)]
    for name in settings:
        if name not in known:
            raise InputError(f"unknown setting {name!r}; the settings are {', '.join(known)}")
    return replace(config, **settings)
