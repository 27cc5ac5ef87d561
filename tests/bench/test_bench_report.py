"""The benchmark's chart and sweep. The times here are made up, to test what is drawn from them."""

import json
from dataclasses import asdict, replace
from importlib import import_module
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from bench import comparisons, machine, runner, workloads
from bench.__main__ import app
from bench.results import CaseResult, Entry
from bench.setting import Setting
from bench.spec import CPU, CUML, ONE_THREAD, RESIDENT, SKLEARN, TRANSFER, Workload
from bench.workloads import sweep

pytest.importorskip("matplotlib")
chart = import_module("bench.chart")

pytestmark = pytest.mark.host_only


def case(name, times, rows=1, sweep=None):
    entries = [
        Entry(
            contender,
            "ours" if contender.startswith("gpugnok") else "peer",
            "device" if contender in (TRANSFER, RESIDENT, CUML) else "host",
            *(("ok", None) if seconds else ("disagrees", "another answer")),
            median_seconds=seconds,
            speed_ratio=seconds and 1 / seconds,
        )
        for contender, seconds in times.items()
    ]
    return CaseResult("w", name, "", rows, 1, 4, None, {}, None, entries, sweep)


def swept(*device_seconds):
    """The CPU takes a second at each of 10, 100, 1,000… rows."""
    return [
        case(f"n{at}", {CPU: 1.0, TRANSFER: seconds}, 10**at, "a job")
        for at, seconds in enumerate(device_seconds, 1)
    ]


CASES = [
    case("a", {CPU: 2.0, SKLEARN: 9.0, "wrong": None, TRANSFER: 4.0, RESIDENT: 0.1, CUML: 0.3}),
    case("b", {CPU: 1.0, ONE_THREAD: 4.0, "<$x$ & co>": 3.0}),
    case("c", {CPU: None, SKLEARN: 1.0, RESIDENT: 1.0}),
    *swept(3.0, 1.5, 0.5),
]


def results(cases=CASES, **changes):
    kind = {"schema": 1, "complete": True, "quick": False, "emulated": False, "cautions": []}
    where = {"began": "2026-01-02T03:04", "machine": machine.describe(Setting.choose("cpu", True))}
    return kind | where | {"cases": [asdict(each) for each in cases]} | changes


def words(svg):
    return " ".join(" ".join(ElementTree.fromstring(svg).itertext()).split())


def bench(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_each_bar_runs_from_equal_speed_to_its_ratio_on_equal_terms():
    devices, peers, curves = chart.draw(results()).axes

    def bars(axes):
        assert {bar.get_x() for bar in axes.patches} == {1}
        labels = [label.get_text() for label in axes.get_yticklabels()]
        return dict(zip(labels, (1 + bar.get_width() for bar in axes.patches), strict=True))

    assert bars(devices) == pytest.approx({f"w/a: {TRANSFER}": 0.5, f"w/a: {RESIDENT}": 20})
    assert bars(peers) == pytest.approx(
        {
            f"w/a: {SKLEARN}": 4.5,
            f"w/a: {CUML} ({RESIDENT})": 3,
            f"w/b: <$x$ & co> ({ONE_THREAD})": 0.75,
        }
    )
    assert {line.get_label(): line.get_xydata().tolist() for line in curves.lines} == {
        CPU: [[10, 1], [100, 1], [1000, 1]],
        TRANSFER: [[10, 3], [100, 1.5], [1000, 0.5]],
    }


@pytest.mark.parametrize(
    ("seconds", "first", "finding"),
    [
        ((3, 1.5, 0.5, 0.1), 1000, "starts to win between 100 and 1,000 rows"),
        ((0.9, 1.0, 0.5), 1000, "starts to win between 100 and 1,000 rows"),
        ((3, None, 0.5), 1000, "starts to win between 10 and 1,000 rows"),
        ((0.5, 0.4), 10, "the GPU wins from 10 rows, the fewest"),
        ((3, 0.9, 2), None, "the CPU wins at 1,000 rows, the most"),
        ((None,), None, "not measured (another answer)"),
    ],
)
def test_the_device_wins_from_where_it_never_loses_again(seconds, first, finding):
    (found,) = comparisons.sweeps(swept(*seconds)[::-1])
    assert found.wins_from == first and finding in found.finding


def test_a_run_prints_saves_and_draws_its_sweep_and_its_file_draws_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "run", lambda *_: iter(CASES[1:2] + swept(3.0, 1.5, 0.5)))
    saved, first, second = (tmp_path / name for name in ("out.json", "a.svg", "b.svg"))
    done = bench("sweep", "--device", "cpu", "--quick", "--json", saved, "--chart", first)
    assert done.exit_code == 0, done.output
    assert "between 100 and 1,000 rows" in done.output and "2.00 ×" in done.output
    assert json.loads(saved.read_text())["sweeps"][0]["wins_from"] == 1000
    for text in ("between 100 and 1,000 rows", "<$x$ & co>", "0.75 ×", "A quick run", "threads"):
        assert text in words(first.read_text())
    assert bench("--from", saved, "--chart", second).exit_code == 0
    assert second.read_text() == first.read_text()


@pytest.mark.parametrize(
    ("device", "reason"),
    [("cpu", "--device cpu was given"), ("emulated", "an emulated run shows no speed")],
)
def test_without_a_gpu_the_sweep_and_the_chart_say_so(device, reason, tmp_path):
    done = bench("sweep", "--device", device, "--chart", tmp_path / "a.svg")
    assert done.exit_code == 0, done.output
    assert done.output.count(f"not measured ({reason})") == 2
    drawn = words((tmp_path / "a.svg").read_text())
    assert drawn.count(f"not measured ({reason})") >= 3 and "×" not in drawn


def test_the_sweep_grows_as_far_as_the_card_allows_and_its_least_fit_does_not_settle(monkeypatch):
    monkeypatch.setattr(Setting, "emulated", False)
    setting = Setting.choose("emulated", quick=False)
    monkeypatch.setattr(setting.devices[0], "free_bytes", lambda: 4 * 128 * 50_000)
    cases = list(sweep.WORKLOAD.cases(setting))
    assert [each.rows.count for each in cases] == [3000, 10_000, 30_000] * 2
    on_cpu = [replace(each, contenders=each.contenders[:1]) for each in cases]
    for found in runner.run("sweep", Workload(lambda _: iter(on_cpu)), setting):
        assert list(found.times) == [CPU]


def test_a_run_that_was_cut_short_says_so():
    assert "cut short" in words(chart.as_svg(results([], complete=False)))


@pytest.mark.parametrize(
    "arguments",
    [
        "--chart a.png",
        "--chart no/a.svg",
        "--chart old.svg --json old.svg",
        "--chart old.svg kmeens",
        "--from good.json",
        "--from good.json --chart old.svg kmeans",
        "--from absent.json --chart old.svg",
        "--from old.svg --chart new.svg",
        "--from other.json --chart old.svg",
    ],
)
def test_bad_arguments_are_refused_before_any_work_or_writing(arguments, tmp_path, monkeypatch):
    monkeypatch.setattr(workloads, "load", None)
    monkeypatch.chdir(tmp_path)
    files = {"old.svg": "<svg/>", "good.json": json.dumps(results()), "other.json": "[1]"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert bench(*arguments.split()).exit_code == 2
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files
