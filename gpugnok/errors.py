"""The errors and the warnings that gpugnok raises."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

FaultKind = Literal["oom", "lost", "bug"]

# Modules whose frames stand between a user's call and ours.
_INNER_MODULES = ("gpugnok.", "contextlib", "sklearn.utils._set_output")


class InputError(ValueError):
    """The data, a parameter, a statement or a file is at fault.

    The message names the cause. It is a `ValueError`, as in scikit-learn.

    Examples
    --------
    >>> import gpugnok as gg
    >>> try:
    ...     gg.set_config(threads=0)
    ... except gg.InputError as error:
    ...     print(error)
    threads must be a positive whole number or None, not 0
    """


class NoRows(InputError):
    """A table has no rows, or none of positive weight."""


class DeviceError(RuntimeError):
    """A device is absent or has failed, and the work could not go on without it.

    It is raised when `device` names a GPU that cannot be used, and after a device fault under
    ``on_fault="raise"``.

    Examples
    --------
    >>> import gpugnok as gg
    >>> try:
    ...     model = gg.KMeans(2, device="cuda").fit([[0.0], [1.0], [5.0]])
    ... except gg.DeviceError:
    ...     model = gg.KMeans(2, device="cpu").fit([[0.0], [1.0], [5.0]])
    """


class DeviceFault(DeviceError):
    """A device failed during a run. The engine recovers from these, and from nothing else.

    Parameters
    ----------
    kind : {"oom", "lost", "bug"}
        The device ran out of memory; it is gone or missed a deadline; or one of our kernels failed
        to compile or made an illegal access.
    device : str
        The device's name, such as "cuda:0".
    detail : str
        What the driver or the library reported.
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
    """The run was stopped on request, between two passes over the rows.

    A cancelled ``CREATE MODEL`` stores no model.

    Examples
    --------
    >>> from gpugnok.errors import TrainingCancelled
    >>> issubclass(TrainingCancelled, RuntimeError)
    True
    """


class FallbackWarning(UserWarning):
    """A device failed, and the CPU finished the work.

    The message names the device and the fault. Use ``set_config(on_fault="raise")`` to get a
    `DeviceError` instead.

    Examples
    --------
    >>> import warnings
    >>> import gpugnok as gg
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("ignore", gg.FallbackWarning)
    ...     model = gg.KMeans(2).fit([[0.0], [1.0], [5.0]])
    """


class DataWarning(UserWarning):
    """The data was used, but perhaps not as you meant.

    For example, rows were left out, a file's format was guessed, or values lie far outside those of
    training.

    Examples
    --------
    >>> import warnings
    >>> import gpugnok as gg
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("ignore", gg.DataWarning)
    ...     model = gg.ARIMA((1, 0, 0)).fit([1.0, 3.0, 2.0, 5.0, 4.0, 4.0, 6.0, 3.0])
    """


class UnseenCategoryWarning(DataWarning):
    """A column has categories that training did not see.

    They are treated as missing values.

    Examples
    --------
    >>> import warnings
    >>> import pyarrow as pa
    >>> import gpugnok as gg
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("ignore", gg.UnseenCategoryWarning)
    ...     model = gg.DecisionTreeRegressor().fit(pa.table({"city": ["Oslo", "Rome"]}), [1, 2])
    ...     predicted = model.predict(pa.table({"city": ["Lima"]}))
    """


class ParameterWarning(UserWarning):
    """A parameter has no effect, or does not suit the data.

    The message names the parameter to change.

    Examples
    --------
    >>> import warnings
    >>> import gpugnok as gg
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("ignore", gg.ParameterWarning)
    ...     model = gg.GradientBoostingRegressor().fit([[0.0], [1.0]], [0.0, 1.0])
    """


class StatementWarning(UserWarning):
    """A SQL statement ran, with an effect that you may not expect.

    For example, a column was renamed, or a macro still calls a model by its old name.

    Examples
    --------
    >>> import warnings
    >>> import gpugnok as gg
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("ignore", gg.StatementWarning)
    ...     session = gg.connect()
    >>> session.close()
    """


def warn(message: str, category: type[Warning]) -> None:
    """Warn, pointing at the nearest caller outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_INNER_MODULES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@contextmanager
def without_row_numbers(prefix: str = "") -> Iterator[None]:
    """An estimator counts rows within a batch, which means nothing to the caller."""
    try:
        yield
    except InputError as error:
        cause = re.sub(r"(, first)? in row [0-9,]*[0-9]", "", str(error))
        error.args = (prefix + cause,)
        raise
