"""What the tests of the SQL gate share."""

import signal
import subprocess
import sys

import pytest

import gpugnok as gg

COMMAND = [sys.executable, "-m", "gpugnok"]


def connect(database=None, device="cpu", **frames):
    pytest.importorskip("duckdb")
    gate = gg.connect(database, device=device)
    gate.sql("SET autoinstall_known_extensions = false")
    for name, frame in frames.items():
        gate.register(name, frame)
    return gate


def column(gate, query):
    return gate.sql(query).column(0).to_pylist()


def row(gate, query):
    (only,) = gate.sql(query).to_pylist()
    return only


def metrics(gate, arguments, which="value"):
    table = gate.sql(f"FROM evaluate({arguments})")
    return dict(zip(table["metric"].to_pylist(), table[which].to_pylist(), strict=True))


def refusal(gate, marked):
    """The cause for which a one-line script fails. It must be placed at the `^`."""
    with pytest.raises(gg.InputError) as caught:
        gate.sql(marked.replace("^", ""))
    place, cause = str(caught.value).split(": ", 1)
    assert place == f"line 1, column {marked.index('^') + 1}", cause
    return cause


def start(*arguments, **streams):
    """The command, as a terminal starts it. A background job would pass on an ignored SIGINT."""
    return subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams,
    )
