"""Picking rows, by their numbers, from the arrays and frames that users pass."""

from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa

from gpugnok.arrays import Array
from gpugnok.data.inputs import as_host_array, is_on_device, unwrapped
from gpugnok.data.sources import Source
from gpugnok.data.sparse_input import as_csr, is_device_sparse, is_sparse
from gpugnok.data.tables.joined import Joined
from gpugnok.errors import InputError


def indexable(values: Any) -> Any:
    """Something whose rows an array of numbers picks."""
    if isinstance(values, nw.DataFrame | nw.Series):
        return values
    if is_sparse(values):
        checked = as_csr(values)
        return values.tocsr() if is_device_sparse(values) or values.format == "csr" else checked
    values = unwrapped(values)
    if isinstance(values, pa.RecordBatch | pa.Array):
        values = (
            pa.table(values) if isinstance(values, pa.RecordBatch) else pa.chunked_array([values])
        )
    wrapped = nw.from_native(values, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.DataFrame | nw.Series):
        return wrapped
    if is_on_device(values):
        return values if hasattr(values, "__getitem__") else as_host_array(values, "the rows")
    if np.ndim(values) == 0:
        raise InputError(f"rows are picked from arrays and frames, not {type(values).__name__}")
    return np.asarray(values)


def row_count(values: Any) -> int:
    return int(values.shape[0]) if is_sparse(values) else len(indexable(values))


def rereadable(X: Any) -> Any:
    """A stream can be read only once, so it is collected into a table."""
    return X.read_all() if isinstance(X, pa.RecordBatchReader) else X


def without_columns(frame: Any, names: Sequence[str]) -> Any:
    if isinstance(frame, list | tuple | np.ndarray):
        return [{key: record[key] for key in record if key not in names} for record in frame]
    whole = pa.Table.from_batches([frame]) if isinstance(frame, pa.RecordBatch) else frame
    return nw.from_native(whole, eager_only=True).drop(names).to_native()


def take(values: Any, numbers: Array) -> Any:
    """The rows with these numbers, in the kind of container that they came in."""
    if values is None:
        return None
    part = indexable(values.to_arrow() if isinstance(values, Source) else values)[numbers]
    return part.to_native() if isinstance(part, nw.DataFrame | nw.Series) else part


def take_joined(rows: Joined, starts: Sequence[int], numbers: Array) -> Any:
    """Of an appended Dataset, by ascending numbers. Frames may be of several kinds, so they stay
    apart; our models read them as one."""
    groups = np.split(numbers, np.searchsorted(numbers, starts[1:]))
    each = zip(rows.parts, starts, groups, strict=True)
    parts = [take(part, own - start) for part, start, own in each if len(own)]
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)
    return parts[0] if len(parts) == 1 else Joined(tuple(parts))
