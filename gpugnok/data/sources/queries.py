"""Running one SQL query, on a connection of the user's or of our own."""

from contextlib import closing

import duckdb

from gpugnok.data.sources.csv_files import install, with_own_reader
from gpugnok.data.sources.duck import Connection, connect, result, translated
from gpugnok.data.sources.scan import Pieces
from gpugnok.data.sources.spool import Scratch
from gpugnok.errors import InputError


def check_query(sql: str) -> None:
    with translated():
        statements = duckdb.extract_statements(sql)
    if len(statements) != 1:
        raise InputError(f"one query is needed, but the text has {len(statements)} statements")
    # A PIVOT is MULTI: it first looks up the values that become its columns.
    if statements[0].type not in (duckdb.StatementType.SELECT, duckdb.StatementType.MULTI):
        raise InputError(f"a query such as SELECT … is needed, not {statements[0].type.name}")


def run(sql: str, database: Connection | str | None) -> Pieces:
    if isinstance(database, Connection):
        yield from result(database, sql)
        return
    scratch = Scratch()
    try:
        with closing(connect(scratch, database)) as connection:
            with translated():
                function = install(connection, scratch.path)
            try:
                yield from result(connection, with_own_reader(sql))
            finally:
                connection.remove_function(function)
    finally:
        scratch.remove()
