"""Running cases: check every answer, then weigh each contender, then time them in turns."""

import gc
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import pairwise
from statistics import median

import numpy as np
from numpy.typing import ArrayLike

from bench import memory
from bench.real_tables import Table
from bench.results import CaseResult, Entry
from bench.setting import NotRun, Setting
from bench.spec import RESIDENT, Answer, Call, Case, Clocked, Contender, Workload
from gpugnok.engine.progress import Callback, with_callback

# Idle OpenMP and OpenBLAS threads spin for a while, on cores that the next contender needs.
_SETTLE_SECONDS = 0.1
# Rounds stop at this count once they have taken this long: slow calls vary least.
_LEAST_REPEATS, _ENOUGH_SECONDS = 3, 25.0
# With --devices-only, a contender takes no more turns once its own have taken this long.
_DEVICES_ONLY_SECONDS = 1.5
# With --real, rounds stop sooner, and a peer this many times slower than another is timed once.
_REAL_ENOUGH_SECONDS, _FAR_BEHIND = 8.0, 2.0


@dataclass
class _Runner:
    contender: Contender
    entry: Entry
    call: Call = lambda: None
    laps: list[float] = field(default_factory=list)

    @property
    def timed(self) -> bool:
        return self.entry.status == "ok" and self.contender.timed

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except NotRun as reason:
            self.entry.status, self.entry.reason = "not run", str(reason)
        except Exception as error:
            self.entry.status, self.entry.reason = "failed", f"{type(error).__name__}: {error}"


def run(name: str, workload: Workload, setting: Setting) -> Iterator[CaseResult]:
    for group in workload.cases(setting):
        cases = group if isinstance(group, tuple) else (group,)
        cases = tuple(case for case in cases if _is_chosen(name, case, setting))
        if setting.headline:
            cases = tuple(_headline(case) for case in cases if case.headline)
        if cases:
            yield from _run_together(name, cases, setting)
        had_rows = any(case.rows.count for case in cases)
        del group, cases  # its rows must go before the next case asks how much memory is free
        if had_rows:
            gc.collect()


def _is_chosen(workload: str, case: Case, setting: Setting) -> bool:
    if setting.real and not (isinstance(case.rows, Table) and case.rows.real):
        return False
    names = case.name, f"{workload}/{case.name}"
    return not setting.patterns or any(fnmatchcase(n, p) for n in names for p in setting.patterns)


def _headline(case: Case) -> Case:
    kept = [
        contender
        for contender in case.contenders
        if contender.name == RESIDENT or (contender.role, contender.side) == ("floor", "device")
    ]
    return replace(case, contenders=kept)


def _run_together(workload: str, cases: Sequence[Case], setting: Setting) -> list[CaseResult]:
    with setting.applied():
        lineups = [[_prepare(case, one, setting) for one in case.contenders] for case in cases]
    with setting.applied():  # again, as preparing loads libraries with thread pools of their own
        for case, runners in zip(cases, lineups, strict=True):
            _check(case, runners)
        everyone = [runner for runners in lineups for runner in runners]
        for runner in everyone:
            _weigh(runner, setting)
        began = time.perf_counter()
        enough = _REAL_ENOUGH_SECONDS if setting.real else _ENOUGH_SECONDS
        for turn in range(setting.repeats):
            if turn >= _LEAST_REPEATS and time.perf_counter() - began > enough:
                break
            for runner in everyone[:: -1 if turn % 2 else 1]:
                if runner.timed and not _has_had_its_time(runner, setting):
                    _time(runner, setting)
            if setting.real and turn == 0:
                everyone = [runner for runners in lineups for runner in _contending(runners)]
    return [_summarise(workload, *pair, setting) for pair in zip(cases, lineups, strict=True)]


def _contending(runners: Sequence[_Runner]) -> list[_Runner]:
    """After one round: all but the host's peers that are too slow to be the fastest."""
    peers = [r for r in runners if r.timed and (r.entry.role, r.entry.side) == ("peer", "host")]
    limit = _FAR_BEHIND * min((peer.entry.seconds[0] for peer in peers), default=0.0)
    return [r for r in runners if r not in peers or r.entry.seconds[0] <= limit]


def _has_had_its_time(runner: _Runner, setting: Setting) -> bool:
    return setting.devices_only and sum(runner.entry.seconds) > _DEVICES_ONLY_SECONDS


def _prepare(case: Case, contender: Contender, setting: Setting) -> _Runner:
    runner = _Runner(contender, Entry(contender.name, contender.role, contender.side))
    with runner.guarded():
        if not setting.devices and (case.needs_device or contender.side == "device"):
            raise NotRun(setting.obstacle)
        if setting.devices_only and contender.side == "host":
            ours_on_device = any((c.role, c.side) == ("ours", "device") for c in case.contenders)
            # The first of ours on the CPU stays, to check the devices' answers.
            ours = (c for c in case.contenders if (c.role, c.side) == ("ours", "host"))
            if not ours_on_device or contender is not next(ours, None):
                raise NotRun("--devices-only was given")
        runner.call = contender.prepare()
    return runner


def _check(case: Case, runners: Sequence[_Runner]) -> None:
    """The first call of each contender, which also warms it up."""
    reference: tuple[Entry, Answer] | None = None
    for runner in runners:
        entry = runner.entry
        if entry.status != "ok":
            continue
        with runner.guarded():
            returned = runner.call()
            if entry.role == "floor":
                continue
            answer = case.answer(returned)
            answer = answer._replace(values={**answer.quality, **answer.values})
            entry.quality = {n: v if math.isfinite(v) else None for n, v in answer.quality.items()}
            entry.iterations = answer.iterations
            entry.traffic = None if answer.traffic is None else dict(answer.traffic)
            if answer.iterations != case.iterations:
                entry.status = "disagrees"
                entry.reason = f"it did {answer.iterations} iterations, not {case.iterations}"
            elif reference is None:
                reference = entry, answer
            else:
                _compare(case, runner, answer, *reference)
    if reference is not None:
        first = reference[0]
        others = [r.entry for r in runners if r.entry.checked_against == first.contender]
        if others and all(other.status == "disagrees" for other in others):
            first.status, first.reason = "disagrees", "no other answer agrees with it"


def _compare(case: Case, runner: _Runner, answer: Answer, first: Entry, expected: Answer) -> None:
    entry = runner.entry
    for name, tolerance in case.tolerances.items():
        gap, allowed = difference(answer.values[name], expected.values[name]), tolerance
        allowed *= runner.contender.slack
        entry.differences[name] = gap if math.isfinite(gap) else None
        if not gap <= allowed:  # written so that NaN fails
            entry.status = "disagrees"
            entry.reason = f"{name}: {gap:.2g} from {first.contender}, and {allowed:g} is allowed"
    entry.checked_against = first.contender


def difference(values: ArrayLike, reference: ArrayLike) -> float:
    """The relative distance of floats, or the share of integers that differ."""
    found, expected = np.asarray(values), np.asarray(reference)
    if found.shape != expected.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return float(np.mean(found != expected))
    expected = expected.astype(np.float64)
    return float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) or 1.0))


def _weigh(runner: _Runner, setting: Setting) -> None:
    entry = runner.entry
    if setting.devices_only and entry.side == "host":
        return
    if setting.real and entry.role == "peer":
        return
    # An emulated run is of our own logic, so there a peer need not be called a third time.
    if runner.timed and entry.role != "floor" and not (setting.emulated and entry.role == "peer"):
        with runner.guarded():
            devices = setting.devices if entry.side == "device" else ()
            entry.host_peak_bytes, entry.device_peak_bytes = memory.peaks(runner.call, devices)
            _settle(runner, setting)


def _time(runner: _Runner, setting: Setting) -> None:
    ends: list[float] = []
    with runner.guarded(), with_callback(Callback(lambda _: ends.append(time.perf_counter()))):
        began = time.perf_counter()
        returned = runner.call()
        if runner.entry.side == "device":
            for device in setting.devices:
                device.synchronize()
        seconds = time.perf_counter() - began
        runner.entry.seconds.append(returned.seconds if isinstance(returned, Clocked) else seconds)
        if laps := [later - earlier for earlier, later in pairwise(ends)]:
            runner.laps.append(sum(laps) / len(laps))
        _settle(runner, setting)


def _settle(runner: _Runner, setting: Setting) -> None:
    if (runner.entry.role, runner.entry.side) == ("peer", "host") and not setting.emulated:
        time.sleep(_SETTLE_SECONDS)


def _summarise(
    workload: str, case: Case, runners: Sequence[_Runner], setting: Setting
) -> CaseResult:
    baseline = None
    for runner in runners:
        entry = runner.entry
        if not runner.timed:
            entry.seconds.clear()
            continue
        seconds = entry.median_seconds = median(entry.seconds)
        if len(entry.seconds) > 1:
            entry.spread = (max(entry.seconds) - min(entry.seconds)) / seconds
        entry.iteration_seconds = median(runner.laps) if runner.laps else None
        if not setting.emulated:
            entry.gb_per_second = case.rows.nbytes * (entry.iterations or 1) / seconds / 1e9
            if entry.role != "floor":
                baseline = baseline or seconds
                entry.speed_ratio = baseline / seconds
    rows = case.rows
    return CaseResult(
        *(workload, case.name, case.title, rows.count, rows.width, rows.nbytes, case.iterations),
        *(dict(case.tolerances), case.note, [runner.entry for runner in runners], case.sweep),
    )
