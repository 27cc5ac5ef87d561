"""ARIMA's rows: regressors beside the series' values, and whole series on devices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpugnok.algos.arima.batch import Batch, measure
from gpugnok.arrays import Array
from gpugnok.data.frames import as_frame, count_up
from gpugnok.data.inputs import as_host_array, as_table
from gpugnok.data.series import Arranged, series_title
from gpugnok.data.tables.base import Table
from gpugnok.data.tables.host import HostTable
from gpugnok.data.targets import as_labels
from gpugnok.engine.cluster.placement import place
from gpugnok.engine.placement import Placement
from gpugnok.engine.shards import Shard, ShardMap
from gpugnok.errors import DataWarning, InputError, warn
from gpugnok.kernels.runtime.stream import Traffic

#: Each step of a filter updates the products of every pair of regressors.
MOST_REGRESSORS = 256
# Regressors are converted so many rows at a time, so that no second copy of them is made.
_PIECE_ROWS = 1 << 12


class Regressors(NamedTuple):
    """The columns that a model takes. Model files store its fields in this order."""

    names: tuple[str, ...] = ()
    #: Whether the names are a frame's own, so that later frames are bound by them.
    by_name: bool = False


def training_regressors(X: Any) -> tuple[Table | None, Regressors]:
    if X is None:
        return None, Regressors()
    table = as_table(_as_matrix(X), None, [])
    if others := sorted({*table.dictionaries, *table.times}):
        raise InputError(
            f"{table.title(others[0])} holds text, categories or dates, but regressors are numbers;"
            " make an indicator for each level, as pandas.get_dummies does, or pass dates as time="
        )
    if table.width > MOST_REGRESSORS:
        raise InputError(f"X has {table.width:,} columns; ARIMA takes at most {MOST_REGRESSORS}")
    labels = table.labels if table.labels and not count_up(table.labels) else None
    names = table.names or labels or _numbered(table.width)
    if table.width == 1 and isinstance(own := getattr(X, "name", None), str) and own:
        return table, Regressors((own,), True)
    return table, Regressors(tuple(names), table.names is not None)


def bound_regressors(X: Any, known: Regressors) -> Table | None:
    """The model's columns of `X`, in its order."""
    listed = ", ".join(map(repr, known.names))
    if X is None:
        if known.names:
            raise InputError(f"the model has regressors ({listed}); pass their values as X")
        return None
    if not known.names:
        raise InputError("X was given, but the model was fitted without regressors")
    is_numbered = known.names == _numbered(len(known.names))
    labels = None if known.by_name or is_numbered else known.names
    table = as_table(_as_matrix(X), known.names if known.by_name else None, labels=labels)
    if table.width != len(known.names):
        raise InputError(f"X has {table.width} columns, but the model's regressors are {listed}")
    return table


def _numbered(width: int) -> tuple[str, ...]:
    return tuple(f"x{at}" for at in range(width))


def check_aligned(X: Any, y: Any) -> None:
    """Rows are paired by position, which cannot be meant if the same dates come in two orders."""
    ours, theirs = _dates(X), _dates(y)
    if ours is None or theirs is None or np.array_equal(ours, theirs):
        return
    if np.array_equal(np.sort(ours), np.sort(theirs)):
        raise InputError("X has the dates of y in another order; sort both alike")


def check_future_order(X: Any, steps: int) -> None:
    """`X` is known to have so many rows for each series."""
    dates = _dates(X)
    if dates is not None and (np.diff(dates.reshape(-1, steps)) <= 0).any():
        raise InputError(
            f"the dates in the index of X do not rise within each run of h = {steps:,} rows; sort "
            "its rows by series, and then by time"
        )


def _dates(data: Any) -> Array | None:
    """A pandas index of dates or periods, as integers."""
    return getattr(getattr(data, "index", None), "asi8", None)


def _as_matrix(X: Any) -> Any:
    """A vector is one regressor."""
    if as_frame(X) is not None:
        return X
    if hasattr(X, "to_numpy"):  # a library's column may mark what is missing in its own way
        X = as_labels(X, "X")
    if isinstance(X, list | tuple) or len(getattr(X, "shape", ())) == 1:
        X = as_host_array(X, "X")
        return X[:, None] if X.ndim == 1 else X
    return X


def as_batch(arranged: Arranged, regressors: Table | None, names: Sequence[str]) -> Batch:
    """Without regressors, the values are not copied."""
    values, places = arranged.values, arranged.places
    if regressors is None:
        return measure(np.require(values, requirements=("C", "A"))[:, None], arranged.lengths)
    count = len(values if places is None else places)
    if regressors.count != count:
        raise InputError(f"X has {regressors.count:,} rows, but y has {count:,}")
    table = np.empty((len(values), 1 + regressors.width), np.result_type(values, regressors.dtype))
    table[:, 0] = values
    _copy(regressors, table[:, 1:], places)

    missing, lacking = np.isnan(values), np.zeros(len(values), bool)
    for column in table.T[1:]:
        lacking |= np.isnan(column)
    lacking &= ~missing
    if lacking.any():
        row = int(np.argmax(lacking))
        name = names[int(np.argmax(np.isnan(table[row, 1:])))]
        at = int(np.searchsorted(np.cumsum(arranged.lengths), row, "right"))
        warn(
            f"{np.count_nonzero(lacking):,} of {count:,} rows lack a regressor, such as {name!r} "
            f"in {series_title(arranged.labels, at)}, so their values count as missing",
            DataWarning,
        )
    table[missing | lacking] = np.nan
    return measure(table, arranged.lengths)


def future_values(regressors: Table | None, series: int, steps: int) -> Array:
    """Of shape (series, steps, regressors)."""
    if regressors is None:
        return np.empty((series, steps, 0))
    if regressors.count != series * steps:
        each = f" for each of {series:,} series, in the order of series_" * (series > 1)
        raise InputError(f"X has {regressors.count:,} rows, but needs h = {steps:,}{each}")
    values = np.empty((regressors.count, regressors.width), regressors.dtype)
    _copy(regressors, values, None)
    return values.reshape(series, steps, -1)


def _copy(table: Table, target: Array, places: Array | None) -> None:
    host = table.on_host(Traffic())
    piece = np.empty((min(table.count, _PIECE_ROWS), table.width), table.dtype)
    for top in range(0, table.count, _PIECE_ROWS):
        rows = piece[: table.count - top]
        host.read_into(top, rows)
        some = slice(top, top + len(rows))
        target[some if places is None else places[some]] = rows


def place_series(batch: Batch, device: str) -> Placement:
    """About as many rows on each device or worker, cut only where a series ends.

    As for other models, "auto" alone takes one of this machine's GPUs.
    """
    table = HostTable(batch.table)
    if len(batch) == 1:
        return Placement.plan(table, None, 1, device)
    placement = place(table, None, 1 if device == "auto" else "auto", device)
    owners = [shard.owner for shard in placement.shard_map][: len(batch)]
    middles = batch.begins + batch.ends  # doubled
    shares = 2 * table.count * np.arange(1, len(owners)) / len(owners)
    cuts = [0, *np.append(batch.begins, table.count)[np.searchsorted(middles, shares)], table.count]
    shards = (
        Shard(int(start), int(stop), owner.device, owner.worker)
        for start, stop, owner in zip(cuts, cuts[1:], owners, strict=False)
    )
    return placement.like(table, None, ShardMap(tuple(shards)))
