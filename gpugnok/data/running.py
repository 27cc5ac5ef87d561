"""Your own training code, on the rows that a Dataset has placed."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gpugnok.data.dataset import Dataset, contents, prepared_for_fit
from gpugnok.data.targets import as_given
from gpugnok.engine.cluster.running import run_function
from gpugnok.engine.partitions import Partitions
from gpugnok.errors import InputError
from gpugnok.ops.common.sampling import TakeRows

Result = TypeVar("Result")


def run(function: Callable[[Any], Result], dataset: Dataset) -> list[Result]:
    """Call a function beside the rows of each device, or CPU worker, that holds some of a dataset.

    All calls run at the same time. If one raises or its worker is lost, the others are released
    and the error is raised here. The function is never called again after a fault.

    Parameters
    ----------
    function : callable
        It takes one argument, `worker`. On a cluster, it and its result are pickled. `worker` has:

        - `rank`, `world_size`: this call's number, and how many calls there are.
        - `device`: a name such as "cuda:0" or "cpu". A GPU is the thread's current device.
        - `X`, `y`, `sample_weight`: its rows, as CuPy arrays on a GPU and otherwise as NumPy
          arrays. The last two may be None. Categories in `X` are integer codes, and sparse rows
          are a CSR matrix. `y` keeps its type; text stays on the host.
        - `allreduce(array, op="sum")`: returns the "sum", "max" or "min" over all ranks, which
          all get the same bits. Every rank must make the same calls in the same order.
        - `cancelled`: true once another rank has failed or the caller was interrupted. From then
          on, `allreduce` raises `TrainingCancelled`.
        - `rendezvous`: a `(host, port)` that is free on rank 0, for another library's ranks.
    dataset : Dataset
        The rows.

    Returns
    -------
    list
        What the function returned, by rank.

    Raises
    ------
    Exception
        What a rank raised, with that rank's traceback.
    DeviceError
        If a worker was lost while the function ran.

    Examples
    --------
    >>> import numpy as np
    >>> import gpugnok as gg
    >>> data = gg.Dataset(np.arange(6.0).reshape(3, 2), device="cpu")
    >>> gg.run(lambda worker: worker.allreduce(worker.X.sum(axis=0)), data)
    [array([6., 9.])]
    """
    if not callable(function):
        raise InputError(f"function must be callable, not {type(function).__name__}")
    if not isinstance(dataset, Dataset):
        raise InputError(f"dataset must be a gpugnok.Dataset, not {type(dataset).__name__}")
    # One small op places the rows, and recovers from any fault that came before this call.
    with Partitions(prepared_for_fit(dataset, "codes", ()).placement) as rows:
        rows.reduce(TakeRows(np.zeros(1, np.int64), rows.width)).fetch()
        placement = rows.placement
    y = contents(dataset).y
    return run_function(function, placement, None if y is None else as_given(y))
