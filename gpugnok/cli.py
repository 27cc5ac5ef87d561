"""The `gpugnok` command. Each subcommand imports what it needs, so that all start quickly."""

import io
import os
import sys
import warnings
from argparse import ArgumentParser, Namespace
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from gpugnok import __version__
from gpugnok.config import config_context
from gpugnok.errors import DeviceError, InputError, TrainingCancelled

if TYPE_CHECKING:
    from gpugnok.sqlgate.shell.commands import Runner

INTERRUPTED = 130  # 128 + SIGINT, as shells report it
PIPE_CLOSED = 141  # 128 + SIGPIPE

# Failures that are not bugs in gpugnok, so that a traceback would tell the user nothing.
_EXPECTED = (InputError, DeviceError, TrainingCancelled, OSError, MemoryError)


def main() -> None:
    # Python would give each warning once in a process, and so not for a statement that is repeated.
    warnings.simplefilter("always", append=True)
    warnings.showwarning = lambda message, *where, **more: _warn_once(str(message))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """Gives the exit status."""
    given = _parser().parse_args(arguments or ["--help"])
    try:
        return given.action(given)
    except _EXPECTED as error:
        if not isinstance(error, BrokenPipeError):
            _tell_error(error)
            return 1
        # The reader, such as `head`, has had enough. Keep the final flush from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except KeyboardInterrupt:
        _tell("interrupted")
        return INTERRUPTED


def _parser() -> ArgumentParser:
    """Not Typer, whose start alone takes longer than the whole of SHOW MODELS."""
    about = "Train classical models on GPUs, from SQL."
    parser = ArgumentParser("gpugnok", description=about, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"gpugnok {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    about = "run SQL that trains and calls models: from -c, -f, standard input or a shell"
    sql = commands.add_parser("sql", help=about, description=about, allow_abbrev=False)
    sql.set_defaults(action=_sql)
    add = sql.add_argument
    add("database", nargs="?", help="a DuckDB file; without one, nothing is kept")
    # Taken as lists so that a repeated -c is refused, where the last would silently win.
    add("-c", "--command", action="append", default=[], metavar="TEXT", help="SQL to run")
    add("-f", "--file", action="append", default=[], type=Path, help="a script to run")
    add("--format", choices=("table", "csv", "json"), default="table", help="how to print rows")
    add("--device", default="auto", metavar="D", help="auto, cpu, cuda, cuda:0,2 or emulated:N")
    add("--cluster", metavar="ADDRESS", help="a Dask scheduler, whose workers train")

    about = "show which GPUs can be used, why others cannot, and whether the kernels work"
    commands.add_parser("doctor", help=about, description=about).set_defaults(action=_doctor)

    about = "compile every model ahead of use, on all cores"
    warm = commands.add_parser("warm", help=about, description=about, allow_abbrev=False)
    warm.set_defaults(action=_warm)
    warm.add_argument("--device", default="auto", metavar="D", help="auto, cpu, cuda or cuda:0")
    return parser


def _sql(given: Namespace) -> int:
    from gpugnok.sqlgate.session import Session
    from gpugnok.sqlgate.shell.commands import Runner, decode_script

    if len(given.command) + len(given.file) > 1:
        raise InputError("give one -c or one -f; separate statements with ';'")
    if (given.database or "").lower().endswith(".sql"):
        raise InputError(f"{given.database} is a script, not a database; run it with -f")
    session = Session(given.database, given.device, progress=sys.stderr.isatty())
    runner = Runner(session, given.format, _tell)
    _warn_once.cache_clear()
    with closing(session), config_context(cluster=given.cluster):
        if given.command:
            runner.run(given.command[0])
        elif given.file:
            runner.read(given.file[0])
        elif sys.stdin.isatty():
            _shell(runner)
        else:
            runner.run(decode_script(sys.stdin.buffer.read(), "standard input"))
    return 0


def _doctor(given: Namespace) -> int:
    from rich.console import Console

    from gpugnok import doctor

    return 0 if doctor.run(Console()) else 1


def _warm(given: Namespace) -> int:
    from gpugnok.doctor.warming import warm

    for family in warm(given.device):
        print(f"compiled {family}", flush=True)
    return 0


def _shell(runner: "Runner") -> None:
    from gpugnok.sqlgate.shell.repl import statements

    _tell(f"gpugnok {__version__}. End a statement with ';'. Ctrl-C cancels; .help tells more.")
    for script in statements(runner.session, _tell):
        _warn_once.cache_clear()
        try:
            runner.run(script)
        except KeyboardInterrupt:
            _tell("\ninterrupted")
        except BrokenPipeError:
            raise
        except _EXPECTED as error:
            _tell_error(error)


@cache
def _warn_once(message: str) -> None:
    """Once for a script, or for a statement in the shell."""
    _tell(f"warning: {message}")


def _tell_error(error: BaseException) -> None:
    if isinstance(error, OSError) and error.filename:
        _tell(f"error: {error.filename}: {error.strerror}")
    else:
        _tell(f"error: {str(error) or 'out of memory'}")


def _tell(message: str) -> None:
    from gpugnok.sqlgate.shell.output import printable

    print(printable(message), file=sys.stderr, flush=True)
