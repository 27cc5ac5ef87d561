"""Results for a terminal of 100 columns."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from bench.comparisons import Sweep
from bench.floors import DEVICE_READ
from bench.results import CaseResult, Entry, TargetResult
from bench.spec import RESIDENT

_STYLES = {"met": "green", "missed": "red", "failed": "red", "disagrees": "red", "not run": "dim"}
_MOST_REASON_CHARACTERS = 400


def show_case(console: Console, case: CaseResult, speeds: bool) -> None:
    shape = f"{case.rows:,} × {case.width}" if case.rows else "no rows"
    turns = f", {case.iterations} iteration{'s' * (case.iterations != 1)}" * bool(case.iterations)
    console.print(f"\n{case.workload}/{case.case}: {case.title}; {shape}{turns}", style="bold")
    if case.note:
        _remark(console, case.note)
    if shown := [entry for entry in case.entries if entry.status != "not run"]:
        # There is no room for both, and a rate of reading says little about a real table.
        metric = next((name for entry in shown for name in entry.quality), None)
        rate = metric or "GB/s"
        table = _table("", "median", "spread", rate, "speed", "host MB", "GPU MB", "answer")
        table.columns[0].width = 28
        for entry in shown:
            table.add_row(
                entry.contender,
                _duration(entry.median_seconds, speeds),
                _figure(entry.spread if speeds else None, "{:.0%}"),
                _figure(entry.quality.get(metric), "{:#.4g}")
                if metric
                else _figure(entry.gb_per_second, "{:,.1f}"),
                _figure(entry.speed_ratio, "{:,.2f} ×"),
                _figure(entry.host_peak_bytes, "{:,.1f}", 1e6),
                _figure(entry.device_peak_bytes, "{:,.1f}", 1e6),
                _agreement(entry, case),
                style=_STYLES.get(entry.status),
            )
        console.print(table)
    if speeds and (reads := _in_reads(case)):
        _remark(console, reads, "none")
    for status in ("failed", "disagrees", "not run"):
        reasons = [(e.contender, e.reason) for e in case.entries if e.status == status]
        for reason, names in _by_reason(reasons).items():
            _remark(console, f"{status}: {'; '.join(names)} ({reason})", _STYLES[status])


def _in_reads(case: CaseResult) -> str | None:
    entries = {entry.contender: entry for entry in case.entries if entry.median_seconds}
    if RESIDENT not in entries or DEVICE_READ not in entries:
        return None
    fit, read = entries[RESIDENT], entries[DEVICE_READ].median_seconds
    assert read is not None
    times = {"the fit": fit.median_seconds, "an iteration": fit.iteration_seconds}
    shown = (f"{name} {seconds / read:,.2f}" for name, seconds in times.items() if seconds)
    return f"resident, in reads: {', '.join(shown)}"


def show_targets(console: Console, targets: Sequence[TargetResult]) -> None:
    reasons = list(_by_reason((target.target, target.reason) for target in targets))
    table = _table("target", "goal", "measured", "verdict")
    for target in targets:
        mark = f" ({reasons.index(_brief(target.reason)) + 1})" if target.reason else ""
        table.add_row(
            f"{target.workload}: {target.target}",
            f"{target.relation} {target.limit:g}",
            _figure(target.measured, "{:.4f}" if target.limit < 0.1 else "{:,.2f}"),
            target.verdict + mark,
            style=_STYLES.get(target.verdict),
        )
    console.print()
    console.print(table)
    for number, reason in enumerate(reasons, 1):
        _remark(console, f"({number}) {reason}")


def show_sweep(console: Console, sweep: Sweep) -> None:
    console.print(f"\nsweep of {sweep.job}: {sweep.finding}", style="bold")
    if sweep.points:
        table = _table("rows", "CPU", "GPU, transfer", "GPU's speed")
        for rows, host, device in sweep.points:
            times = (_duration(seconds, speeds=True) for seconds in (host, device))
            table.add_row(f"{rows:,}", *times, f"{host / device:,.2f} ×")
        console.print(table)


def hardware(machine: dict[str, Any]) -> str:
    cards = [card["name"] for card in machine["driver"]["cards"]] if machine["driver"] else []
    return ", ".join([machine["cpu"], f"{machine['threads']} threads", *dict.fromkeys(cards)])


def show_machine(console: Console, machine: dict[str, Any]) -> None:
    kernels = {pool["kernel"] for pool in machine["thread_pools"]} - {None}
    console.print(f"\n{hardware(machine)}; BLAS kernel {', '.join(sorted(kernels)) or 'unknown'}")
    console.print(", ".join(f"{name} {version}" for name, version in machine["versions"].items()))
    console.print(
        "speed: against the first timed row. MB: how far one call raises the process's resident "
        "set, and the devices' used memory (sampled).",
        style="dim",
    )


def _table(first: str, *others: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for header in others:
        table.add_column(header, justify="left" if header == others[-1] else "right", no_wrap=True)
    return table


def _remark(console: Console, text: str, style: str = "dim") -> None:
    console.print(Padding(Text(text, style), (0, 1), expand=False))


def _by_reason(reasons: Iterable[tuple[str, str | None]]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name, reason in reasons:
        if reason:
            groups.setdefault(_brief(reason), []).append(name)
    return groups


def _brief(reason: str) -> str:
    return " ".join(reason.split())[:_MOST_REASON_CHARACTERS]


def _figure(value: float | None, form: str, unit: float = 1.0) -> str:
    return "" if value is None else form.format(value / unit)


def _duration(seconds: float | None, speeds: bool) -> str:
    if seconds is None:
        return "untimed"
    if not speeds:
        return "not a speed"
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.{1 + (seconds < 0.01)}f} ms"


def _agreement(entry: Entry, case: CaseResult) -> str:
    if entry.status != "ok":
        return entry.status
    if entry.role == "floor":
        return "exact"
    if entry.checked_against is not None:
        gap = max((gap or 0.0 for gap in entry.differences.values()), default=0.0)
        return f"agrees, {gap:.0e}" if gap else "the same"
    confirmed = any(other.checked_against == entry.contender for other in case.entries)
    return "reference" if confirmed else "unchecked"
