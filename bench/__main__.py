"""`python -m bench`."""

import json
import os
import sys
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from bench import comparisons, machine, runner, tables, workloads
from bench.results import CaseResult, TargetResult
from bench.setting import Setting
from bench.targets import evaluate_targets
from gpugnok.errors import DeviceError, InputError
from gpugnok.files import write_atomically

SCHEMA_VERSION = 1

_HEADLINE = ("kmeans", "linear", "pca", "logistic", "trees", "mlp")

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def main(
    chosen: Annotated[
        list[str] | None,
        typer.Argument(metavar="[WORKLOAD]...", help=f"Any of {', '.join(workloads.names())}."),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="A twentieth of the rows.")] = False,
    file: Annotated[Path | None, typer.Option("--json", help="Write every figure here.")] = None,
    device: Annotated[
        str, typer.Option(help="auto, cpu, cuda, cards such as cuda:0,2, or emulated:N.")
    ] = "auto",
    devices_only: Annotated[
        bool, typer.Option("--devices-only", help="Leave out CPU peers and CPU-only cases.")
    ] = False,
    headline: Annotated[
        bool, typer.Option("--headline", help="Only the main GPU fits, against one read.")
    ] = False,
    real: Annotated[bool, typer.Option("--real", help="Only the cases on real tables.")] = False,
    patterns: Annotated[
        list[str] | None,
        typer.Option(
            "--case",
            metavar="PATTERN",
            help="Only the cases that match, such as 'forest-*' or 'trees/*adult*'. Repeatable.",
        ),
    ] = None,
    chart: Annotated[Path | None, typer.Option(help="Draw the speeds here, as SVG.")] = None,
    earlier: Annotated[
        Path | None, typer.Option("--from", help="Run nothing, and chart this --json file.")
    ] = None,
) -> None:
    """Time gpugnok beside its floors and its peers.

    Exits with 1 if answers disagree or gpugnok fails. A missed target does not change the status.
    """
    if chart is not None:
        _check_chart(chart, file or earlier)
    if earlier is not None:
        if chart is None or chosen or file:
            raise typer.BadParameter(
                "it needs --chart, and takes no workload or --json", param_hint="--from"
            )
        _draw(chart, _read(earlier))
        return
    for name in chosen or []:
        if name not in workloads.names():
            known = ", ".join(workloads.names())
            raise typer.BadParameter(f"there is no workload {name!r}; choose from {known}")
    devices_only = devices_only or headline
    try:
        setting = replace(
            Setting.choose(device, quick),
            devices_only=devices_only,
            headline=headline,
            real=real,
            patterns=tuple(patterns or ()),
        )
    except (InputError, DeviceError) as error:
        raise typer.BadParameter(str(error), param_hint="--device") from None

    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 100)
    began, cautions = datetime.now(UTC).isoformat(timespec="seconds"), machine.cautions(setting)
    cases: list[CaseResult] = []
    targets: list[TargetResult] = []

    def document(complete: bool) -> dict[str, Any]:
        return {
            "schema": SCHEMA_VERSION,
            "began": began,
            "complete": complete,
            "quick": quick,
            "devices_only": devices_only,
            "headline": headline,
            "real": real,
            "patterns": setting.patterns,
            "emulated": setting.emulated,
            "cautions": cautions,
            "machine": machine.describe(setting),
            "cases": [asdict(case) for case in cases],
            "targets": [asdict(target) for target in targets],
            "sweeps": [asdict(sweep) for sweep in comparisons.sweeps(cases)],
        }

    def save(complete: bool) -> None:
        """After every case, so that a run that is cut short leaves what it had."""
        if file is not None:
            _write(file, json.dumps(document(complete), indent=1, allow_nan=False), "--json")

    save(complete=False)
    for caution in cautions:
        console.print(caution, style="yellow")
    for name in dict.fromkeys(chosen or (_HEADLINE if headline else workloads.names())):
        workload, first = workloads.load(name), len(cases)
        for case in runner.run(name, workload, setting):
            cases.append(case)
            tables.show_case(console, case, speeds=not setting.emulated)
            save(complete=False)
        if cases[first:]:
            targets += evaluate_targets(name, workload.targets, cases[first:], setting)
            save(complete=False)
    if not cases and (real or patterns):
        raise typer.BadParameter("no case matches", param_hint="--case" if patterns else "--real")
    save(complete=True)

    tables.show_machine(console, machine.describe(setting))
    if targets:
        tables.show_targets(console, targets)
    for sweep in comparisons.sweeps(cases):
        tables.show_sweep(console, sweep)
    for caution in cautions:
        console.print(caution, style="yellow")
    problems = [(case, entry) for case in cases for entry in case.problems]
    for case, entry in problems:
        console.print(f"{case.workload}/{case.case}: {entry.contender} {entry.status}", style="red")
    if chart is not None:
        _draw(chart, document(complete=True))
    raise typer.Exit(1 if problems else 0)


def _check_chart(chart: Path, results: Path | None) -> None:
    """Before a run of many minutes, and without touching an earlier chart."""
    problem = None
    if find_spec("matplotlib") is None:
        problem = "it needs matplotlib: pip install matplotlib"
    elif chart.suffix.lower() != ".svg":
        problem = f"the chart is an SVG file, so its name must end in .svg; not {chart.name!r}"
    elif chart.is_dir() or not os.access(chart.resolve().parent, os.W_OK):
        problem = f"{str(chart)!r} cannot be written"
    elif results is not None and chart.resolve() == results.resolve():
        problem = "it would replace the results"
    if problem:
        raise typer.BadParameter(problem, param_hint="--chart")


def _read(file: Path) -> dict[str, Any]:
    try:
        document = json.loads(file.read_text())
    except (OSError, ValueError) as error:
        raise typer.BadParameter(f"{file} is unreadable: {error}", param_hint="--from") from None
    if not isinstance(document, dict) or document.get("schema") != SCHEMA_VERSION:
        problem = f"{file} holds no results of schema {SCHEMA_VERSION}"
        raise typer.BadParameter(problem, param_hint="--from")
    return document


def _draw(file: Path, document: dict[str, Any]) -> None:
    from bench.chart import as_svg  # matplotlib is needed for nothing else

    _write(file, as_svg(document), "--chart")


def _write(file: Path, text: str, option: str) -> None:
    try:
        write_atomically(file, text.encode())
    except OSError as error:
        raise typer.BadParameter(str(error), param_hint=option) from None


if __name__ == "__main__":
    app(prog_name="python -m bench")
