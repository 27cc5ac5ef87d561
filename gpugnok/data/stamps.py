"""Time stamps from pandas, Polars, Arrow or NumPy as integers, and the clocks of a time zone.

A tick is a microsecond, for dates and time stamps since 1970 in UTC. Integers are their own ticks.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import narwhals.stable.v2 as nw
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugnok.arrays import Array
from gpugnok.data.frames import as_frame, is_cudf
from gpugnok.data.inputs import as_host_array, is_on_device
from gpugnok.data.tables.remote import computed
from gpugnok.errors import InputError

DAY = 86_400_000_000
_MOST_TICKS = 1 << 61
_CHUNK_ROWS = 1 << 14


@dataclass(frozen=True)
class Stamps:
    column: pa.ChunkedArray
    name: str
    #: It decides how a fault is worded, and whether the fault is an error.
    origin: Literal["argument", "index", "sql"]

    @property
    def title(self) -> str:
        return {"argument": "time", "index": "y's index"}.get(self.origin, f"column {self.name!r}")

    @property
    def zone(self) -> str:
        return getattr(self.column.type, "tz", None) or ""

    @property
    def kind(self) -> str:
        """The type's name in Arrow, without its zone."""
        kind = self.column.type
        if pa.types.is_timestamp(kind):
            return f"timestamp[{kind.unit}]"
        if pa.types.is_date(kind):
            return "date32"
        return str(kind) if pa.types.is_duration(kind) else "int64"

    def encoded(self) -> tuple[Array, Array]:
        """The distinct ticks in order, and each row's place among them. Series mostly share their
        stamps, so calendars are worked out on the distinct ones alone."""
        if missing := self.column.null_count:
            word = "NULL" if self.origin == "sql" else "missing"
            raise InputError(f"{self.title} is {word} in {missing:,} rows; filter them")
        distinct = pc.unique(self.column)
        distinct = distinct.take(pc.sort_indices(distinct))
        codes = pc.index_in(self.column, distinct).to_numpy()
        ticks, merged = np.unique(self._ticks(distinct), return_inverse=True)
        return ticks, codes if len(ticks) == len(distinct) else merged[codes]

    def rise_evenly(self) -> bool:
        """Whether each tick lies the same distance after the one before it."""
        if self.column.null_count:
            return False
        step = np.diff(self._ticks(self.column[:2]))[0]
        tops = range(0, len(self.column), _CHUNK_ROWS)
        parts = (self._ticks(self.column[top : top + _CHUNK_ROWS + 1]) for top in tops)
        return step > 0 and all((np.diff(ticks) == step).all() for ticks in parts)

    def _ticks(self, times: pa.Array | pa.ChunkedArray) -> Array:
        with suppress(pa.ArrowInvalid):
            if pa.types.is_temporal(times.type):
                is_span = pa.types.is_duration(times.type)
                fine = pa.duration("us") if is_span else pa.timestamp("us", self.zone or None)
                times = times.cast(fine, safe=getattr(times.type, "unit", "") != "ns")
            ticks = times.cast(pa.int64()).to_numpy()
            if len(ticks) == 0 or -_MOST_TICKS < ticks.min() <= ticks.max() < _MOST_TICKS:
                return ticks
        raise InputError(f"{self.title} has a time that is infinite or out of range; filter it")


def read_stamps(time: Any, y: Any) -> Stamps | None:
    """`time`, or else the dates or periods in the pandas index of `y`."""
    if isinstance(time, Stamps):
        return time
    if time is not None:
        name = getattr(time, "name", None)
        if (frame := as_frame(time)) is not None:
            if len(frame.labels) != 1:
                raise InputError(f"time must be one column, but it has {len(frame.labels)}")
            time = frame.column(name := frame.labels[0])
        return Stamps(_column(time), _name(name), "argument")
    if not (
        nw.dependencies.is_pandas_like_series(y) or nw.dependencies.is_pandas_like_dataframe(y)
    ):
        return None
    index = y.index.to_pandas() if is_cudf(y) else y.index
    dated = [
        level
        for level in map(index.get_level_values, range(index.nlevels))
        if level.inferred_type in ("datetime64", "datetime", "date", "period")
    ]
    with suppress(InputError):
        return Stamps(_column(dated[0]), _name(dated[0].name), "index") if len(dated) == 1 else None
    return None


def _name(given: Any) -> str:
    return given if isinstance(given, str) and given else "time"


def _column(time: Any) -> pa.ChunkedArray:
    time = computed(time)
    if str(getattr(time, "dtype", "")).startswith("period"):
        time = time.array.to_timestamp()
    if hasattr(time, "to_arrow"):
        time = time.to_arrow()
    elif is_on_device(time):
        time = as_host_array(time, "time")
    if isinstance(time, list | tuple) and time and hasattr(time[0], "to_timestamp"):
        time = [period.to_timestamp() for period in time]
    elif isinstance(time, list | tuple) and time and isinstance(time[0], np.generic):
        time = np.array(time)
    if isinstance(time, np.ndarray):
        time = time[:, 0] if time.shape[1:] == (1,) else time
        if time.dtype.kind in "mM":  # Arrow lacks some of NumPy's units
            unit = np.datetime_data(time.dtype)[0]
            if unit not in ("s", "ms", "us", "ns"):
                is_date = time.dtype.kind == "M" and unit in "YMWD"
                time = time.astype("M8[D]" if is_date else f"{time.dtype.kind}8[s]")
    try:
        if not isinstance(time, pa.Array | pa.ChunkedArray):
            time = pa.array(time, from_pandas=True)
        column = pa.chunked_array([time]) if isinstance(time, pa.Array) else time
        return _typed(column)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise InputError(
            f"time must be a column of dates, time stamps, periods or whole numbers: {error}"
        ) from None


def _typed(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    kind = column.type
    if pa.types.is_floating(kind):
        return column.cast(pa.int64())
    if kind in (pa.string(), pa.large_string(), pa.string_view()):  # only ISO 8601 is unambiguous
        column = column.cast(pa.large_string())
        for target in (pa.date32(), pa.timestamp("us", "UTC")):
            with suppress(pa.ArrowInvalid):
                return column.cast(target)
        return column.cast(pa.timestamp("us"))
    known = (pa.types.is_integer, pa.types.is_date, pa.types.is_timestamp, pa.types.is_duration)
    if not any(test(kind) for test in known):
        raise TypeError(f"it holds {kind}")
    return column


def as_column(ticks: Array, kind: str, zone: str) -> pa.Array:
    """Ticks in the type that `Stamps.kind` names."""
    target = pa.type_for_alias(kind)
    if pa.types.is_timestamp(target):
        target = pa.timestamp(target.unit, zone or None)
        return pa.array(ticks, pa.timestamp("us", zone or None)).cast(target)
    if pa.types.is_date(target):
        return pa.array(ticks.astype("M8[us]").astype("M8[D]"))
    return pa.array(ticks, pa.duration("us") if pa.types.is_duration(target) else target).cast(
        target
    )


def to_local(ticks: Array, zone: str) -> Array:
    """What the zone's clocks show at these instants."""
    if not zone:
        return ticks
    return pc.local_timestamp(pa.array(ticks, pa.timestamp("us", zone))).cast(pa.int64()).to_numpy()


def from_local(ticks: Array, zone: str) -> Array:
    """A time that the clocks show twice is the first; one that they skip is the end of the skip."""
    if not zone:
        return ticks
    local = pa.array(ticks, pa.timestamp("us"))
    instants = pc.assume_timezone(local, zone, ambiguous="earliest", nonexistent="latest")
    return instants.cast(pa.int64()).to_numpy()


def _column_zones(frame: Any) -> dict[str, str]:
    """The zone of each of a frame's columns that has one. DuckDB does not keep them."""
    if nw.dependencies.is_pandas_dataframe(frame):
        zones = {name: getattr(kind, "tz", None) for name, kind in frame.dtypes.items()}
        return {str(name): pa.timestamp("us", zone).tz for name, zone in zones.items() if zone}
    wrapped = nw.from_native(frame, pass_through=True, eager_only=True)
    schema = wrapped.schema if isinstance(wrapped, nw.DataFrame) else {}
    zones = {name: getattr(kind, "time_zone", None) for name, kind in schema.items()}
    return {name: zone for name, zone in zones.items() if zone}


def in_own_zone(stamps: Stamps, frames: Iterable[Any]) -> Stamps:
    """Stamps from DuckDB, back in the zone of a frame's column. As columns may be renamed, a zone
    in which they all are midnights goes before that of a column with their name."""
    zones = [pair for frame in frames if stamps.zone for pair in _column_zones(frame).items()]
    if not zones:
        return stamps
    likely = [*(zone for name, zone in zones if name.lower() == stamps.name.lower()), stamps.zone]
    ticks, every = stamps.encoded()[0], dict.fromkeys([*likely, *(zone for _, zone in zones)])
    zone = next((own for own in every if not (to_local(ticks, own) % DAY).any()), likely[0])
    column = stamps.column.cast(pa.timestamp(stamps.column.type.unit, zone))
    return Stamps(column, stamps.name, stamps.origin)
