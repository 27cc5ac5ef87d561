"""The interactive shell: statements over many lines, with history and completion."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpugnok.data.sql_text import identifier
from gpugnok.errors import InputError
from gpugnok.estimators.registry import model_types
from gpugnok.sqlgate.execute.options import option_names
from gpugnok.sqlgate.parse.calls import SIGNATURES
from gpugnok.sqlgate.parse.lexer import is_complete
from gpugnok.sqlgate.session import Session
from gpugnok.sqlgate.shell.commands import COMMANDS

_HISTORY_LENGTH = 1000
_LINE_BREAK = "\x1e"  # in the history file, which has a line for each statement
_LEAVING = ("exit", "quit")
_OF_MODELS = (*SIGNATURES, "model_versions")
_COLUMNS = "SELECT unnest([table_name, column_name]) FROM duckdb_columns() WHERE NOT internal"
_FUNCTIONS = r"SELECT function_name AS f FROM duckdb_functions() WHERE f ~ '[a-z]\w*'"
_WORDS = """
    ALTER AS CANCEL COPY CREATE DESCRIBE DISTINCT DROP EXISTS EXPORT FROM GRID GROUP HAVING IMPORT
    INSERT JOIN LIMIT MODEL MODELS OPTIONS ORDER REPLACE RESTORE RETURNS SELECT SHOW SUMMARIZE TABLE
    TRAINING TYPE USING VERSION VIEW WHERE WITH
    RENAME TRANSFORM models() training_runs()
"""


def statements(session: Session, tell: Callable[[str], None]) -> Iterator[str]:
    """What the user types, as each statement is completed."""
    script = ""
    with _line_editing(
        lambda before, word: completions(session, script + before, word)
    ) as remember:
        while True:
            try:
                line = _read_line("     ... " if script else "gpugnok> ")
            except EOFError:
                tell("\nthe unfinished statement was not run" if script else "")
                return
            except KeyboardInterrupt:
                tell("")
                script = ""
                continue
            if not script and line.strip(" ;").lower() in _LEAVING:
                return
            script += line + "\n"
            if is_complete(script) or script.lstrip().startswith("."):
                remember(script.strip())
                yield script
                script = ""


def completions(session: Session, before: str, word: str) -> list[str]:
    """What `word` may become, after the text `before`."""
    typed = re.search(r"(?is).*\bTYPE\s*'(\w+)'\s*OPTIONS\s*\((?:[^()]|\([^()]*\))*$", before)
    called = re.search(r"(\w+)\s*\(\s*'$", before)
    if not before.strip() and word.startswith("."):
        known = list(COMMANDS)
    elif before.strip() in (".mode", ".timer"):
        known = COMMANDS[before.strip()][0].split("|")
    elif re.search(r"(?i)\bTYPE\s*'$", before):
        known = list(model_types())
    elif re.search(r"(?i)\bMODEL\s+$", before) or (called and called[1].lower() in _OF_MODELS):
        known = session.catalog.names()
    elif typed and typed[1].lower() in model_types() and re.search(r"[(,]\s*$", before):
        known = list(option_names(model_types()[typed[1].lower()]))
    elif before.count("'") % 2 or before.strip() == ".read":
        folder = word[: word.rfind("/") + 1]
        entries = Path(folder).expanduser().iterdir()
        known = [folder + entry.name + "/" * entry.is_dir() for entry in entries]
        # Readline closes the quote after a lone match, and a folder's name is not the end.
        known += [f"{name}*" for name in known if name.endswith("/")]
    else:
        names = (*session.catalog.names(), *session.look_up(_COLUMNS))
        # Else CREA and FRO would have many endings.
        is_keyword = word.isupper() and any(each.startswith(word) for each in _WORDS.split())
        functions = () if is_keyword else (*_OF_MODELS, *session.look_up(_FUNCTIONS))
        known = [
            *_WORDS.split(),
            *(f"{name}(" for name in functions if not name.startswith("gpugnok_")),
            *(name if name.isidentifier() else identifier(name) for name in names),
        ]
    return sorted(
        {name for name in known if name.lstrip('"').lower().startswith(word.lstrip('"').lower())}
    )


@contextmanager
def _line_editing(complete: Callable[[str, str], list[str]]) -> Iterator[Callable[[str], None]]:
    """Gives a function that adds a statement to the history, of this shell and of later ones."""
    try:
        import readline
    except ImportError:
        yield lambda statement: None
        return
    found: list[str] = []

    def completer(word: str, number: int) -> str | None:
        if number == 0:
            found.clear()
            with suppress(InputError, OSError):
                found.extend(complete(readline.get_line_buffer()[: readline.get_begidx()], word))
        return found[number] if number < len(found) else None

    def remember(statement: str) -> None:
        if statement:
            readline.add_history(statement)
            with suppress(OSError), history.open("a", encoding="utf-8", errors="replace") as file:
                file.write(statement.replace("\n", _LINE_BREAK) + "\n")

    history = (
        Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "gpugnok/history"
    )
    with suppress(OSError, ValueError):
        history.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for line in history.read_text("utf-8", "replace").split("\n")[-_HISTORY_LENGTH - 1 : -1]:
            readline.add_history(line.replace(_LINE_BREAK, "\n"))
    readline.set_auto_history(False)
    readline.set_completer_delims(" \t\n(),;='[]")
    readline.set_completer(completer)
    is_libedit = "libedit" in (readline.__doc__ or "")
    readline.parse_and_bind("bind ^I rl_complete" if is_libedit else "tab: complete")
    try:
        yield remember
    finally:
        readline.set_completer(None)


def _read_line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)  # keep it out of redirected results
    return input()
