"""Results as tables, CSV and JSON."""

import csv
import io
import json
from decimal import Decimal

import pyarrow as pa
import pytest

from gpugnok.sqlgate.shell.output import write_csv, write_json, write_table


def written(write, table):
    stream = io.StringIO()
    write(table, stream)
    return stream.getvalue()


def test_csv_keeps_text_from_running_as_a_formula():
    formulas = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", " =1"]
    harmless = ["-5", 'say "hi", twice', "a\nb", "x;=1", "雲"]
    table = pa.table({"=name": formulas + harmless, "n": [-1.5] * 11})
    text = written(write_csv, table)
    expected = ["'" + formula for formula in formulas] + harmless
    assert list(csv.reader(io.StringIO(text))) == [
        ["'=name", "n"],
        *([cell, "-1.5"] for cell in expected),
    ]
    assert '"x;=1"' in text


def test_csv_tells_null_from_empty_text():
    table = pa.table({"a": [None, ""], "b": [True, None], "c": pa.array([0.1, 2], pa.float32())})
    assert written(write_csv, table) == 'a,b,c\n,true,0.1\n"",,2.0\n'


def test_json_is_valid_and_loses_no_digit_or_column():
    exact = Decimal("12345678901234567890.123")
    table = pa.table([[float("nan")], [exact], ["=1"], [None]], names=["a", "a", "a_1", "b"])
    row = json.loads(written(write_json, table), parse_float=Decimal)
    assert row == {"a": "NaN", "a_2": exact, "a_1": "=1", "b": None}


def test_other_types_are_spelt_as_in_duckdb():
    duckdb = pytest.importorskip("duckdb")
    table = duckdb.sql(
        "SELECT 'infinity'::DATE d, INTERVAL 14 MONTH i, [1, NULL] l, {'k': DATE '2024-01-02'} s"
    ).to_arrow_table()
    assert json.loads(written(write_json, table)) == {
        "d": "infinity",
        "i": "1 year 2 months",
        "l": [1, None],
        "s": {"k": "2024-01-02"},
    }


def test_a_table_shows_markup_and_escapes_as_text():
    text = written(write_table, pa.table({"[red]a[/]": ["[/bold] :smile: \x1b[2J" + "x" * 200]}))
    assert "[red]a[/]" in text
    assert r"[/bold] :smile: \x1b[2J" + "x" * 200 in text


def test_a_long_table_says_that_it_is_cut():
    text = written(write_table, pa.table({"n": range(1000, 3000)}))
    assert "1049" in text and "1050" not in text and "2999" in text
    assert "2,000 rows, 100 shown" in text
