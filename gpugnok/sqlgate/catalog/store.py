"""Stored models and their training runs, in a SQLite file beside the database.

A process that has a DuckDB file open locks all others out of it. SQLite in WAL mode does not, so
models can be listed while another process trains.
"""

import hashlib
import json
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gpugnok.errors import InputError, StatementWarning, warn
from gpugnok.locks import enter_wal_mode
from gpugnok.sqlgate.catalog.definition import Definition
from gpugnok.sqlgate.parse.lexer import fold
from gpugnok.sqlgate.parse.positions import suggestion

SUFFIX = ".models"
SCHEMA_VERSION = 1
APPLICATION_ID = int.from_bytes(b"gnok")
BUSY_SECONDS = 30.0

# Only a version's name can change, and its id is never used again, so an id is a safe cache key.
# `definition` and `facts` are JSON, whose unknown keys readers skip: a new fact needs no new schema
# version.
_SCHEMA = (
    """CREATE TABLE versions (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        model_key TEXT NOT NULL,
        version INTEGER NOT NULL,
        definition TEXT NOT NULL,
        sha256 TEXT NOT NULL,
        model_file BLOB NOT NULL,
        UNIQUE (model_key, version)
    )""",
    """CREATE TABLE models (
        model_key TEXT PRIMARY KEY,
        current_id INTEGER NOT NULL REFERENCES versions (id)
    )""",
    """CREATE TABLE runs (
        run_id TEXT PRIMARY KEY,
        model_key TEXT NOT NULL,
        status TEXT NOT NULL,
        facts TEXT NOT NULL
    )""",
    "CREATE INDEX runs_by_status ON runs (status)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {SCHEMA_VERSION}",
)
_CURRENT = "SELECT id, version, definition FROM models JOIN versions ON id = current_id"


@dataclass(frozen=True)
class Version:
    id: int
    number: int
    definition: Definition


class Catalog:
    """Safe to share between threads. No file is made until a model is trained or imported."""

    def __init__(self, database: Path | None) -> None:
        self.path = database and database.with_name(database.name + SUFFIX)
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            if self._connection is not None:
                self._connection.close()
                self._connection = None

    def current_ids(self, keys: Iterable[str]) -> dict[str, int]:
        """For those of these folded names that are models, the id of the version in use."""
        query = "SELECT model_key, current_id FROM json_each(?) JOIN models ON model_key = value"
        return dict(self.read(query, json.dumps(list(keys))))

    def names(self) -> list[str]:
        return [key for (key,) in self.read("SELECT model_key FROM models")]

    def current(self) -> list[Version]:
        return [self._version(*row) for row in self.read(f"{_CURRENT} ORDER BY models.model_key")]

    def find(self, name: str) -> Version | None:
        rows = self.read(f"{_CURRENT} WHERE models.model_key = ?", fold(name))
        return self._version(*rows[0]) if rows else None

    def require(self, name: str) -> Version:
        version = self.find(name)
        if version is None:
            hint = suggestion(fold(name), self.names())
            raise InputError(f"there is no model {name!r}{hint}; SHOW MODELS lists them")
        return version

    def version(self, name: str, number: Any) -> Version:
        """Any version of a model, in use or not."""
        if number not in (known := self.numbers(name)) or isinstance(number, bool):
            shown, listed = "NULL" if number is None else repr(number), ", ".join(map(str, known))
            raise InputError(f"model {name!r} has no version {shown}; its versions are {listed}")
        query = "SELECT id, version, definition FROM versions WHERE model_key = ? AND version = ?"
        for row in self.read(query, fold(name), int(number)):
            return self._version(*row)
        raise InputError(f"model {name!r} was dropped while it was in use")

    def versions(self, name: str) -> list[Version]:
        return [self.version(name, number) for number in self.numbers(name)]

    def numbers(self, name: str) -> list[int]:
        """Of all the versions of a model."""
        query = "SELECT version FROM versions WHERE model_key = ? ORDER BY version"
        return [number for (number,) in self.read(query, fold(name))]

    def model_file(self, version: Version) -> bytes:
        name = version.definition.name
        rows = self.read("SELECT sha256, model_file FROM versions WHERE id = ?", version.id)
        if not rows:
            raise InputError(f"model {name!r} was dropped while it was in use")
        digest, content = rows[0]
        if not isinstance(content, bytes) or hashlib.sha256(content).hexdigest() != digest:
            raise InputError(f"model {name!r} is damaged in {self.path}; train it again")
        return content

    def add(
        self,
        definition: Definition,
        model_file: bytes,
        *,
        replace: bool,
        also: Callable[[sqlite3.Connection, int], None] | None = None,
    ) -> Version | None:
        """Store a new version and put it in use. None if the name is taken and not `replace`.

        `also` is given the version's number inside the transaction, which it may abort.
        """
        key = fold(definition.name)
        content = json.dumps(asdict(definition)), hashlib.sha256(model_file).hexdigest(), model_file
        with self.writing() as connection:
            (latest,) = connection.execute(
                "SELECT max(version) FROM versions WHERE model_key = ?", (key,)
            ).fetchone()
            if latest is not None and not replace:
                return None
            number = (latest or 0) + 1
            (version_id,) = connection.execute(
                "INSERT INTO versions (model_key, version, definition, sha256, model_file)"
                " VALUES (?, ?, ?, ?, ?) RETURNING id",
                (key, number, *content),
            ).fetchone()
            connection.execute("REPLACE INTO models VALUES (?, ?)", (key, version_id))
            if also is not None:
                also(connection, number)
        return Version(version_id, number, definition)

    def restore(self, name: str, number: int) -> Version:
        """Put another version in use. None is deleted."""
        version = self.version(name, number)
        with self.writing() as connection:
            replace = "REPLACE INTO models SELECT model_key, id FROM versions WHERE id = ?"
            connection.execute(replace, (version.id,))
        return version

    def rename(self, name: str, other: str) -> None:
        """With all its versions. Its past runs keep the name under which they ran."""
        keys = fold(other), fold(name)
        with self.writing() as connection:
            taken = "SELECT 1 FROM models WHERE model_key = ? AND model_key <> ?"
            if connection.execute(taken, keys).fetchall():
                raise InputError(f"model {other!r} exists; drop it first, or choose another name")
            connection.execute("UPDATE models SET model_key = ? WHERE model_key = ?", keys)
            rows = "SELECT id, definition FROM versions WHERE model_key = ?"
            for version_id, text in connection.execute(rows, keys[1:]).fetchall():
                connection.execute(
                    "UPDATE versions SET model_key = ?, definition = ? WHERE id = ?",
                    (keys[0], json.dumps(json.loads(text) | {"name": other}), version_id),
                )

    def copy_to(self, path: Path) -> None:
        """In place of any file there. Without models, no file is left."""
        path.unlink(missing_ok=True)
        if self.names() and path.parent.is_dir():
            self.read("VACUUM INTO ?", str(path))
        elif self.names():
            warn(
                "the models were left out: they are exported only to a local folder",
                StatementWarning,
            )

    def drop(self, name: str) -> None:
        with self.writing() as connection:
            connection.execute("DELETE FROM models WHERE model_key = ?", (fold(name),))
            connection.execute("DELETE FROM versions WHERE model_key = ?", (fold(name),))

    def _version(self, version_id: int, number: int, text: str) -> Version:
        try:
            definition = Definition.restored(json.loads(text))
        except (ValueError, KeyError, TypeError):
            raise self._damaged("a model's entry cannot be read") from None
        return Version(version_id, number, definition)

    def read(self, query: str, *parameters: object) -> list[Any]:
        if self._connection is None and not (self.path and self.path.exists()):
            return []
        with self._connected() as connection:
            if not self._has_schema(connection):
                return []
            return connection.execute(query, parameters).fetchall()

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        with self._connected() as connection:
            if not self._has_schema(connection):
                enter_wal_mode(connection, BUSY_SECONDS)
            with connection:  # commits, or rolls back on any exception
                connection.execute("BEGIN IMMEDIATE")
                if not self._has_schema(connection):  # another process may have been first
                    for statement in _SCHEMA:
                        connection.execute(statement)
                yield connection

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                if self._connection is None:
                    self._connection = sqlite3.connect(
                        self.path or ":memory:",
                        timeout=BUSY_SECONDS,
                        isolation_level=None,
                        check_same_thread=False,
                    )
                yield self._connection
            except sqlite3.OperationalError as error:
                raise InputError(f"cannot use the model catalog {self.path}: {error}") from None
            except sqlite3.DatabaseError as error:
                raise self._damaged(str(error)) from None

    def _has_schema(self, connection: sqlite3.Connection) -> bool:
        """False for an empty file. Refuses what is not ours to read, before any write."""
        application, version, tables = connection.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if (application, version, tables) == (0, 0, 0):
            return False
        if application != APPLICATION_ID:
            raise self._damaged("another program wrote it")
        if version > SCHEMA_VERSION:
            raise InputError(
                f"the model catalog {self.path} has schema version {version}, and this gpugnok"
                f" reads up to {SCHEMA_VERSION}; upgrade gpugnok"
            )
        return True

    def _damaged(self, cause: str) -> InputError:
        return InputError(
            f"{self.path} is not a usable model catalog ({cause}); restore it from a backup,"
            " or move it away to start with no models"
        )
