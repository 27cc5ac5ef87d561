"""`python -m bench`."""

import json
import sys
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from bench import machine, runner, tables, workloads
from bench.results import CaseResult, TargetResult
from bench.setting import Setting
from bench.targets import judge
from gpugnok.errors import DeviceError, InputError
from gpugnok.files import write_atomically

SCHEMA_VERSION = 1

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
) -> None:
    """Time gpugnok beside its floors and its peers.

    Exits with 1 if answers disagree or gpugnok fails. A missed target does not change the status.
    """
    for name in chosen or []:
        if name not in workloads.names():
            known = ", ".join(workloads.names())
            raise typer.BadParameter(f"there is no workload {name!r}; choose from {known}")
    try:
        setting = replace(Setting.choose(device, quick), devices_only=devices_only)
    except (InputError, DeviceError) as error:
        raise typer.BadParameter(str(error), param_hint="--device") from None

    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 100)
    began, cautions = datetime.now(UTC).isoformat(timespec="seconds"), machine.cautions(setting)
    cases: list[CaseResult] = []
    targets: list[TargetResult] = []

    def save(complete: bool) -> None:
        """After every case, so that a run that is cut short leaves what it had."""
        if file is None:
            return
        document = {
            "schema": SCHEMA_VERSION,
            "began": began,
            "complete": complete,
            "quick": quick,
            "devices_only": devices_only,
            "emulated": setting.emulated,
            "cautions": cautions,
            "machine": machine.describe(setting),
            "cases": [asdict(case) for case in cases],
            "targets": [asdict(target) for target in targets],
        }
        try:
            write_atomically(file, json.dumps(document, indent=1, allow_nan=False).encode())
        except OSError as error:
            raise typer.BadParameter(str(error), param_hint="--json") from None

    save(complete=False)
    for caution in cautions:
        console.print(caution, style="yellow")
    for name in dict.fromkeys(chosen or workloads.names()):
        workload, first = workloads.load(name), len(cases)
        for case in runner.run(name, workload, setting):
            cases.append(case)
            tables.show_case(console, case, speeds=not setting.emulated)
            save(complete=False)
        targets += [judge(name, target, cases[first:], setting) for target in workload.targets]
    save(complete=True)

    tables.show_machine(console, machine.describe(setting))
    if targets:
        tables.show_targets(console, targets)
    for caution in cautions:
        console.print(caution, style="yellow")
    problems = [(case, entry) for case in cases for entry in case.problems]
    for case, entry in problems:
        console.print(f"{case.workload}/{case.case}: {entry.contender} {entry.status}", style="red")
    raise typer.Exit(1 if problems else 0)


if __name__ == "__main__":
    app(prog_name="python -m bench")
