"""Dot commands, tables on a terminal, completion and hints."""

import io
import re
from contextlib import closing

import pyarrow as pa
import pytest

from gpugnok.cli import run
from gpugnok.sqlgate.session import Session
from gpugnok.sqlgate.shell.output import write_table
from gpugnok.sqlgate.shell.repl import completions
from tests.support.sql_gate import column, connect, refusal

pytest.importorskip("duckdb")
CREATE = "CREATE MODEL stored TYPE 'kmeans' OPTIONS (k = 2) AS FROM range(9);"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def on_terminal(table, width, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setenv("TERM", "xterm")
    write_table(table, screen := Terminal())
    return re.sub(r"\x1b\[[0-9;]*m", "", screen.getvalue()).splitlines()


def test_dot_commands_run_between_statements(tmp_path, capsys):
    (path := tmp_path / "a script.sql").write_text(f"CREATE TABLE kept (a INT);\n{CREATE}")
    script = (
        f".mode json\n.read '{path}'\n.mode CSV\n.tables\n.models\n.timer on\n"
        "SELECT 'a\n.help' AS t, main\n.upper('b') AS u;\n.timer off;\nSELECT 1;\n.help"
    )
    assert run(["sql", "--device", "cpu", "-c", script]) == 0
    out, err = capsys.readouterr()
    assert out.startswith('{"model": "stored"')
    assert "name\nkept\nmodel,version" in out and 't,u\n"a\n.help",B\n' in out
    assert out.count(".read FILE") == 1
    assert re.fullmatch(r"\d+\.\d{3} s\n", err)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (".table", "did you mean '.tables'"),
        (".mode box", "write .mode table|csv|json"),
        (".read", "write .read FILE"),
        (".read absent.sql", "absent.sql: No such file"),
        (".read script.sql", "script.sql reads itself"),
        ("SELECT 1;\n.mode csv\n\nSELECT nope", "line 4, column 8"),
    ],
)
def test_a_mistake_in_a_script_is_named(tmp_path, monkeypatch, capsys, script, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "script.sql").write_text(script)
    assert run(["sql", "-f", "script.sql"]) == 1
    assert cause in capsys.readouterr().err


def test_the_header_has_the_types(capsys):
    run(["sql", "-c", "SELECT 1 a, 'x' a, 0.5, [1] l, {'k': 1} s, now() t, today() d LIMIT 0"])
    types = capsys.readouterr().out.splitlines()[1].split()
    assert types == ["integer", "varchar", "decimal", "integer[]", "struct", "timestamptz", "date"]


@pytest.mark.parametrize("width", [30, 61, 80, 133])
def test_a_wide_table_drops_its_middle_and_wraps_no_number(monkeypatch, width):
    table = pa.table({f"c{at}": [123456789000 + at] * 2 for at in range(20)})
    names, _, _, first, second, *note = on_terminal(table, width, monkeypatch)
    shown = [name for name in names.split() if name != "…"]
    assert shown[0] == "c0" and (len(shown) == 1 or shown[-1] == "c19")
    assert first == second and width - 15 < len(first) <= width
    assert [cell for cell in first.split() if cell != "…"] == [str(table[n][0]) for n in shown]
    assert f"20 columns, {len(shown)} shown" in note[0]


def test_long_text_wraps_beside_whole_numbers(monkeypatch):
    table = pa.table({"n": [123456789012] * 2, "t": ["word " * 40] * 2, "m": [0.25] * 2})
    text = "\n".join(on_terminal(table, 60, monkeypatch))
    assert (text.count("123456789012"), text.count("word"), text.count("0.25")) == (2, 80, 2)


def test_functions_and_commands_are_completed():
    with closing(Session(None, "cpu")) as session:
        list(session.run(f"{CREATE} CREATE MACRO my_own(a) AS a"))
        for before, word, expected in [
            ("SELECT ", "regexp_repl", ["regexp_replace("]),
            ("SELECT ", "my_o", ["my_own("]),
            ("FROM ", "roc", ["roc_curve("]),
            ("FROM ", "gpugnok", []),
            ("FROM explain_predict('", "s", ["stored"]),
            ("", ".mo", [".mode", ".models"]),
            (".mode ", "j", ["json"]),
        ]:
            assert completions(session, before, word) == expected


def test_bigquerys_spelling_gets_ours_unless_it_is_the_users_own():
    with connect() as gate:
        for marked, ours in [
            ("SELECT * FROM ^ML.PREDICT(MODEL `d.m`, TABLE t)", "predict('name', rows)"),
            ("CREATE TABLE u AS FROM ^ml.evaluate(MODEL m)", "evaluate('name' [, rows])"),
            ("FROM ^ML.CENTROIDS('m')", "weights('name')"),
        ]:
            assert f"here it is {ours}" in refusal(gate, marked)
        assert column(
            gate, "CREATE SCHEMA ml; CREATE MACRO ml.predict(a) AS a; SELECT ml.predict(3)"
        ) == [3]
