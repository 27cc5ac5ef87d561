"""What a run found, in one shape for every workload. The JSON file holds these very fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

Role = Literal["ours", "peer", "floor"]
Side = Literal["host", "device"]
Status = Literal["ok", "not run", "failed", "disagrees"]
Verdict = Literal["met", "missed", "not judged", "not measured"]


class NotMeasured(Exception):
    """A target lacks one of its figures. The message says why."""


class LeftOut(LookupError):
    """A target asks for a case or a contender that the run does not have."""


@dataclass
class Entry:
    """One contender in one case. A figure that was not taken is None."""

    contender: str
    role: Role
    side: Side
    status: Status = "ok"
    reason: str | None = None
    #: The contender with whose answer this one's was compared, and how far it lay from that.
    checked_against: str | None = None
    differences: dict[str, float | None] = field(default_factory=dict)
    #: A metric on held-out rows, by its name.
    quality: dict[str, float | None] = field(default_factory=dict)
    iterations: int | None = None
    traffic: dict[str, int] | None = None
    host_peak_bytes: int | None = None
    device_peak_bytes: int | None = None
    seconds: list[float] = field(default_factory=list)
    median_seconds: float | None = None
    #: The slowest repeat less the fastest, over the median.
    spread: float | None = None
    #: For our fits: the median time from the end of one iteration to the end of the next.
    iteration_seconds: float | None = None
    gb_per_second: float | None = None
    #: The time of the case's first timed contender, over this one's.
    speed_ratio: float | None = None


@dataclass
class CaseResult:
    workload: str
    case: str
    title: str
    rows: int
    width: int
    input_bytes: int
    iterations: int | None
    tolerances: dict[str, float]
    note: str | None
    entries: list[Entry]
    sweep: str | None = None

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**{**fields, "entries": [Entry(**entry) for entry in fields["entries"]]})

    @property
    def times(self) -> dict[str, float]:
        """The median seconds of each contender that has a speed: no floor, and none if emulated."""
        return {
            e.contender: e.median_seconds
            for e in self.entries
            if e.median_seconds and e.speed_ratio
        }

    @property
    def problems(self) -> list[Entry]:
        """Every disagreement, and every failure but a peer's."""
        return [
            entry
            for entry in self.entries
            if entry.status == "disagrees" or (entry.status == "failed" and entry.role != "peer")
        ]


@dataclass
class TargetResult:
    workload: str
    target: str
    relation: str
    limit: float
    measured: float | None
    verdict: Verdict
    reason: str | None


class Results:
    """One workload's cases, as one target asks about them."""

    def __init__(self, cases: Sequence[CaseResult], devices: int) -> None:
        self._cases = {case.case: case for case in cases}
        self.devices = devices
        #: What qualifies the figures that were asked for.
        self.notes: list[str] = []

    def case(self, name: str) -> CaseResult:
        if name not in self._cases:
            raise LeftOut(name)
        found = self._cases[name]
        if found.note is not None and found.note not in self.notes:
            self.notes.append(found.note)
        return found

    def entry(self, case: str, contender: str) -> Entry:
        found = next((e for e in self.case(case).entries if e.contender == contender), None)
        if found is None:
            raise LeftOut(f"{contender} in {case}")
        if found.status == "not run":
            raise NotMeasured(found.reason)
        if found.status != "ok":
            raise NotMeasured(f"{contender} {found.status}")
        return found

    def figure(self, case: str, contender: str, name: str = "median_seconds") -> float:
        value = getattr(self.entry(case, contender), name)
        if value is None:
            raise NotMeasured(f"{contender} has no {name.replace('_', ' ')} here")
        return value

    def speedup(self, case: str, ours: str, *peers: str) -> float:
        """Over the fastest of those peers that ran."""
        own, times, missing = self.figure(case, ours), [], []
        for peer in peers:
            try:
                times.append(self.figure(case, peer))
            except NotMeasured as error:
                missing.append(str(error))
        if not times:
            raise NotMeasured("; ".join(missing))
        self.notes += missing
        return min(times) / own

    def over_fastest(self, case: str, ours: str) -> float:
        """Over the fastest of all the case's peers on the same side, host or device."""
        side = self.entry(case, ours).side
        peers = (e.contender for e in self.case(case).entries if (e.role, e.side) == ("peer", side))
        return self.speedup(case, ours, *peers)

    def per_iteration(self, long: str, short: str, contender: str, *counts: str) -> float:
        """What one more iteration adds to these counts of `report_`."""
        more, fewer = self.entry(long, contender), self.entry(short, contender)
        assert more.traffic and fewer.traffic and more.iterations and fewer.iterations
        added = sum(more.traffic[count] - fewer.traffic[count] for count in counts)
        return added / (more.iterations - fewer.iterations)
