"""The `gpugnok` command, run as users run it."""

import json
import os
import select
import signal
import subprocess
import sys

import pytest

import gpugnok as gg
from gpugnok.cli import run
from tests.support.sql_gate import COMMAND, start

pytest.importorskip("duckdb")

CREATE = (
    "CREATE OR REPLACE MODEL m TYPE 'kmeans' OPTIONS (k = 2, init = [[0], [9]])"
    " AS SELECT range AS x FROM range(10)"
)


def gpugnok(*arguments, stdin="", command=COMMAND):
    return subprocess.run(
        [*command, *map(str, arguments)], input=stdin, capture_output=True, text=True, timeout=300
    )


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    path = tmp_path_factory.mktemp("cli") / "data.duckdb"
    with gg.connect(path, device="cpu") as gate:
        gate.sql(CREATE)
    return path


def test_version():
    assert gpugnok("--version").stdout == f"gpugnok {gg.__version__}\n"


def test_a_later_process_calls_the_model(database):
    done = gpugnok("sql", database, "--format", "json", "-c", "SELECT m(unnest([1, 8])) AS c")
    assert (done.returncode, done.stdout, done.stderr) == (0, '{"c": 0}\n{"c": 1}\n', "")


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("SHOW MODELS; DESCRIBE MODEL m", {"duckdb", "numba", "sklearn", "pyarrow", "numpy"}),
        ("SELECT 'm'", {"numba", "sklearn"}),
    ],
)
def test_a_statement_imports_only_what_it_needs(database, statement, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "gpugnok"]
    done = gpugnok("sql", database, "-c", statement, command=command)
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "sqlite3" in imported
    assert not imported & unwanted


def test_models_are_listed_while_another_process_holds_the_database(database):
    with gg.connect(database) as gate:
        gate.sql("SELECT 1")
        done = gpugnok("sql", database, "--format", "json", "-c", "SHOW MODELS; DROP TABLE t")
    assert json.loads(done.stdout)["model"] == "m"
    assert done.returncode == 1
    assert "lock" in done.stderr


def test_a_forgotten_connection_frees_the_database(database):
    gg.connect(database).sql("SELECT m(1)")
    assert gpugnok("sql", database, "-c", "CHECKPOINT").returncode == 0


def test_standard_input_prints_rows_but_no_statuses_and_stops_at_an_error():
    script = "CREATE TABLE t AS SELECT 7 AS Count;\nFROM t;\nSELECT '[/x]', nope;\nSELECT 8;"
    done = gpugnok("sql", "--format", "csv", stdin=script)
    assert (done.returncode, done.stdout) == (1, "Count\n7\n")
    assert done.stderr.startswith("error: line 3, column 16: ")
    assert "    SELECT '[/x]', nope;\n" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_script_saved_on_windows_runs(tmp_path, encoding, capsys):
    (tmp_path / "a.sql").write_bytes("-- é\r\nSELECT 'é' AS a;\r\n".encode(encoding))
    run(["sql", "--format", "csv", "-f", str(tmp_path / "a.sql")])
    assert capsys.readouterr().out == "a\né\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-f", "absent.sql"], "error: absent.sql: No such file"),
        (["-f", "latin.sql"], "error: line 2 of latin.sql is not UTF-8"),
        (["latin.sql"], "run it with -f"),
        (["-c", "SELECT 1", "-c", "SELECT 2"], "give one"),
        (["-c", "SELECT 1", "--device", "gpu0"], "gpu0"),
    ],
)
def test_bad_arguments_end_without_a_traceback(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "latin.sql").write_bytes("\nSELECT 'é'".encode("latin-1"))
    done = gpugnok("sql", *arguments)
    assert done.returncode != 0
    assert cause in done.stderr
    assert "Traceback" not in done.stderr + done.stdout


def test_a_warning_is_one_line_on_standard_error():
    create = "CREATE MODEL m TYPE 'kmeans' OPTIONS (k = 3) AS SELECT range % 2 FROM range(9)"
    done = gpugnok("sql", "--device", "cpu", "--format", "json", "-c", create)
    assert json.loads(done.stdout)["rows"] == 9
    (line,) = done.stderr.splitlines()
    assert line.startswith("warning: ")


def test_ctrl_c_ends_a_long_query_cleanly():
    script = "SELECT 1; SELECT sum(range) FROM range(100_000_000_000)"
    with start("sql", "--format", "json", "-c", script) as process:
        try:
            process.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.3)
            process.send_signal(signal.SIGINT)
            assert process.wait(10) == 130
            assert process.stderr.read() == "interrupted\n"
        finally:
            process.kill()


def test_a_long_result_is_printed_in_parts_under_one_header(capsys):
    script = "FROM range(70_000); SELECT 1 AS a WHERE false"
    run(["sql", "--format", "csv", "-c", f"-- a comment\n{script}"])
    assert capsys.readouterr().out.split() == ["range", *map(str, range(70_000)), "a"]


def test_a_closed_pipe_is_not_an_error_to_report():
    with start("sql", "--format", "csv", "-c", "FROM range(1_000_000_000_000)") as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == ""


def test_the_shell_joins_lines_outlives_an_error_and_keeps_a_history(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    keyboard, terminal = pytest.importorskip("pty").openpty()
    with start("sql", "--format", "csv", stdin=terminal) as process:
        try:
            os.write(keyboard, b"SELECT nope;\nSELECT 'a;\nb'\nAS t;\n\x04")
            results, messages = process.communicate(timeout=60)
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
    assert (process.returncode, results) == (0, 't\n"a;\nb"\n')
    assert "error: line 1, column 8" in messages
    assert (tmp_path / "gpugnok" / "history").read_text().count("\n") == 2


def test_the_shell_warns_again_of_a_statement_that_is_repeated(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    create = (
        "CREATE MODEL m TYPE 'kmeans' OPTIONS (k = 2) AS SELECT 'ab'[range % 2 + 1] FROM range(9)"
    )
    keyboard, terminal = pytest.importorskip("pty").openpty()
    with start("sql", "--device", "cpu", stdin=terminal) as process:
        try:
            os.write(keyboard, f"{create};\n".encode() + b"SELECT m('z'), m('z');\n" * 3 + b"\x04")
            _, messages = process.communicate(timeout=300)
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
    assert messages.count("warning: ") == messages.count("such as 'z'") == 3


def test_the_shell_completes_words_recalls_statements_and_draws_a_bar(tmp_path, monkeypatch):
    pytest.importorskip("readline")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("TERM", "xterm")
    (tmp_path / "gpugnok").mkdir()
    (tmp_path / "gpugnok" / "history").write_text("SELECT 1111\x1e* 3;\n")
    keyboard, terminal = pytest.importorskip("pty").openpty()

    def screen_until(text):
        screen = b""
        while text not in screen:
            assert select.select([keyboard], [], [], 60)[0], screen
            screen += os.read(keyboard, 4096)
        return screen

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with start("sql", "--format", "csv", "--device", "cpu", **streams) as process:
        try:
            screen_until(b"gpugnok> ")
            os.write(keyboard, b"\x1b[A\n")
            assert b"3333" in screen_until(b"gpugnok> ")
            os.write(
                keyboard, b"CREA\t MODEL m TYPE 'kme\t OPTIONS (n_cl\t = 2) AS FROM range(9);\n"
            )
            assert b"loss " in screen_until(b"m,1,kmeans")
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)


@pytest.mark.parametrize(("healthy", "status"), [(True, 0), (False, 1)])
def test_doctor_exits_with_its_verdict(monkeypatch, healthy, status):
    monkeypatch.setattr("gpugnok.doctor.run", lambda console: healthy)
    assert run(["doctor"]) == status
