"""Calendars, which number the times at which a series can have a value.

A calendar splits a time into a position and an offset. The positions of one series are evenly
spaced, and its offset, such as the time of day, never changes.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from zoneinfo import available_timezones

import numpy as np
import pyarrow as pa

from gpugnok.arrays import Array
from gpugnok.data.stamps import DAY, from_local, to_local

_EVERY_DAY, _WORKING_DAYS = "1111111", "1111100"
_HOUR = DAY // 24
_EPOCH = np.datetime64(0, "D")
_LAST_DAY = 30  # counted from 0, it stands for the last day of any month
_SHORT_END = 27
_MOST_DAYS_A_MONTH = 3
# A weekday or a time of day that is this many times rarer than another is no part of a pattern.
_RARE = 4
# Weekdays that are always absent are left out only if chance is this unlikely to explain it.
_CHANCE = 1e-3


@dataclass(frozen=True)
class Calendar:
    """Model files store these fields by name.

    ============= ============================================================================
    unit          positions
    ============= ============================================================================
    number        Integers, or ticks of a duration
    duration      Ticks of a date or a time stamp
    day           The days of `weekmask`; with `slots`, those times of each such day
    month         Months. The offset has the day, and the 31st is a shorter month's last day
    month_weekday Months, each at its `nth` day of `weekmask`: from 0, or -1 for the last
    month_days    The days of each month that `slots` lists, from 0
    ============= ============================================================================
    """

    unit: str
    #: The zone by whose clocks it goes. Empty for UTC, and for times without a zone.
    zone: str = ""
    #: Monday first, as NumPy's business days take it.
    weekmask: str = _EVERY_DAY
    slots: tuple[int, ...] = ()
    nth: int = 0

    def split(self, ticks: Array) -> tuple[Array, Array]:
        """The positions and the offsets. `join` undoes it only for times of this calendar."""
        local = to_local(ticks, self.zone)
        if self.unit in ("number", "duration"):
            return local, np.zeros_like(local)
        days, clock = np.divmod(local, DAY)
        if self.unit == "day":
            positions = np.busday_count(_EPOCH, days.astype("M8[D]"), self.weekmask)
            # Backwards, NumPy counts from the day after this one, and takes the epoch in.
            back = np.busday_count(days.astype("M8[D]"), _EPOCH, self.weekmask)
            positions = np.where(days < 0, -back, positions)
            if self.slots:
                return self._in_slots(positions, clock), np.zeros_like(local)
            return positions, clock
        months = _months(days)
        if self.unit == "month_days":
            return self._in_slots(months, days - _first_days(months)), clock
        return months, local - _first_days(months) * DAY if self.unit == "month" else clock

    def join(self, positions: Array, offsets: Array) -> Array:
        """The ticks."""
        if self.unit in ("number", "duration"):
            return from_local(positions, self.zone)
        if self.slots:
            positions, slot = np.divmod(positions, len(self.slots))
            offsets = offsets + np.array(self.slots)[slot] * (1 if self.unit == "day" else DAY)
        if self.unit == "day":
            days = np.busday_offset(_EPOCH, positions, "forward", self.weekmask).astype(np.int64)
        elif self.unit == "month_weekday":
            starts = _first_days(positions + (self.nth < 0)).astype("M8[D]")
            days = np.busday_offset(starts, self.nth, "forward", self.weekmask).astype(np.int64)
        else:
            days = _first_days(positions) + offsets // DAY
            days = np.minimum(days, _first_days(positions + 1) - 1)
        return from_local(days * DAY + offsets % DAY, self.zone)

    def cycles(self, step: int) -> list[int]:
        """The seasons that series with this step commonly have, in steps."""
        slots, days = len(self.slots) or 1, self.weekmask.count("1")
        if self.unit == "number":
            return []
        if self.unit == "duration":
            spans = [_HOUR // 60, _HOUR, DAY, 7 * DAY, *[364 * DAY] * (step >= 7 * DAY)]
        elif self.unit == "day":
            spans = [slots, slots * days, *[52 * days] * (step >= slots * days)]
        else:
            spans = [slots, 12 * slots]
        return [span // step for span in dict.fromkeys(spans) if span > step and span % step == 0]

    def scrambles(self, season: int) -> bool:
        """Whether this season counts the days or hours that the calendar leaves out, as 7 does."""
        slots, days = len(self.slots) or 1, self.weekmask.count("1")
        if self.unit != "day" or season % (slots * days) == 0 or season == slots:
            return False
        full = DAY // int(np.gcd.reduce([DAY, *np.diff(self.slots).astype(np.int64)]))
        return season in (full, 7 * full) and season > 1

    def _in_slots(self, cycles: Array, within: Array) -> Array:
        slots = np.minimum(np.searchsorted(self.slots, within), len(self.slots) - 1)
        return cycles * len(self.slots) + slots


def candidates(ticks: Array, zone: str, closest: int) -> Iterator[Calendar]:
    """The calendars that distinct, sorted dates or time stamps may follow, likeliest first.
    `closest` is the shortest time between two rows of a series."""
    if closest > DAY // 2:
        for clock in dict.fromkeys((zone, "")):
            yield from _of_days(ticks, clock)
    yield Calendar("duration")
    if zone:
        yield Calendar("duration", zone)
    for clock in dict.fromkeys((zone, "")):
        days, times = np.divmod(to_local(ticks, clock), DAY)
        if len(slots := _pattern(times)) > 1:
            yield Calendar("day", clock, _weekmask(np.unique(days)), slots)


def zone_of_days(ticks: Array) -> str:
    """A zone in which these instants all have one time of day, best of all midnight; or empty.

    DuckDB and many files keep local times as instants, without their zone. Of the zones that fit,
    it is one whose clocks change as most of the others' do in the two years that follow.
    """
    drift = (ticks - ticks[0] + _HOUR) % DAY
    if drift.max() > 2 * _HOUR or np.ptp(drift) == 0 or (drift % (_HOUR // 2)).any():
        return ""
    later = ticks[-1] + np.arange(730) * DAY
    fitting: dict[tuple[bool, bytes], list[str]] = {}
    for zone in sorted(available_timezones()):
        with suppress(pa.ArrowInvalid):  # Python may list a zone that Arrow lacks
            if np.ptp(clock := to_local(ticks, zone) % DAY) == 0:
                fitting.setdefault((clock[0] == 0, to_local(later, zone).tobytes()), []).append(
                    zone
                )
    best = max(fitting, key=lambda key: (key[0], len(fitting[key])), default=None)
    return fitting[best][0] if best else ""


def rare_weekdays(ticks: Array, zone: str) -> Array:
    """Which of these distinct times fall on a weekday that has few others."""
    days, places = np.unique(to_local(ticks, zone) // DAY, return_inverse=True)
    counts = np.bincount(weekdays := weekdays_of(days))
    return (counts[weekdays] * _RARE < counts.max())[places]


def strays(ticks: Array, zone: str | None) -> Array:
    """Which of these distinct, sorted times break a rule that nearly all keep. Integers have no
    `zone`."""
    local = to_local(ticks, zone or "")
    gaps, counts = np.unique(np.diff(ticks), return_counts=True)
    traits = [local % gaps[np.argmax(counts)]]
    if zone is not None:
        days, clock = np.divmod(local, DAY)
        in_month = days - _first_days(_months(days))
        traits += [clock, in_month * DAY + clock, _days_of_month(days) * DAY + clock]
    found = []
    for trait in traits:
        values, counts = np.unique(trait, return_counts=True)
        if 0 < _RARE * (len(ticks) - counts.max()) <= len(ticks):
            found.append(trait != values[np.argmax(counts)])
    return min(found, key=np.count_nonzero, default=np.zeros(len(ticks), bool))


def _of_days(ticks: Array, zone: str) -> Iterator[Calendar]:
    """Those with at most one time a day."""
    days = np.unique(to_local(ticks, zone) // DAY)
    yield Calendar("month", zone)
    yield Calendar("day", zone)
    if (weekmask := _weekmask(days)) != _EVERY_DAY:
        yield Calendar("day", zone, weekmask)
    months = _months(days)
    if np.diff(months).all():
        first, start = days[0].astype("M8[D]"), _first_days(months[:1])[0].astype("M8[D]")
        own = "".join(str(int(day == weekdays_of(days[0]))) for day in range(7))
        for weekmask in (_WORKING_DAYS, own):
            for nth in (-1, int(np.busday_count(start, first, weekmask))):
                yield Calendar("month_weekday", zone, weekmask, nth=nth)
    elif 1 < len(slots := _pattern(_days_of_month(days))) <= _MOST_DAYS_A_MONTH:
        # The 30th is also the last day of some months.
        yield Calendar("month_days", zone, slots=slots[:-1] if slots[-2] >= _SHORT_END else slots)


def _weekmask(days: Array) -> str:
    """The weekdays of these distinct days, unless the others may be absent by chance."""
    counts = np.bincount(weekdays_of(days), minlength=7)
    weekmask = "".join(str(int(count > 0)) for count in counts)
    first, stop = days[0].astype("M8[D]"), (days[-1] + 1).astype("M8[D]")
    kept = int(np.busday_count(first, stop, weekmask))
    skipped, gaps = int(days[-1] + 1 - days[0]) - kept, kept - len(days)
    is_sure = (gaps == 0 and skipped > 1) or ((gaps + 1) / (kept + 2)) ** skipped < _CHANCE
    is_even = counts[counts > 0].min() * _RARE >= counts.max()
    return weekmask if is_sure and is_even else _EVERY_DAY


def _pattern(values: Array) -> tuple[int, ...]:
    """The distinct values, if they all recur about equally often."""
    distinct, counts = np.unique(values, return_counts=True)
    return tuple(distinct.tolist()) if counts.min() >= max(2, counts.max() / _RARE) else ()


def weekdays_of(days: Array) -> Array:
    return (days + 3) % 7  # 1970 began on a Thursday


def _months(days: Array) -> Array:
    return days.astype("M8[D]").astype("M8[M]").astype(np.int64)


def _first_days(months: Array) -> Array:
    return months.astype("M8[M]").astype("M8[D]").astype(np.int64)


def _days_of_month(days: Array) -> Array:
    months = _months(days)
    return np.where(_months(days + 1) > months, _LAST_DAY, days - _first_days(months))
