"""What a run's times say: gpugnok against each peer, and the device against the host."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bench.results import CaseResult
from bench.spec import CPU, DEVICE_ARRAY, ONE_THREAD, RESIDENT, TRANSFER

# A peer on a device is given its rows there, and one on the host may use only one thread.
_LIKE_THE_PEERS = (ONE_THREAD, RESIDENT, DEVICE_ARRAY)


class Ratio(NamedTuple):
    case: str
    ours: str
    other: str
    #: The other's time over ours.
    speed: float


class Point(NamedTuple):
    rows: int
    host_seconds: float
    device_seconds: float


@dataclass(frozen=True)
class Sweep:
    job: str
    points: list[Point]
    #: The fewest rows at which the device won, and went on winning at every larger size.
    wins_from: int | None
    finding: str


def against_peers(cases: Sequence[CaseResult]) -> Iterator[Ratio]:
    """Each peer meets a contender of ours on its own side, host or device."""
    for case in cases:
        times = case.times
        timed = [entry for entry in case.entries if entry.contender in times]
        for peer in (entry for entry in timed if entry.role == "peer"):
            ours = [e.contender for e in timed if (e.role, e.side) == ("ours", peer.side)]
            if ours:
                own = next((name for name in _LIKE_THE_PEERS if name in ours), ours[0])
                yield _ratio(case, own, peer.contender)


def against_host(cases: Sequence[CaseResult]) -> Iterator[Ratio]:
    for case in cases:
        if case.sweep is None and CPU in case.times:
            for entry in case.entries:
                if (entry.role, entry.side) == ("ours", "device") and entry.contender in case.times:
                    yield _ratio(case, entry.contender, CPU)


def sweeps(cases: Sequence[CaseResult]) -> list[Sweep]:
    jobs = dict.fromkeys(case.sweep for case in cases if case.sweep is not None)
    return [_sweep(job, [case for case in cases if case.sweep == job]) for job in jobs]


def _ratio(case: CaseResult, ours: str, other: str) -> Ratio:
    return Ratio(f"{case.workload}/{case.case}", ours, other, case.times[other] / case.times[ours])


def _sweep(job: str, cases: Sequence[CaseResult]) -> Sweep:
    points = sorted(
        Point(case.rows, case.times[CPU], case.times[TRANSFER])
        for case in cases
        if {CPU, TRANSFER} <= case.times.keys()
    )
    if not points:
        reasons = (entry.reason for case in cases for entry in case.entries if entry.reason)
        return Sweep(
            job, [], None, f"not measured ({next(reasons, 'an emulated run shows no speed')})"
        )
    lost = max((rows for rows, host, device in points if host <= device), default=None)
    first = min((rows for rows, _, _ in points if rows > (lost or 0)), default=None)
    if first is None:
        finding = f"the CPU wins at {lost:,} rows, the most that were timed"
    elif lost is None:
        finding = f"the GPU wins from {first:,} rows, the fewest that were timed"
    else:
        finding = f"the GPU starts to win between {lost:,} and {first:,} rows"
    return Sweep(job, points, first, finding)
