"""CSV files as people save them. Each gives the clean file's table, or an error with the cause.

`select_sql` looks through the files once, and gives a DuckDB query that reads them with nothing
left to guess. `install` makes a plain `FROM 'file.csv'` on a connection go the same way. Neither
loads Numba or scikit-learn, and Arrow is loaded with the first file.
"""

import re
import secrets
from functools import lru_cache
from itertools import dropwhile, pairwise, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpugnok.data.sql_text import Paths, literal, matching_files, patterns_of
from gpugnok.errors import DataWarning, InputError, warn

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

    from gpugnok.data.sources.csv_files.query import Query

_MOST_OPTIONS = 16
_CLAUSES = ("select", "where", "group", "order", ")")
_CSV_PATH = re.compile(r"(?i)'(?:[^']|'')*\.[ct]sv(?:\.gz|\.zst)?'")


def select_sql(path_or_glob: Paths, scratch: Path, filename: bool = False) -> str:
    """A SELECT over the files, for any connection.

    A file that DuckDB cannot read as it is gets a tidy copy in `scratch`, which the caller removes.
    A fault in a file's structure is raised here. One in a column's values is raised by the query,
    and only if it uses that column.
    """
    patterns = patterns_of(path_or_glob)
    files = [] if any("://" in pattern for pattern in patterns) else matching_files(patterns)
    if not files or not all(file.is_file() for file in files):  # they can be read only once
        return f"SELECT * FROM read_csv({literal(patterns)}, filename = {filename})"

    stats = ((file.absolute(), file.stat()) for file in files)
    state = tuple((path, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats)
    if not all(map(Path.exists, _query(tuple(files), scratch, state).copies)):
        _query.cache_clear()
    return _query(tuple(files), scratch, state).sql(filename)


@lru_cache(256)  # DuckDB binds a query several times, and people ask about one file again and again
def _query(files: tuple[Path, ...], scratch: Path, _state: object) -> "Query":
    from gpugnok.data.sources.csv_files.query import query_over

    query = query_over(files, scratch)
    for note in query.notes:
        warn(note, DataWarning)
    return query


def install(connection: "DuckDBPyConnection", scratch: Path) -> str:
    """Send this connection's `FROM 'file.csv'` through `select_sql`. `read_csv` stays DuckDB's.

    DuckDB turns a plain path into a call of `read_csv_auto`, so this replaces that with a macro.
    Pass statements through `with_own_reader`, so that people can still call it with options.

    Gives the name of the function that it adds. That belongs to the database, so pass it to
    `remove_function` before closing a connection to a database that others keep open.
    """
    from duckdb.func import FunctionNullHandling

    def answer(paths: Any, filename: bool) -> str:
        # An exception would reach the user inside DuckDB's account of a Python traceback.
        try:
            return select_sql(paths, scratch, filename)
        except (InputError, OSError) as error:
            return f"FROM query(error({literal(str(error))}))"

    name, text = f"gpugnok_csv_{secrets.token_hex(4)}", connection.sqltype("VARCHAR")
    connection.create_function(
        name, lambda *given: answer(*given), None, text, null_handling=FunctionNullHandling.SPECIAL
    )
    # To a macro, `delim = ';'` is a comparison, so options cannot be passed on.
    options = ", ".join(f"option{at} := NULL" for at in range(_MOST_OPTIONS))
    connection.execute(
        "CREATE OR REPLACE TEMP MACRO read_csv_auto"
        f" (path) AS TABLE (FROM query({name}(path, false))),"
        f" (path, filename BOOLEAN) AS TABLE (FROM query({name}(path, filename))),"
        f" (path, first_option, {options}) AS TABLE"
        " (FROM query(error('read_csv_auto takes no options here; call read_csv instead'"
        " || left(path::VARCHAR, 0))))"  # a constant error would be raised by this definition
    )
    return name


def with_own_reader(sql: str) -> str:
    """The statement with its calls of `read_csv_auto` turned to `read_csv`.

    A macro has no hidden columns, so a statement that asks CSV files for `filename` gets it as a
    true one. Only then do positions move.
    """
    if not re.search("(?i)read_csv_auto|filename", sql):
        return sql
    from duckdb import tokenize

    text = sql.encode(errors="surrogatepass")
    starts = [0, *(start for start, _ in tokenize(sql)), len(text)]
    tokens = [text[a:b].decode(errors="surrogatepass") for a, b in pairwise(starts)]
    words = [token.strip().strip('"').lower() for token in tokens] + [""]
    for at, pair in enumerate(pairwise(words)):
        if pair[0] == "read_csv_auto" and pair[1].startswith("("):
            tokens[at] = tokens[at].lower().replace("read_csv_auto", "read_csv     ")
    if at := _asked_for_filename(words):
        tokens[at] = _CSV_PATH.sub(r"read_csv_auto(\g<0>, filename := true)", tokens[at], 1)
        if words[at - 4 : at - 1] == ["*", ",", "filename"]:  # the star now has it
            tokens[at - 3 : at - 1] = " ", " "
    return "".join(tokens)


def _asked_for_filename(words: list[str]) -> int:
    """Where a query's only table is, if it is CSV and nothing else gives `filename`; else 0."""
    tables = [at for at, w in enumerate(words, 1) if w in ("from", "join") and words[at] != "("]
    if len(tables) != 1 or not _CSV_PATH.match(words[at := tables[0]]):
        return 0
    pairs = list(pairwise(dropwhile(lambda word: word not in ("select", "from"), words)))
    stem = Path(words[at].strip("'")).name.partition(".")[0]  # a call would lose that name
    alone = "," not in takewhile(lambda word: word not in _CLAUSES, words[at:])
    asked = any(word == "filename" for _, word in pairs) and words[1] != "copy"
    return at if asked and alone and not {("as", "filename"), (stem, ".")} & set(pairs) else 0
