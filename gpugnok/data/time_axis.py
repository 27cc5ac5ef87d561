"""The even grid on which series' time stamps lie: integers, durations or calendar months."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugnok.arrays import Array
from gpugnok.errors import InputError

_DAY = 86_400_000_000  # in ticks, which for dates and time stamps are microseconds
_MOST_TICKS = 1 << 61


def ticks_of(times: pa.ChunkedArray, name: str | None, zone: str = "") -> Array:
    """Times as integers; with a `zone`, as its clocks show them."""
    if times.null_count:
        raise InputError(f"column {name!r} is NULL in {times.null_count:,} rows; filter them")
    try:
        if pa.types.is_temporal(times.type):
            own = getattr(times.type, "tz", None)
            times = times.cast(
                pa.timestamp("us", own and (zone or own)), safe=pa.types.is_date(times.type)
            )
            times = pc.local_timestamp(times) if own and zone else times
        ticks = times.cast(pa.int64()).to_numpy()
        if len(ticks) == 0 or -_MOST_TICKS < ticks.min() <= ticks.max() < _MOST_TICKS:
            return ticks
    except pa.ArrowInvalid:
        pass
    raise InputError(f"column {name!r} has a time that is infinite or out of range; filter it")


@dataclass(frozen=True)
class TimeAxis:
    #: "number", "duration" or "month".
    unit: str
    step: int
    #: Where whole days are counted, so that a change of the clocks is no gap. Else empty.
    zone: str
    #: For each series: its last position, and for months how far into one its stamps lie.
    ends: Array
    offsets: Array

    @classmethod
    def learn(cls, times: pa.ChunkedArray, series: Array, name: str | None) -> Self:
        """From rows in order of series and time. All share one step, the largest that fits."""
        inside = series[1:] == series[:-1]
        lasts = np.flatnonzero(np.append(~inside, True))
        ticks = ticks_of(times, name, zone := getattr(times.type, "tz", None) or "")
        if zone and (np.diff(ticks)[inside] % _DAY).any():
            ticks = ticks_of(times, name, zone := "")
        axis = cls("number", 1, zone, lasts, np.zeros(len(lasts), np.int64))
        if pa.types.is_temporal(times.type):
            offsets = ticks - _month_starts(_months(ticks))
            latest = np.maximum.reduceat(offsets, np.append(0, lasts[:-1] + 1))
            axis = replace(axis, unit="month", offsets=latest)
            if not np.array_equal(axis._ticks(_months(ticks), series), ticks):
                axis = replace(axis, unit="duration")
        positions = axis._positions(ticks)
        step = int(np.gcd.reduce(np.diff(positions)[inside], initial=0))
        return replace(axis, step=step or 1, ends=positions[lasts])

    def steps(self, times: pa.ChunkedArray, series: Array, name: str | None) -> tuple[Array, Array]:
        """How many steps after its series' end each time is, and whether it is on the grid."""
        ticks = ticks_of(times, name, self.zone)
        steps = (self._positions(ticks) - self.ends[series]) // self.step
        return steps, self._ticks(self.ends[series] + steps * self.step, series) == ticks

    def times(self, steps: Array, series: Array) -> Array:
        """The times so many steps after the series' ends: integers, or on the clocks of `zone`."""
        ticks = self._ticks(self.ends[series] + steps * self.step, series)
        return ticks if self.unit == "number" else ticks.astype("M8[us]")

    def _positions(self, ticks: Array) -> Array:
        return _months(ticks) if self.unit == "month" else ticks

    def _ticks(self, positions: Array, series: Array) -> Array:
        if self.unit != "month":
            return positions
        # The 31st becomes a shorter month's last day.
        offsets = self.offsets[series]
        last_day = _month_starts(positions + 1) - _DAY + offsets % _DAY
        return np.minimum(_month_starts(positions) + offsets, last_day)


def _months(ticks: Array) -> Array:
    return ticks.astype("M8[us]").astype("M8[M]").astype(np.int64)


def _month_starts(months: Array) -> Array:
    return months.astype("M8[M]").astype("M8[us]").astype(np.int64)
