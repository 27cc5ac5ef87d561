"""The `gpugnok` command. Each subcommand imports what it needs, so that all start quickly."""

import codecs
import io
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpugnok import __version__
from gpugnok.config import set_config
from gpugnok.errors import DeviceError, InputError, TrainingCancelled

if TYPE_CHECKING:
    from gpugnok.sqlgate.session import Session

INTERRUPTED = 130  # 128 + SIGINT, as shells report it
PIPE_CLOSED = 141  # 128 + SIGPIPE

# Failures that are not bugs in gpugnok, so that a traceback would tell the user nothing.
_EXPECTED = (InputError, DeviceError, TrainingCancelled, OSError, MemoryError)

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


class Format(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"gpugnok {__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Train classical models on GPUs, from SQL."""


@app.command()
def sql(
    database: Annotated[
        str | None, typer.Argument(help="A DuckDB file. Without one, nothing is kept.")
    ] = None,
    command: Annotated[
        list[str] | None, typer.Option("--command", "-c", metavar="TEXT", help="SQL to run.")
    ] = None,
    file: Annotated[
        list[Path] | None, typer.Option("--file", "-f", metavar="FILE", help="A script to run.")
    ] = None,
    output: Annotated[Format, typer.Option("--format", help="How to print rows.")] = Format.table,
    device: Annotated[
        str, typer.Option(metavar="D", help="auto, cpu, cuda, cuda:0,2 or emulated:N.")
    ] = "auto",
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler, whose workers train.")
    ] = None,
) -> None:
    """Run SQL that trains and calls models: from -c, -f, standard input or a shell."""
    from gpugnok.sqlgate.output import write_csv, write_json, write_table
    from gpugnok.sqlgate.session import Session

    # Taken as lists so that a repeated -c is refused, where the last would silently win.
    if len(command or []) + len(file or []) > 1:
        raise typer.BadParameter("give one -c or one -f; separate statements with ';'")
    if cluster is not None:
        set_config(cluster=cluster)
    writers: dict[Format, Callable[..., None]] = {
        Format.table: write_table,
        Format.csv: write_csv,
        Format.json: write_json,
    }
    write = writers[output]
    if output is not Format.table and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")

    with closing(Session(database, device, progress=sys.stderr.isatty())) as session:

        def run(script: str) -> None:
            with closing(session.run(script, in_parts=output is not Format.table)) as results:
                for result in results:
                    if result.is_continued and output is Format.csv:
                        write_csv(result.rows, sys.stdout, header=False)
                    elif not result.is_status:
                        write(result.rows, sys.stdout)
                    sys.stdout.flush()

        try:
            if command:
                run(command[0])
            elif file:
                run(_decode(file[0].read_bytes(), str(file[0])))
            elif sys.stdin.isatty():
                _shell(session, run)
            else:
                run(_decode(sys.stdin.buffer.read(), "standard input"))
        except KeyboardInterrupt:
            _tell("interrupted")
            raise typer.Exit(INTERRUPTED) from None
        except BrokenPipeError:
            # The reader, such as `head`, has had enough. Keep the final flush from failing too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(PIPE_CLOSED) from None


@app.command()
def doctor() -> None:
    """Show which GPUs can be used, why others cannot, and whether the kernels work."""
    from rich.console import Console

    from gpugnok.doctor import run

    if not run(Console()):
        raise typer.Exit(1)


def main() -> None:
    warnings.showwarning = lambda message, *where, **more: _tell(f"warning: {message}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="gpugnok")
    except _EXPECTED as error:
        _tell_error(error)
        sys.exit(1)


def _shell(session: "Session", run: Callable[[str], None]) -> None:
    from gpugnok.sqlgate.shell import statements

    _tell(f"gpugnok {__version__}. End a statement with ';'. Ctrl-C cancels, Ctrl-D leaves.")
    for script in statements(session, _tell):
        try:
            run(script)
        except KeyboardInterrupt:
            _tell("\ninterrupted")
        except BrokenPipeError:
            raise
        except _EXPECTED as error:
            _tell_error(error)


def _decode(content: bytes, source: str) -> str:
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} of {source} is not UTF-8; save it as UTF-8") from None


def _tell_error(error: BaseException) -> None:
    if isinstance(error, OSError) and error.filename:
        _tell(f"error: {error.filename}: {error.strerror}")
    else:
        _tell(f"error: {str(error) or 'out of memory'}")


def _tell(message: str) -> None:
    from gpugnok.sqlgate.output import printable

    print(printable(message), file=sys.stderr, flush=True)
