"""The time axis of a batch of series: one calendar and one step, and where each series ends."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from datetime import timedelta
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from gpugnok.arrays import Array
from gpugnok.data import calendars
from gpugnok.data.calendars import Calendar
from gpugnok.data.series_keys import row_parts
from gpugnok.data.stamps import DAY, Stamps, as_column
from gpugnok.errors import DataWarning, InputError, warn

# Past this many steps for each row, the stamps are irregular rather than a series with gaps.
MOST_STEPS_A_ROW = 20
# Past this many, a stray stamp may have set the step.
_USUAL_STEPS_A_ROW = 1.5
# They are irregular too if a smaller share of neighbouring rows than this is one step apart.
_LEAST_ADJACENT = 1 / 3
# A series' offset is read from its last rows, enough for a month of 31 days or a leap year.
_OFFSET_ROWS = 16
# So many series, each taken alone, vote on the calendar that a stray stamp would have hidden.
_VOTERS = 9
# Neighbouring rows that are off that calendar are strays up to this share: of all the series'
# pairs, and of their own series'.
_STRAYS_IN_ALL, _STRAYS_IN_ONE = 1 / 8, 1 / 4
# A series of so many rows has a calendar of its own if that saves this share of its steps.
_OWN_CALENDAR_ROWS, _OWN_CALENDAR_SAVING = 12, 1 / 8
_MOST_SHOWN = 3


@dataclass(frozen=True)
class TimeAxis:
    calendar: Calendar
    #: In the calendar's positions.
    step: int
    #: For each series: its last position, and its offset.
    ends: Array
    offsets: Array
    #: The time column's name, its `Stamps.kind` and its own zone. Without a name there is no such
    #: column, and the positions count rows.
    name: str = ""
    kind: str = "int64"
    shown_zone: str = ""

    @classmethod
    def of_rows(cls, lengths: Array) -> Self:
        return cls(Calendar("number"), 1, lengths - 1, np.zeros(len(lengths), np.int64))

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        """From `entries`. The first release stored a unit, a step, a zone, ends and offsets."""
        own = {item.name: stored[item.name] for item in fields(Calendar) if item.name in stored}
        own["slots"] = tuple(map(int, own.get("slots", ())))
        calendar = Calendar(**own)
        kind = "int64" if calendar.unit == "number" else "timestamp[us]"
        column = {"name": "time", "kind": kind, "shown_zone": calendar.zone}
        column |= {name: stored[name] for name in column if name in stored}
        return cls(calendar, stored["step"], stored["ends"], stored["offsets"], **column)

    def entries(self) -> dict[str, Any]:
        """Arrays and scalars by name, for a model file."""
        own = {item.name: getattr(self, item.name) for item in fields(self)[1:]}
        return asdict(self.calendar) | own | {"slots": np.array(self.calendar.slots, np.int64)}

    def steps(self, stamps: Stamps, series: Array) -> tuple[Array, Array]:
        """How many steps after its series' end each time is, and whether it is on the grid."""
        kinds = [kind[:4].replace("date", "time") for kind in (self.kind, stamps.kind)]
        # Only DuckDB vouches for the types, and old axes did not keep a zone that they did not use.
        zones = stamps.origin == "sql" or bool(self.shown_zone) == bool(stamps.zone)
        if kinds[0] != kinds[1] or not zones:
            own = as_column(np.empty(0, np.int64), self.kind, self.shown_zone).type
            raise InputError(
                f"{stamps.title} holds {stamps.column.type}, but the model's times are {own}"
            )
        ticks, codes = stamps.encoded()
        steps = (self.calendar.split(ticks)[0][codes] - self.ends[series]) // self.step
        return steps, self._ticks(steps, series) == ticks[codes]

    def times(self, steps: Array, series: Array) -> pa.Array:
        """The times so many steps after the series' ends, in the type that they came in."""
        return as_column(self._ticks(steps, series), self.kind, self.shown_zone)

    def describe(self) -> str:
        unit, step = self.calendar.unit, self.step
        if unit == "duration":
            return f"steps of {timedelta(microseconds=step)}"
        if unit == "number":
            return f"steps of {step:,}"
        own = self.calendar == Calendar(unit, self.calendar.zone)
        return f"steps of {step:,} {unit}{'s' * (step > 1)}" if own else "a calendar of set days"

    def _ticks(self, steps: Array, series: Array) -> Array:
        return self.calendar.join(self.ends[series] + steps * self.step, self.offsets[series])


class _Grid(NamedTuple):
    calendar: Calendar
    step: int
    #: The steps of all series together, gaps included.
    size: float


@dataclass
class SortedStamps:
    """Stamps in order of series and time, from which the axis is learnt."""

    stamps: Stamps
    #: The distinct ticks in order, and each row's place among them.
    ticks: Array
    codes: Array
    #: The rows of each series.
    counts: Array
    #: Words for a series, such as " of series 'a'", by its number.
    whose: Callable[[int], str]
    #: The distinct pairs of codes that follow one another in a series, and how often each does.
    _pairs: tuple[Array, Array, Array] = field(init=False)

    def __post_init__(self) -> None:
        self._ends = np.cumsum(self.counts)
        keys, repeats = np.empty(0, np.int64), np.empty(0)
        for rows in row_parts(len(self.codes)):
            top, part = rows.start, self.codes[rows.start : rows.stop + 1].astype(np.int64)
            cuts = self._ends[(self._ends > top) & (self._ends < top + len(part))] - top - 1
            part = np.delete(part[:-1] * len(self.ticks) + part[1:], cuts)
            own, counts = np.unique(part, return_counts=True)
            del part
            # A stable sort merges the two sorted runs in linear time.
            order = np.argsort(keys := np.append(keys, own), kind="stable")
            firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
            keys = keys[order[firsts]]
            repeats = np.add.reduceat(np.append(repeats, counts)[order], firsts)
        self._pairs = *np.divmod(keys, len(self.ticks)), repeats

    def only(self, chosen: Array) -> "SortedStamps":
        """The series with these numbers, with no tick of any other."""
        ends = zip(self._ends[chosen], self.counts[chosen], strict=True)
        own = np.concatenate([self.codes[end - count : end] for end, count in ends])
        used, codes = np.unique(own, return_inverse=True)
        ticks, counts = self.ticks[used], self.counts[chosen]
        return SortedStamps(self.stamps, ticks, codes, counts, lambda at: self.whose(chosen[at]))

    def misfits(self, season: int) -> dict[int, str]:
        """The series whose times would spoil the axis of the others, each with the reason.

        It finds one kind of fault at a time, so call it again on the rest.
        """
        (earlier, later, _), rows = self._pairs, len(self.codes)
        if (earlier == later).any():
            found = self._having(earlier == later)
            return {at: f"has two rows at {self._at(row)}; add them up" for at, row, _ in found}
        grid = self._best_grid(season)
        if grid.size == rows:
            return {}
        found = self._having(self._off_usual_grid(season))
        # A series that is regular on a finer calendar, such as the whole week, is no stray.
        is_sparse = grid.size > _USUAL_STEPS_A_ROW * rows
        if found and (
            is_sparse or all(n <= _STRAYS_IN_ONE * self.counts[at] for at, _, n in found)
        ):
            return {
                at: f"steps from {self._at(row)} to {self._text(self.codes[row + 1])}, off the"
                " calendar of the other series; correct its times, or fit it apart"
                for at, row, _ in found
            }
        if grid.size <= MOST_STEPS_A_ROW * rows:
            return {}
        firsts, lasts = self._ends - self.counts, self._ends - 1
        positions = grid.calendar.split(self.ticks)[0]
        spans = (positions[self.codes[lasts]] - positions[self.codes[firsts]]) // grid.step
        return {
            at: f"has only {self.counts[at]:,} rows from {self._at(firsts[at])} to"
            f" {self._text(self.codes[lasts[at]])}; correct its times"
            for at in np.flatnonzero(spans > MOST_STEPS_A_ROW * self.counts).tolist()
        }

    def _off_usual_grid(self, season: int) -> Array:
        """The pairs that do not fit the grid which most series have alone, if they are few."""
        repeats, long = self._pairs[2], np.flatnonzero(2 * self.counts > np.median(self.counts))
        votes = []
        for at in long[np.unique(np.linspace(0, len(long) - 1, _VOTERS).astype(int))]:
            grid = self.only(np.array([at]))._best_grid(season)
            if (steps_a_row := grid.size / self.counts[at]) <= _USUAL_STEPS_A_ROW:
                votes.append((steps_a_row, (grid.calendar, grid.step)))
        votes.sort(key=lambda vote: vote[0])  # a tie goes to the series with the fewest gaps
        for (calendar, step), _ in Counter(vote for _, vote in votes).most_common(1):
            apart, fits = self._apart(calendar)
            off = ~fits | (apart % step != 0)
            if repeats[off].sum() <= _STRAYS_IN_ALL * repeats.sum():
                return off
        return np.zeros(len(repeats), bool)

    def _having(self, chosen: Array) -> list[tuple[int, int, int]]:
        """Each series with one of these pairs: its number, the first one's row, and their count."""
        if not chosen.any():
            return []
        (earlier, later, _), width = self._pairs, np.int64(len(self.ticks))
        keys = self.codes[:-1] * width + self.codes[1:]
        found = np.isin(keys, (earlier * width + later)[chosen])
        found[self._ends[:-1] - 1] = False
        rows = np.flatnonzero(found)
        series, firsts, counts = np.unique(
            np.searchsorted(self._ends, rows, "right"), return_index=True, return_counts=True
        )
        return list(zip(series.tolist(), rows[firsts].tolist(), counts.tolist(), strict=True))

    def learn(self, season: int) -> tuple[TimeAxis, Array]:
        """The axis, and the series' lengths on it.

        The calendar is the one that leaves the fewest gaps, and the step the largest that fits.
        """
        earlier, later, _ = self._pairs
        if (repeated := earlier[earlier == later]).size:
            advice = (
                "add them up with GROUP BY, or name the column that tells them apart in"
                " OPTIONS (series = …)"
                if self.stamps.origin == "sql"
                else "add them up, or pass the column that tells them apart as `series`"
            )
            at = self._shown(repeated[0], repeated[0])
            raise InputError(f"the series has two rows at {at}; {advice}")
        grid = self._best_grid(season)
        positions, offsets = grid.calendar.split(self.ticks)
        begins, ends = self._ends - self.counts, positions[self.codes[self._ends - 1]]
        lengths = (ends - positions[self.codes[begins]]) // grid.step + 1
        doubt = self._doubt(grid, positions, season)
        for message in filter(None, (self._coarser(lengths, season), doubt)):
            warn(message, DataWarning)
        rows = np.maximum(self._ends[:, None] - 1 - np.arange(_OFFSET_ROWS), begins[:, None])
        # A short month brings the day forward, and a skipped hour puts the time of day back.
        days, clocks = np.divmod(offsets[self.codes[rows]], DAY)
        stamps = self.stamps
        axis = TimeAxis(
            grid.calendar,
            grid.step,
            ends,
            days.max(axis=1) * DAY + clocks.min(axis=1),
            *(stamps.name, stamps.kind, stamps.zone),
        )
        return axis, lengths

    @property
    def _is_dated(self) -> bool:
        return self.stamps.kind.startswith(("date", "timestamp"))

    def _best_grid(self, season: int) -> _Grid:
        def best(zone: str) -> _Grid:
            found = calendars.candidates(self.ticks, zone, closest)
            return self._smallest(each for each in found if not each.scrambles(season))

        if not self._is_dated:
            return self._smallest([Calendar("number")])
        earlier, later, _ = self._pairs
        closest = int(np.min(self.ticks[later] - self.ticks[earlier], initial=DAY))
        grid = best(self.stamps.zone)
        is_sparse = self.stamps.zone and grid.size > _USUAL_STEPS_A_ROW * len(self.codes)
        if is_sparse and (zone := calendars.zone_of_days(self.ticks)):
            return min(grid, best(zone), key=lambda each: each.size)
        return grid

    def _smallest(self, choices: Iterable[Calendar]) -> _Grid:
        repeats, grids = self._pairs[2], []
        for calendar in choices:
            if (calendar.join(*calendar.split(self.ticks)) != self.ticks).any():
                continue
            apart, fits = self._apart(calendar)
            if fits.all():
                step = int(np.gcd.reduce(apart, initial=0)) or 1
                grids.append(_Grid(calendar, step, len(self.counts) + (apart // step) @ repeats))
                if grids[-1].size == len(self.codes):
                    break
        return min(grids, key=lambda grid: grid.size)

    def _apart(self, calendar: Calendar) -> tuple[Array, Array]:
        """For each pair: the positions from one time to the other, and whether they fit."""
        (earlier, later, _), ticks = self._pairs, self.ticks
        positions, offsets = calendar.split(ticks)
        apart, known = positions[later] - positions[earlier], calendar.join(positions, offsets)
        fits = (apart > 0) & (known == ticks)[earlier] & (known == ticks)[later]
        forward = calendar.join(positions[later], offsets[earlier]) == ticks[later]
        backward = calendar.join(positions[earlier], offsets[later]) == ticks[earlier]
        return apart, fits & (forward | backward)

    def _doubt(self, grid: _Grid, positions: Array, season: int) -> str | None:
        """A warning about the grid's gaps, if they call for one. Too many are an error."""
        (earlier, later, repeats), rows = self._pairs, len(self.codes)
        title, is_sql = self.stamps.title, self.stamps.origin == "sql"
        if grid.size > _USUAL_STEPS_A_ROW * rows:
            apart = (positions[later] - positions[earlier]) // grid.step
            first, second = earlier[np.argmin(apart)], later[np.argmin(apart)]
            uneven = (
                f"{title} is not evenly spaced: its {rows:,} rows lie on a grid of"
                f" {grid.size:,.0f} steps, and are closest from {self._shown(first, second)} to"
                f" {self._text(second)}"
            )
            odd = calendars.strays(self.ticks, self.stamps.zone if self._is_dated else None)
            if odd.any():
                uneven += f"; out of step with the rest: {self._listed(odd)}"
            elif (widest := np.argmax(apart)) != np.argmin(apart):
                ends = self._shown(earlier[widest], later[widest]), self._text(later[widest])
                uneven += ", and furthest from {} to {}".format(*ends)
            is_irregular = repeats[apart == 1].sum() < _LEAST_ADJACENT * repeats.sum()
            if grid.size > MOST_STEPS_A_ROW * rows or (is_irregular and not is_sql):
                how = "with date_trunc or time_bucket" if is_sql else "by a regular step"
                raise InputError(f"{uneven}; correct the times, or group them {how}")
            return f"{uneven}. Seasons and forecasts count in the steps of that grid"
        if grid.size > rows and grid[:2] == (Calendar("day", zone := grid.calendar.zone), 1):
            return self._doubt_of_week(zone, positions, season)
        return None

    def _coarser(self, lengths: Array, season: int) -> str | None:
        """A warning of a series that is regular on a coarser calendar, as quarters among months."""
        most = (1 - _OWN_CALENDAR_SAVING) * lengths
        gappy = np.flatnonzero((self.counts >= _OWN_CALENDAR_ROWS) & (self.counts <= most))
        if len(lengths) == 1 or not len(gappy):
            return None
        for at in gappy[np.unique(np.linspace(0, len(gappy) - 1, _VOTERS).astype(int))]:
            size = self.only(np.array([at]))._best_grid(season).size
            if size <= min(most[at], _USUAL_STEPS_A_ROW * self.counts[at]):
                return (
                    f"the times{self.whose(at)} follow a coarser calendar than the other series',"
                    f" on which its {self.counts[at]:,} rows span {lengths[at]:,} steps. Seasons"
                    " and forecasts count in those steps; fit series of different calendars apart"
                )
        return None

    def _doubt_of_week(self, zone: str, days: Array, season: int) -> str | None:
        """A warning where a daily calendar with gaps was likely meant to be one of working days."""
        (earlier, later, repeats), weekdays = self._pairs, calendars.weekdays_of(days)
        gaps = days[later] - days[earlier] > 1
        weekends = repeats[gaps & (weekdays[later] == 0) & (weekdays[earlier] == season - 1)].sum()
        if (rare := calendars.rare_weekdays(self.ticks, zone)).any():
            cause = f"has a few rows on weekdays that are otherwise absent: {self._listed(rare)}"
            advice = "drop those rows if it should count only the usual days"
        elif 2 * weekends > max(repeats[gaps].sum(), 2) and (weekdays >= season).any():
            cause = f"skips some weekends but not others: {self._listed(weekdays >= season)}"
            advice = f"a season of {season} needs series that all skip them"
        else:
            return None
        return f"{self.stamps.title} {cause}. So a week counts 7 steps; {advice}"

    def _text(self, code: int) -> str:
        return spelt(as_column(self.ticks[[code]], self.stamps.kind, self.stamps.zone)[0])

    def _at(self, row: int) -> str:
        return f"{self.stamps.name} = {self._text(self.codes[row])}"

    def _shown(self, code: int, following: int | None = None) -> str:
        """A stamp, and the first series that has it, or has it just before another."""
        found = self.codes == code
        if following is not None:
            found[:-1] &= self.codes[1:] == following
            found[self._ends - 1] = False
        series = int(np.searchsorted(self._ends, np.argmax(found), "right"))
        return f"{self.stamps.name} = {self._text(code)}{self.whose(series)}"

    def _listed(self, chosen: Array) -> str:
        codes = np.flatnonzero(chosen)
        more = f" and {len(codes) - _MOST_SHOWN:,} more" * (len(codes) > _MOST_SHOWN)
        return ", ".join(map(self._shown, codes[:_MOST_SHOWN])) + more


def spelt(time: pa.Scalar) -> str:
    """For a message. A midnight without a zone is just its date."""
    try:
        return str(time.as_py()).removesuffix(" 00:00:00")
    except OverflowError:  # Python's years end at 9999
        return str(time.cast(pa.string()))
