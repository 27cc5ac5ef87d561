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

    on_fault
        "fallback" (the default) finishes on the CPU after a device fault; "raise" raises
        `DeviceError`.
    memory_limit
        Bytes that gpugnok may hold on one device, be it a GPU or the CPU. Past it rows stream to a
        GPU, and the host's move to a file. None (the default) allows all that is free.
    temp_directory
        The folder for those files. None (the default) is the system's own.
    threads
        Threads for passes on the CPU. None (the default) uses every core this process may run on.
    cluster
        A Dask scheduler's address, or a Dask `Client`, whose workers then do the fits. None (the
        default) fits in this process.
    """
    global _process_config
    _process_config = _changed(_process_config, settings)


@contextmanager
def config_context(**settings: Any) -> Iterator[None]:
    """Override the settings of `set_config` inside a `with` block, for this thread alone."""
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
