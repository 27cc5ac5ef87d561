"""The errors and the warning that gpugnok raises."""

import sys
import warnings
from typing import Literal

FaultKind = Literal["oom", "lost", "bug"]

# Modules whose frames stand between a user's call and ours.
_INNER_MODULES = ("gpugnok.", "contextlib", "sklearn.utils._set_output")


class InputError(ValueError):
    """The data, a parameter, a statement or a file is at fault. The message names the cause."""


class NoRows(InputError):
    """A table has no rows, or none of any weight."""


class DeviceError(RuntimeError):
    """A device is absent or has failed, and the work could not go on without it."""


class DeviceFault(DeviceError):
    """A device failed in mid-run. The engine can recover from these, and from nothing else.

    `kind` is "oom" (out of memory), "lost" (gone, or past a deadline) or "bug" (one of our
    kernels failed to compile, or made an illegal access).
    """

    def __init__(self, kind: FaultKind, device: str, detail: str) -> None:
        super().__init__(kind, device, detail)
        self.kind = kind
        self.device = device
        self.detail = detail

    def __str__(self) -> str:
        what = {
            "oom": "ran out of memory",
            "lost": "was lost",
            "bug": "hit a bug in gpugnok; please report it",
        }[self.kind]
        return f"{self.device} {what} ({self.detail})"


class TrainingCancelled(RuntimeError):
    """The run was stopped on request, between two passes over the rows."""


class FallbackWarning(UserWarning):
    """A device failed, and the CPU finished the work."""


def warn(message: str, category: type[Warning]) -> None:
    """Warn, pointing at the nearest caller outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_INNER_MODULES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
