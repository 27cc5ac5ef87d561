"""Time series: one column of values, gathered by their keys and laid out on their time axis."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpugnok.arrays import Array
from gpugnok.data.dataset import Dataset
from gpugnok.data.frames import as_frame
from gpugnok.data.inputs import as_host_array
from gpugnok.data.series_keys import Groups, find, group, key_values, row_parts, series_title
from gpugnok.data.stamps import Stamps, read_stamps
from gpugnok.data.targets import as_labels
from gpugnok.data.time_axis import MOST_STEPS_A_ROW, SortedStamps, TimeAxis, spelt
from gpugnok.errors import DataWarning, InputError, NoRows, warn

__all__ = [
    "Arranged",
    "arrange",
    "arrange_known",
    "series_title",
    "stamp_title",
    "warn_of_other_dates",
]

# One long series' stamps are all distinct. If they rise evenly, so many show its calendar.
_TAIL_ROWS = 1 << 11
# Later rows may lie this many steps out, however few they are.
_FREE_STEPS = 1 << 20
# What a stored axis says of the keys. Its other extras describe the training values.
_KEY_ENTRIES = ("keys", "key_names", "misfits")


class Arranged(NamedTuple):
    #: The series end to end, with NaN in the gaps. It may be the caller's own array.
    values: Array
    lengths: Array
    #: Sorted; None for a lone series without a label.
    labels: Array | None
    #: Each given row's index in `values`; None where that is its own number.
    places: Array | None
    #: The entries of the `TimeAxis`, and the names of the key's columns.
    axis: dict[str, Any]
    #: By number, why a series' times fit no axis with the others'. It has one step, which is NaN.
    misfits: Mapping[int, str] = {}


class _Layout(NamedTuple):
    axis: TimeAxis
    lengths: Array
    places: Array | None
    misfits: dict[int, str]


def arrange(y: Any, series: Any = None, time: Any = None, season: int = 1) -> Arranged:
    """Rows in any order as evenly spaced series. `season` is the model's, if it was given one."""
    values = _floats(y)
    stamps, groups = read_stamps(time, y), group(series, len(values))
    _warn_of_regressor(groups, stamps)
    laid_out = None
    if stamps is not None:
        try:
            laid_out = _by_time(stamps, groups, season)
        except InputError as error:
            if stamps.origin != "index":
                raise
            warn(f"{error}. The index is ignored, and the rows keep their order", DataWarning)
    axis, lengths, places, misfits = laid_out or _by_row(groups)
    labels, stored = groups.labels, axis.entries() | {"key_names": json.dumps(groups.names)}
    del groups
    values = _scattered(values, places, lengths)
    if misfits:
        stored["misfits"] = numbers = np.array(sorted(misfits))
        values[np.cumsum(lengths)[numbers] - 1] = np.nan
    return Arranged(values, lengths, labels, places, stored, misfits)


def arrange_known(
    y: Any,
    series: Any,
    time: Any,
    labels: Array | None,
    axis: Mapping[str, Any] | None,
    *,
    after: bool,
) -> Arranged:
    """Rows of a fitted model's series, on its axis. A series without rows has a length of 0.

    If they come `after` the model's own, each series starts at the step after its end, and the
    resulting axis ends where they do. Otherwise each starts at its first row.
    """
    values = _floats(y)
    groups, count = group(series, len(values)), 1 if labels is None else len(labels)
    numbers = _known(groups, labels, axis)
    owners = numbers[groups.owners()]
    own = TimeAxis.restored(axis) if axis else TimeAxis.of_rows(np.zeros(count, np.int64))
    stamps = read_stamps(time, y)
    # The rows of a series that the fit could not place all fall on one step, which is missing.
    placed = ~np.isin(owners, axis.get("misfits", ()) if axis else ())
    if not placed.all():
        values = np.where(placed, values, np.nan)
    if stamps is not None and stamps.origin == "index" and own.calendar.unit == "number":
        stamps = None
    if stamps is None:
        ahead = row_numbers(owners) * placed
    elif not own.name:
        raise InputError("the model was fitted without times, so it takes none; leave `time` out")
    else:
        _check_length(stamps, len(values))
        ahead = _steps_ahead(own, stamps, owners, placed, labels, after) * placed
    lengths = np.zeros(count, np.int64)
    np.maximum.at(lengths, owners, ahead + 1)
    if (
        stamps is not None
        and lengths.sum(dtype=float) > MOST_STEPS_A_ROW * len(values) + _FREE_STEPS
    ):
        far = _row_title(stamps, owners, labels, int(np.argmax(ahead)))
        raise InputError(f"{far} lies {ahead.max():,} steps after the rest of its series")
    places = (np.cumsum(lengths) - lengths)[owners] + ahead
    if stamps is not None and (repeats := placed & (np.bincount(places)[places] > 1)).any():
        at = _row_title(stamps, owners, labels, int(np.argmax(repeats)))
        raise InputError(f"the series has two rows at {at}; add them up")
    stored = dict(axis or own.entries())
    if after:
        stored = replace(own, ends=own.ends + lengths * own.step).entries()
        stored |= {name: axis[name] for name in _KEY_ENTRIES if axis and name in axis}
    return Arranged(_scattered(values, places, lengths), lengths, labels, places, stored)


def stamp_title(axis: Mapping[str, Any] | None, series: int, step: int) -> str:
    """The time so many steps after a series' end, for a message."""
    if not axis or not (own := TimeAxis.restored(axis)).name:
        return f"step {step:,}"
    return f"{own.name} = {spelt(own.times(np.array([step]), np.array([series]))[0])}"


def warn_of_other_dates(X: Any, axis: Mapping[str, Any] | None, steps: int, used: Array) -> None:
    """Future rows are taken by position, even where their index dates them otherwise.

    `X` has so many rows for each series, and `used` marks the regressors that each reads.
    """
    if not axis or (own := TimeAxis.restored(axis)).calendar.unit == "number":
        return
    series, ahead = np.divmod(np.arange(len(used) * steps), steps)
    try:
        if (stamps := read_stamps(None, X)) is None:
            return
        found = own.steps(stamps, series)[0]
    except InputError:  # an index of another kind says nothing about the model's times
        return
    if (wrong := (found != ahead + 1) & np.repeat(used.any(axis=1), steps)).any():
        row = int(np.argmax(wrong))
        warn(
            f"row {row:,} of X is dated {spelt(stamps.column[row])}, but is used for the forecast"
            f" at {stamp_title(axis, series[row], ahead[row] + 1)}, as rows are taken by position",
            DataWarning,
        )


def row_numbers(series: Array) -> Array:
    """Each row's number among the rows of its series."""
    order = np.argsort(series, kind="stable")
    return _inverse(order) - np.searchsorted(series[order], series)


def _by_row(groups: Groups) -> _Layout:
    counts, places = groups.counts, None
    if groups.codes is not None:
        places, free = _indices(len(groups.codes), counts), np.cumsum(counts) - counts
        for part in row_parts(len(places)):
            owners = groups.codes[part]
            places[part] = free[owners] + row_numbers(owners)
            free += np.bincount(owners, minlength=len(counts))
    return _Layout(TimeAxis.of_rows(counts), counts, places, {})


def _by_time(stamps: Stamps, groups: Groups, season: int) -> _Layout:
    _check_length(stamps, int(groups.counts.sum()))
    if len(groups.counts) == 1 and groups.counts[0] > _TAIL_ROWS and stamps.rise_evenly():
        tail = replace(stamps, column=stamps.column[-_TAIL_ROWS:])
        axis = _by_time(tail, groups._replace(counts=np.array([_TAIL_ROWS])), season).axis
        return _Layout(axis, groups.counts, None, {})
    ticks, codes = stamps.encoded()
    codes = codes.astype(np.min_scalar_type(len(ticks)))
    in_order = _sorted_codes(groups, codes, len(ticks))

    def whose(at: int) -> str:
        return "" if groups.labels is None else f" of {series_title(groups.labels, at)}"

    axis, lengths, misfits = _learn(
        SortedStamps(stamps, ticks, in_order, groups.counts, whose), season
    )
    if in_order is codes and not misfits and np.array_equal(lengths, groups.counts):
        return _Layout(axis, lengths, None, {})
    del in_order
    positions, owners = axis.calendar.split(ticks)[0], groups.owners()
    places, lasts = _indices(len(codes), lengths), np.cumsum(lengths) - 1
    for part in row_parts(len(places)):
        own = owners[part]
        back = (axis.ends[own] - positions[codes[part]]) // axis.step
        places[part] = lasts[own] - back * (lengths[own] > 1)
    return _Layout(axis, lengths, places, misfits)


def _sorted_codes(groups: Groups, codes: Array, distinct: int) -> Array:
    """The stamps' codes in order of series and time; the same array if they come so."""
    if groups.codes is None:
        falls = codes[1:] < codes[:-1]
        falls[np.cumsum(groups.counts)[:-1] - 1] = False
        if not falls.any():
            return codes
    is_small = len(groups.counts) * distinct < 1 << 32
    keys: Array = groups.owners().astype(np.uint32 if is_small else np.int64)
    keys *= distinct
    keys += codes
    keys.sort()
    keys %= distinct
    return keys


def _learn(every: SortedStamps, season: int) -> tuple[TimeAxis, Array, dict[int, str]]:
    """The axis, the series' lengths on it, and the misfits, which have no say in the axis.

    If most series would be misfits, the fault lies with the whole column.
    """
    count = len(every.counts)
    rest, kept, misfits = every, np.arange(count), dict[int, str]()
    while len(kept) > 1 and every.stamps.origin != "index":
        found = rest.misfits(season)
        if not found or 2 * (len(misfits) + len(found)) > count:
            break
        misfits |= {int(kept[at]): reason for at, reason in found.items()}
        kept = np.delete(kept, list(found))
        rest = every.only(kept)
    axis, own = rest.learn(season)
    # A misfit ends with the latest of the others.
    sources, lengths = np.full(count, np.argmax(axis.ends)), np.ones(count, np.int64)
    sources[kept], lengths[kept] = np.arange(len(kept)), own
    return replace(axis, ends=axis.ends[sources], offsets=axis.offsets[sources]), lengths, misfits


def _indices(count: int, lengths: Array) -> Array:
    return np.empty(count, np.int32 if lengths.sum() < 1 << 31 else np.int64)


def _known(groups: Groups, labels: Array | None, axis: Mapping[str, Any] | None) -> Array:
    """The model's number for each of these series."""
    if groups.labels is None:
        if labels is not None and len(labels) > 1:
            raise InputError(f"the model has {len(labels):,} series; name each row's in `series`")
        return np.zeros(1, np.int64)
    if labels is None:
        raise InputError("the model was fitted to one series, with no label; leave `series` out")
    given = key_values(groups.labels)
    # In SQL a key of several columns also has a label, which is text.
    numbers = np.maximum(find(given, key_values(labels, axis)), find(given, key_values(labels)))
    if (numbers < 0).any():
        unknown = series_title(groups.labels, int(np.argmin(numbers)))
        raise InputError(f"{unknown} is not among the model's series; fit again to add it")
    return numbers


def _steps_ahead(
    axis: TimeAxis, stamps: Stamps, owners: Array, placed: Array, labels: Array | None, after: bool
) -> Array:
    """Each row's step in its series, from 0."""
    steps, on_grid = axis.steps(stamps, owners)
    steps[~placed], on_grid[~placed] = 1, True
    if not on_grid.all():
        at = _row_title(stamps, owners, labels, int(np.argmin(on_grid)))
        raise InputError(f"{at} is not on the model's time axis, which has {axis.describe()}")
    if not after:
        firsts = np.full(len(axis.ends), steps.max())
        np.minimum.at(firsts, owners, steps)
        return steps - firsts[owners]
    if steps[row := int(np.argmin(steps))] < 1:
        end = stamp_title(axis.entries(), owners[row], 0)
        raise InputError(
            f"{_row_title(stamps, owners, labels, row)} is not after the series' end, at {end};"
            " pass only new values, or fit again"
        )
    return steps - 1


def _row_title(stamps: Stamps, owners: Array, labels: Array | None, row: int) -> str:
    whose = "" if labels is None else f" of {series_title(labels, owners[row])}"
    return f"{stamps.name} = {spelt(stamps.column[row])}{whose}"


def _check_length(stamps: Stamps, count: int) -> None:
    if len(stamps.column) != count:
        raise InputError(f"time has {len(stamps.column)} rows, but y has {count}")


def _warn_of_regressor(groups: Groups, stamps: Stamps | None) -> None:
    """In `fit(y, promo)` the second argument is `series`, where other libraries take regressors."""
    if groups.labels is None or len(groups.labels) < 2 or (stamps and stamps.origin == "sql"):
        return
    if not isinstance(groups.labels[0], tuple | float | np.floating | np.bool_):
        return
    for column in zip(*key_values(groups.labels), strict=True):
        is_flag = set(column) == {0, 1} and (len(groups.names) == 1 or type(column[0]) is float)
        if is_flag or any(isinstance(value, float) and value % 1 for value in column):
            warn(
                f"`series` holds values such as {column[-1]}, which are taken as the labels of"
                f" {len(groups.labels):,} separate series; pass a regressor as X=",
                DataWarning,
            )
            return


def _inverse(order: Array) -> Array:
    places = np.empty(len(order), np.int32 if len(order) < 1 << 31 else np.int64)
    places[order] = np.arange(len(order), dtype=places.dtype)
    return places


def _scattered(values: Array, places: Array | None, lengths: Array) -> Array:
    if places is None:
        return values
    grid = np.full(lengths.sum(), np.nan, values.dtype)
    grid[places] = values
    return grid


def _floats(y: Any) -> Array:
    values = _vector(y)
    return values if values.dtype in (np.float32, np.float64) else values.astype(np.float64)


def _vector(y: Any) -> Array:
    if isinstance(y, Dataset):
        raise InputError("y must be a vector of values, not a Dataset")
    frame = as_frame(y)
    if frame is not None and len(frame.labels) > 1:
        raise InputError(
            f"y has {len(frame.labels)} columns; pass one, with each row's label in `series`"
        )
    if frame is not None or hasattr(y, "to_numpy"):  # these may mark what is missing otherwise
        y = as_labels(y, "y")
    values = as_host_array(y, "y")
    if values.ndim == 0 or values.shape[1:] not in ((), (1,)):
        raise InputError(
            f"y must be a vector, but its shape is {values.shape}; to fit many series, "
            "put their values in one vector and each value's label in `series`"
        )
    if len(values) == 0:
        raise NoRows("y is empty")
    return values.reshape(-1)


def as_values(y: Any) -> Array:
    """A private copy."""
    return _vector(y).astype(np.float64)
