"""The catalog keeps what it was given, and never writes to a file that it cannot read."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from gpugnok.errors import InputError
from gpugnok.sqlgate.catalog.store import Catalog, Definition

ENTRY = Definition("Mine", "kmeans", "clustering", "now", {"x": "DOUBLE"}, ["x"], "INTEGER", {})


@pytest.fixture
def catalog(tmp_path):
    with closing(Catalog(tmp_path / "data.duckdb")) as catalog:
        yield catalog


@pytest.fixture
def stored(catalog, tmp_path):
    """The path of a closed catalog that holds one model."""
    catalog.add(ENTRY, b"first", replace=False)
    catalog.close()
    return tmp_path / "data.duckdb.models"


def alter(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def test_reading_makes_no_file(catalog, tmp_path):
    assert catalog.current() == []
    assert catalog.find("mine") is None
    assert list(tmp_path.iterdir()) == []


def test_each_replace_is_a_new_version_and_the_old_one_is_kept(catalog, stored):
    first = catalog.require("MINE")
    assert catalog.add(ENTRY, b"refused", replace=False) is None
    second = catalog.add(ENTRY, b"second", replace=True)
    assert (first.number, first.definition, second.number) == (1, ENTRY, 2)
    assert catalog.current() == [second]
    assert [catalog.model_file(version) for version in (first, second)] == [b"first", b"second"]
    assert alter(stored, "PRAGMA journal_mode") == [("wal",)]


def test_an_id_is_not_used_again_after_a_drop(catalog, stored):
    first = catalog.require("mine")
    catalog.drop("mine")
    again = catalog.add(ENTRY, b"again", replace=False)
    assert again.number == 1
    with pytest.raises(InputError, match="was dropped"):
        catalog.model_file(first)


def test_a_write_that_fails_half_way_leaves_no_trace(catalog, stored):
    alter(stored, "CREATE TRIGGER full BEFORE INSERT ON models BEGIN SELECT RAISE(FAIL, 'x'); END")
    with pytest.raises(InputError):
        catalog.add(ENTRY, b"second", replace=True)
    assert alter(stored, "SELECT model_file FROM versions") == [(b"first",)]
    assert catalog.require("mine").number == 1


def test_writers_that_race_each_get_their_own_version(tmp_path):
    def add(_):
        with closing(Catalog(tmp_path / "data.duckdb")) as catalog:
            return catalog.add(ENTRY, b"bytes", replace=True).number

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(add, range(16))) == list(range(1, 17))


def test_facts_that_a_later_release_adds_are_skipped(catalog, stored):
    alter(stored, "UPDATE versions SET definition = json_set(definition, '$.later', 1)")
    assert catalog.require("mine").definition == ENTRY


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: alter(path, "PRAGMA user_version = 2"), "version 2.*upgrade gpugnok"),
        (lambda path: alter(path, "PRAGMA application_id = 0"), "another program"),
        (lambda path: path.write_bytes(b"not SQLite " * 500), "not a usable model catalog"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "not a usable model catalog"),
    ],
)
def test_a_newer_or_damaged_catalog_is_refused_and_left_alone(catalog, stored, damage, cause):
    damage(stored)
    before = stored.read_bytes()
    for action in (
        catalog.current,
        lambda: catalog.add(ENTRY, b"second", replace=True),
        lambda: catalog.drop("mine"),
    ):
        with pytest.raises(InputError, match=cause):
            action()
    catalog.close()
    assert stored.read_bytes() == before


def test_altered_model_bytes_are_refused(catalog, stored):
    alter(stored, "UPDATE versions SET model_file = CAST('firsT' AS BLOB)")
    with pytest.raises(InputError, match="'Mine' is damaged"):
        catalog.model_file(catalog.require("mine"))
