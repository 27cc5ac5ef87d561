"""Whatever the user passes as rows or as weights, made into a table or a vector."""

import sys
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from gpugnok.arrays import Array
from gpugnok.data.columns import is_time_value, plain_values, read_columns
from gpugnok.data.frames import as_frame, is_cudf, positions, titled
from gpugnok.data.sparse_input import is_device_sparse, is_sparse
from gpugnok.data.tables.base import Table
from gpugnok.data.tables.device import DeviceArray, DeviceTable
from gpugnok.data.tables.host import HostTable
from gpugnok.data.tables.joined import Joined, JoinedTable
from gpugnok.data.tables.remote import DaskTable, computed, is_dask
from gpugnok.data.tables.sparse import SparseTable
from gpugnok.errors import DeviceError, InputError, NoRows
from gpugnok.kernels.runtime.discovery import find_gpus
from gpugnok.kernels.runtime.stream import Traffic


def as_table(
    data: Any,
    names: Sequence[str] | None = None,
    categorical: Sequence[Any] | None = None,
    check_width: Callable[[int], None] = lambda width: None,
    labels: Sequence[str] | None = None,
) -> Table:
    """A frame gives the columns in `names` or `labels`, in that order; anything else gives all.

    Only numbers are taken, unless there is a list, however empty, of `categorical` columns.
    """
    if isinstance(data, Joined):
        first = as_table(data.parts[0], names, categorical, check_width, labels)
        return joined(first, data.parts[1:], categorical)
    if is_sparse(data):
        rows = SparseTable.of_matrix(data)
        check_width(rows.width)
        declared = positions(categorical or (), None, rows.width)
        return rows.with_categories(declared) if declared else rows
    if (frame := as_frame(data)) is not None:
        check_width(len(chosen := frame.bound(names, labels)))
        return frame.table(chosen, categorical)
    if (
        is_dask(data)
        and not categorical
        and getattr(data, "ndim", 0) == 2
        and data.dtype.kind in "biuf"
    ):
        return DaskTable(data, None)
    data, home = unwrapped(computed(data)), None
    if is_on_device(data):
        array = DeviceArray.adopt(data, "X")
        _check_matrix(array.shape)
        if not categorical:
            return DeviceTable([array])
        data, home = array.download(Traffic()), array.memory.device
    if categorical and isinstance(data, list | tuple):
        data = np.array(data, object)
    times = set() if categorical is None else _time_columns(data)
    mixed = (categorical or times) and isinstance(data, np.ndarray) and data.dtype.kind in "OUT"
    matrix = data if mixed else _host_array(data, "X")
    _check_matrix(matrix.shape)
    if not categorical and not times:
        return HostTable(matrix)

    check_width(width := matrix.shape[1])
    declared, titles = positions(categorical or (), None, width), titled(range(width))
    kept = declared | times
    columns = [c if at in kept else _host_array(c, titles[at]) for at, c in enumerate(matrix.T)]
    table = HostTable.of(read_columns(columns, titles, declared), None, declared)
    table.home = home
    return table


def _time_columns(data: Any) -> set[int]:
    """Of a matrix of objects, which is what `to_numpy` makes of a frame with dates."""
    if not isinstance(data, np.ndarray) or data.dtype.kind != "O" or data.ndim != 2:
        return set()
    return {at for at, value in enumerate(data[:1].flat) if is_time_value(value)}


def joined(first: Table, inputs: Sequence[Any], categorical: Sequence[Any] | None) -> Table:
    """A table, and then more rows with its columns."""

    def check_width(width: int) -> None:
        if width != first.width:
            raise InputError(f"the new rows have {width} features, and the earlier {first.width}")

    declared = None if categorical is None else sorted(first.declared)
    parts = [as_table(data, first.names, declared, check_width, first.labels) for data in inputs]
    for part in parts:
        check_width(part.width)
    return JoinedTable([*(first.parts if isinstance(first, JoinedTable) else [first]), *parts])


def as_host_array(data: Any, title: str) -> Array:
    """Numbers of any shape, from wherever they are."""
    data = unwrapped(computed(data))
    if is_on_device(data):
        return DeviceArray.adopt(data, title).download(Traffic())
    return _host_array(data.to_arrow(preserve_index=False) if is_cudf(data) else data, title)


def on_host(data: Any, title: str) -> Any:
    """For libraries that cannot read a device: its arrays as NumPy, and its frames as pandas."""
    if is_cudf(data):
        return data.to_pandas()
    if is_device_sparse(data):
        return data.get()
    return as_host_array(data, title) if is_on_device(unwrapped(data)) else data


def as_weights(weights: Any, table: Table, title: str = "sample_weight") -> Array | None:
    """A checked, private copy, in the rows' type."""
    if weights is None:
        return None
    if isinstance(weights, Real):
        weights = np.full(table.count, weights)
    given = as_host_array(weights, title)
    if given.shape != (table.count,):
        raise InputError(f"{title} has shape {given.shape}, but there are {table.count} rows")
    with np.errstate(over="ignore"):
        values = given.astype(table.dtype)
    if not (values.min() >= 0 and values.max() < np.inf):
        row = int(np.argmin((values >= 0) & (values < np.inf)))
        found = "NaN or missing" if np.isnan(values[row]) else given[row]
        raise InputError(
            f"{title} is {found} in row {row}; "
            f"weights must be present, not negative, and finite in {table.dtype}"
        )
    if not values.any():
        raise NoRows(f"{title}: all weights are zero; at least one must be positive")
    values.flags.writeable = False
    return values


def is_on_device(data: Any) -> bool:
    try:
        return hasattr(data, "__cuda_array_interface__")
    except RuntimeError as error:  # CuPy's interface calls CUDA, which fails in a forked child
        if (obstacle := find_gpus().obstacle) is None:
            raise
        raise DeviceError(f"the input is a device array that cannot be read: {obstacle}") from error


def unwrapped(data: Any) -> Any:
    """A tensor or a cuDF column, as something with a CUDA array interface, or else on the host."""
    if is_cudf(data) and not hasattr(data, "columns"):
        # Categories, text and decimals have no such interface, and asking for it may raise.
        readable = getattr(data.dtype, "kind", "O") in "biuf" and not getattr(data, "has_nulls", 0)
        return data if readable else plain_values(data.to_arrow())
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(data, torch.Tensor):
        return data
    if data.layout != torch.strided:
        raise InputError("sparse tensors are not supported; pass a SciPy or CuPy sparse matrix")
    if data.is_floating_point() and data.element_size() < 4:
        data = data.detach().double()
    return data.detach() if data.is_cuda else data.numpy(force=True)


def _host_array(data: Any, title: str) -> Array:
    if isinstance(data, np.ma.MaskedArray):
        data = np.where(data.mask, np.nan, data.data) if data.mask.any() else data.data
    if hasattr(data, "toarray"):
        raise InputError(f"{title} is sparse, which only X may be; call .toarray()")
    if data is None or isinstance(data, str | bytes | dict):
        raise InputError(f"{title} must be an array or a frame, not {type(data).__name__}")
    try:
        array = np.asarray(data)
        if array.dtype.kind == "O" and array.ndim:
            array = array.astype(np.float64)
    except (ValueError, OverflowError) as error:
        cause = "its rows differ in length" if "inhomogeneous" in str(error) else error
        raise InputError(f"{title} is not a table of numbers: {cause}") from None
    if array.dtype.kind == "c":
        raise InputError(f"Complex data not supported: {title} has type {array.dtype}")
    if array.dtype.kind not in "biuf":
        kind = "text" if array.dtype.kind in "UST" else f"values of type {array.dtype}"
        raise InputError(f"{title} holds {kind}, not numbers")
    return array


def _check_matrix(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise InputError(
            f"X must have rows and columns, but its shape is {shape}. Reshape your data: "
            "X.reshape(-1, 1) makes one column, and X.reshape(1, -1) one row"
        )
