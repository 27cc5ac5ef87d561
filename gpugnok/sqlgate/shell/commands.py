"""Scripts as the command line runs them: SQL, whose results it prints, and dot commands."""

import codecs
import io
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from gpugnok.errors import InputError
from gpugnok.sqlgate.parse.lexer import is_complete
from gpugnok.sqlgate.parse.positions import suggestion
from gpugnok.sqlgate.session import Session
from gpugnok.sqlgate.shell import output

FORMATS = ("table", "csv", "json")
#: Each command's argument, and what it does.
COMMANDS = {
    ".help": ("", "List these commands"),
    ".tables": ("", "List the tables and views"),
    ".models": ("", "List the models"),
    ".mode": ("|".join(FORMATS), "Print results in this format"),
    ".timer": ("on|off", "Tell how long each statement takes"),
    ".read": ("FILE", "Run a script"),
    ".quit": ("", "Leave"),
}
_QUERIES = {".tables": "SHOW TABLES", ".models": "SHOW MODELS"}
_COMMAND = re.compile(r"^[ \t]*(\.[a-z]\w*)(.*)", re.IGNORECASE | re.MULTILINE)


@dataclass
class Runner:
    session: Session
    format: str
    tell: Callable[[str], None]
    timer: bool = False
    _reading: list[Path] = field(default_factory=list)

    def run(self, script: str) -> None:
        """A dot command has a line to itself, between statements."""
        start = 0
        for found in _COMMAND.finditer(script):
            if is_complete(script[start : found.start()]):
                self._sql(script[start : found.start()], script.count("\n", 0, start))
                self._command(found[1].lower(), found[2].strip().removesuffix(";").strip(" '\""))
                start = found.end()
        self._sql(script[start:], script.count("\n", 0, start))

    def read(self, path: Path) -> None:
        if path.resolve() in self._reading:
            raise InputError(f"{path} reads itself")
        self._reading.append(path.resolve())
        try:
            self.run(decode_script(path.read_bytes(), str(path)))
        finally:
            self._reading.pop()

    def _command(self, name: str, value: str) -> None:
        if name in (".quit", ".exit"):
            raise SystemExit
        if name not in COMMANDS:
            raise InputError(f"unknown command {name}{suggestion(name, COMMANDS)}; try .help")
        usage = COMMANDS[name][0]
        if name == ".read" and value:
            self.read(Path(os.path.expanduser(value)))  # noqa: PTH111  (an unknown user is no error)
        elif value.lower() not in usage.split("|"):
            raise InputError(f"write {name} {usage or 'alone'}")
        elif name == ".mode":
            self.format = value.lower()
        elif name == ".timer":
            self.timer = value.lower() == "on"
        elif name in _QUERIES:
            self._sql(_QUERIES[name])
        else:
            for command, (argument, about) in COMMANDS.items():
                print(f"{command} {argument}".ljust(24) + about)

    def _sql(self, script: str, lines_before: int = 0) -> None:
        write, is_table = getattr(output, f"write_{self.format}"), self.format == "table"
        if not is_table and isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        # A result that comes in parts gives no sign of its end, so a timed one comes whole.
        in_parts, began = not (is_table or self.timer), time.perf_counter()
        with closing(self.session.run("\n" * lines_before + script, in_parts=in_parts)) as results:
            for result in results:
                seconds = time.perf_counter() - began
                if result.is_continued and self.format == "csv":
                    write(result.rows, sys.stdout, header=False)
                elif not result.is_status:
                    write(result.rows, sys.stdout)
                sys.stdout.flush()
                if self.timer:
                    self.tell(f"{seconds:.3f} s")
                began = time.perf_counter()


def decode_script(content: bytes, source: str) -> str:
    """As editors save it: in UTF-8, or in UTF-16 with a byte-order mark."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} of {source} is not UTF-8; save it as UTF-8") from None
