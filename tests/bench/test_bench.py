"""The benchmark's logic. Nothing here depends on how long anything takes."""

import ctypes
import io
import json
import mmap
import re
import sys
from dataclasses import replace
from functools import partial, partialmethod
from types import SimpleNamespace

import numpy as np
import pytest
from rich.console import Console
from sklearn.cluster import KMeans
from typer.testing import CliRunner

import gpugnok as gg
from bench import floors, memory, real_tables, runner, tables, tree_tables, workloads
from bench.__main__ import app
from bench.peers import arima as arima_peers
from bench.peers import kmeans as peers
from bench.results import CaseResult, Entry, NotMeasured, Results
from bench.rows import Rows
from bench.setting import NotRun, Setting, require
from bench.spec import (
    CPU,
    RESIDENT,
    SKLEARN,
    TRANSFER,
    Answer,
    Case,
    Clocked,
    Contender,
    Target,
    Workload,
)
from bench.targets import evaluate_target, evaluate_targets
from bench.workloads import kmeans
from gpugnok.kernels.runtime import nvrtc
from gpugnok.kernels.runtime.stream import Stream

HOST = Setting.choose("cpu", quick=True)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(runner, "_SETTLE_SECONDS", 0)


def toy(*contenders, name="toy"):
    """A case whose contenders each return an Answer."""
    return Case(name, "a toy", Rows(HOST, 10, 2), contenders, lambda a: a, {"x": 1e-3}, 5)


def giving(name, x=1.0, iterations=5, role="peer", **more):
    return Contender(name, role, "host", lambda: lambda: Answer({"x": x}, iterations), **more)


def raising(name, role, after=0):
    answers = [Answer({"x": 1.0}, 5)] * after
    return Contender(name, role, "host", lambda: answers.pop)


def entries(case, setting=HOST):
    (result,) = runner.run("test", Workload(lambda _: iter([case])), setting)
    return {entry.contender: entry for entry in result.entries}


@pytest.fixture
def command(monkeypatch, tmp_path):
    """Runs `python -m bench` on one case, and gives the outcome and the JSON."""

    def run(case):
        monkeypatch.setattr(workloads, "load", lambda _: Workload(lambda _: iter([case])))
        file = tmp_path / "results.json"
        done = CliRunner().invoke(app, ["kmeans", "--quick", "--device", "cpu", "--json", file])
        return done, json.loads(file.read_text())

    return run


def test_answers_are_checked_first_and_then_repeats_take_turns():
    calls = []

    def noting(name):
        def call():
            calls.append(name)
            return Answer({"x": 1.0}, 5)

        return Contender(name, "ours", "host", lambda: call)

    together = toy(noting("a"), noting("b")), toy(noting("c"), name="other")
    first, _ = runner.run("test", Workload(lambda _: iter([together])), HOST)
    assert "".join(calls) == "abc" + "abc" + "abc" + "cba" + "abc"  # check, memory, three rounds
    a, b = first.entries
    assert len(a.seconds) == 3 and a.median_seconds == sorted(a.seconds)[1]
    assert (a.speed_ratio, b.speed_ratio) == (1, a.median_seconds / b.median_seconds)
    assert a.gb_per_second == pytest.approx(5 * 80 / a.median_seconds / 1e9)


@pytest.mark.parametrize(
    "wrong", [{"x": 1.01}, {"x": np.nan}, {"x": np.inf}, {"x": [1.0, 1.0]}, {"iterations": 4}]
)
def test_a_wrong_answer_gets_no_time_and_fails_the_run(command, wrong):
    done, results = command(toy(giving("us", role="ours"), giving("bad", **wrong), giving("good")))
    assert done.exit_code == 1 and "bad disagrees" in done.output
    us, bad, good = results["cases"][0]["entries"]
    assert (bad["status"], bad["seconds"], bad["speed_ratio"]) == ("disagrees", [], None)
    assert us["status"] == good["status"] == "ok"


def test_a_reference_that_nobody_confirms_gets_no_time():
    found = entries(toy(giving("us", 2.0, role="ours"), giving("them")))
    assert [(e.status, e.median_seconds) for e in found.values()] == [("disagrees", None)] * 2


def test_slack_widens_one_contenders_tolerance():
    found = entries(toy(giving("us"), giving("coarse", 1.005, slack=10), giving("fine", 1.005)))
    assert [entry.status for entry in found.values()] == ["ok", "ok", "disagrees"]


@pytest.mark.parametrize("after", [0, 1, 3], ids=["checking", "weighing", "timing"])
@pytest.mark.parametrize(("role", "status"), [("peer", 0), ("ours", 1)])
def test_a_failure_stops_nobody_else_and_counts_only_if_ours(command, role, status, after):
    done, results = command(toy(raising("broken", role, after), giving("sound")))
    assert done.exit_code == status and "IndexError" in done.output
    broken, sound = results["cases"][0]["entries"]
    assert (broken["status"], broken["seconds"]) == ("failed", [])
    assert len(sound["seconds"]) == 3


def test_a_run_for_the_devices_keeps_one_check_on_the_cpu_and_times_a_slow_call_once(monkeypatch):
    monkeypatch.setattr(runner, "_DEVICES_ONLY_SECONDS", 5)
    setting = replace(HOST, devices=Setting.choose("emulated", True).devices, devices_only=True)
    monkeypatch.setattr(Setting, "repeats", 3)

    def taking(name, side, seconds):
        return Contender(name, "ours", side, lambda: lambda: Clocked(seconds))

    ours = [taking("cpu", "host", 6), taking("other", "host", 1), taking("gpu", "device", 1)]
    case = replace(toy(*ours, giving("peer")), answer=lambda _: Answer({"x": 1.0}, 5))
    found = entries(case, setting)
    assert [len(entry.seconds) for entry in found.values()] == [1, 0, 3, 0]
    assert found["gpu"].checked_against == "cpu" and found["cpu"].spread is None


@pytest.mark.parametrize(("free", "shared"), [(10**9, True), (1000, False)])
def test_a_run_for_the_devices_draws_rows_once_if_there_is_room(monkeypatch, free, shared):
    monkeypatch.setattr(memory, "available_bytes", lambda: free)
    setting = replace(HOST, devices_only=True)
    first, again = (Rows(setting, 100, 4).host for _ in range(2))
    assert (first is again) == shared
    np.testing.assert_array_equal(again, Rows(HOST, 100, 4).host)
    assert not np.array_equal(first, Rows(setting, 100, 4, kmeans.uneven_blobs).host)


def test_a_headline_run_judges_only_what_it_ran():
    setting = replace(HOST, quick=False, headline=True)
    targets = [
        Target("ran", "≥", 3, lambda r: r.speedup("fit", "us", "a")),
        Target("no such contender", "≥", 3, lambda r: r.speedup("fit", "us", "b")),
        Target("no such case", "≥", 3, lambda r: r.speedup("other", "us", "a")),
    ]
    (judged,) = evaluate_targets("test", targets, timed(us=1.0, a=4.0), setting)
    assert (judged.target, judged.verdict) == ("ran", "met")
    with pytest.raises(LookupError, match="b in fit"):
        list(evaluate_targets("test", targets, timed(us=1.0, a=4.0), HOST))


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"real": True}, ["fit-table"]),
        ({"patterns": ("fit*",)}, ["fit", "fit-table"]),
        ({"patterns": ("test/wide", "fit")}, ["fit", "wide"]),
        ({"patterns": ("other/*",)}, []),
    ],
)
def test_cases_are_chosen_by_name_and_by_table(choice, expected):
    table, case = real_tables.Table(HOST, 0, 0), partial(toy, giving("us"))
    cases = [
        (case(name="fit"), replace(case(name="fit-table"), rows=table)),
        replace(case(name="wide"), rows=replace(table, real=False)),
    ]
    found = runner.run("test", Workload(lambda _: iter(cases)), replace(HOST, **choice))
    assert [result.case for result in found] == expected


def test_a_pattern_that_matches_nothing_is_refused(monkeypatch):
    monkeypatch.setattr(workloads, "load", lambda _: Workload(lambda _: iter([toy()])))
    done = CliRunner().invoke(app, ["kmeans", "--device", "cpu", "--case", "tyo"])
    assert done.exit_code == 2 and "no case matches" in done.output


def test_a_real_run_times_a_slow_peer_once_and_compares_with_the_fastest():
    def taking(name, seconds, role="peer"):
        return Contender(name, role, "host", lambda: lambda: Clocked(seconds))

    case = toy(taking("us", 8, "ours"), taking("slow", 5), taking("near", 3), taking("fast", 2))
    table, answer = real_tables.Table(HOST, 0, 0), Answer({"x": 1.0}, 5)
    workload = Workload(lambda _: iter([replace(case, rows=table, answer=lambda _: answer)]))
    (result,) = runner.run("test", workload, replace(HOST, real=True))
    assert [len(entry.seconds) for entry in result.entries] == [3, 1, 3, 3]
    assert Results([result], 0).over_fastest("toy", "us") == 0.25


def test_held_out_quality_is_shown_and_checked(command):
    def scoring(name, auc):
        return Contender(name, "peer", "host", lambda: lambda: Answer({}, 5, None, {"AUC": auc}))

    case = toy(scoring("us", 0.9312), scoring("near", 0.9287), scoring("poor", 0.8))
    done, results = command(replace(case, tolerances={"AUC": 0.01}))
    assert re.search(r"AUC.*us .* 0\.9312 .*near .* 0\.9287 ", done.output, re.DOTALL)
    _, near, poor = results["cases"][0]["entries"]
    assert (near["quality"], near["status"], poor["status"]) == ({"AUC": 0.9287}, "ok", "disagrees")


def test_a_table_is_filled_and_scaled_from_its_training_rows_alone(monkeypatch, tmp_path):
    pandas = pytest.importorskip("pandas")
    monkeypatch.setattr(real_tables, "DATA_FOLDER", tmp_path)
    monkeypatch.setattr(real_tables, "_labelled_file", real_tables._labelled_file.__wrapped__)
    absent = entries(tree_tables.BOOSTING.case("fit", real_tables.adult(HOST, "frame")))
    assert {e.reason for e in absent.values()} == {"adult.parquet is not in ../shared/data"}

    columns = {"job": ["a", "b", None, "a", "c"], "age": [1, 3, None, 100, None]}
    labels = {"income": list("nynyn"), "is_test": [False] * 3 + [True] * 2}
    pandas.DataFrame(columns | labels).to_parquet(tmp_path / "adult.parquet")
    table = real_tables.adult(HOST, "one-hot")
    np.testing.assert_array_equal(table.X, [[1, 1, 0, 0], [3, 0, 1, 0], [2, 0, 0, 0]])
    np.testing.assert_array_equal(table.X_test, [[100, 1, 0, 0], [2, 0, 0, 1]])
    assert table.quality([0.9, 0.1]) == {"AUC": 1} and list(table.y) == [0, 1, 0]
    scaled = real_tables.adult(HOST, "numbers", standardised=True)
    np.testing.assert_allclose(scaled.X_test[:, 0], [98 / np.std([1, 3, 2]), 0], rtol=1e-6)


def test_a_resident_fit_is_shown_in_reads():
    (case,) = timed(**{RESIDENT: 0.05, floors.DEVICE_READ: 0.002})
    case.entries[0].iteration_seconds = 0.0025
    console = Console(file=io.StringIO(), width=100)
    tables.show_case(console, case, speeds=True)
    assert "the fit 25.00, an iteration 1.25" in console.file.getvalue()


@pytest.mark.parametrize(
    ("version", "reason"),
    [("26.10.01", "--device"), ("26.12.00", "no ARIMA"), ("27.02.00a31", "no ARIMA")],
)
def test_cumls_arima_is_not_run_once_it_is_gone(monkeypatch, version, reason):
    def no_card():
        raise NotRun("--device")

    monkeypatch.setitem(sys.modules, "cuml", SimpleNamespace(__version__=version))
    with pytest.raises(NotRun, match=reason):
        arima_peers.cuml([np.zeros(40)], SimpleNamespace(cupy=no_card))


def test_what_cannot_run_says_why(command):
    absent = Contender("absent", "peer", "host", lambda: require("no_such_peer.cluster"))
    done, _ = command(toy(giving("us"), absent, replace(giving("card"), side="device")))
    assert done.exit_code == 0 and "unchecked" in done.output
    assert "not run: absent (no_such_peer is not installed)" in done.output
    assert "not run: card (--device cpu was given)" in done.output


def test_a_forced_blas_kernel_is_recorded_with_a_warning(command, monkeypatch):
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Haswell")
    done, results = command(toy(giving("us")))
    assert "OPENBLAS_CORETYPE=Haswell" in done.output
    assert results["machine"]["environment"]["OPENBLAS_CORETYPE"] == "Haswell"
    monkeypatch.delenv("OPENBLAS_CORETYPE")
    assert "OPENBLAS_CORETYPE" not in command(toy(giving("us")))[0].output


@pytest.mark.parametrize(
    "arguments",
    [["kmeens"], ["--device", "tpu"], ["--device", "cuda:99"], ["--json", "/no/such/x"]],
)
def test_bad_arguments_are_refused_before_any_work(arguments, monkeypatch):
    monkeypatch.setattr(workloads, "load", None)
    assert CliRunner().invoke(app, arguments).exit_code == 2


def test_a_fault_is_a_failure_and_never_a_cpu_time(accelerator):
    setting = Setting.choose(accelerator, quick=True)
    case = kmeans.fit_case("fit", Rows(setting, 1500, 32), 8, 2, [TRANSFER])
    with gg.config_context(on_fault="fallback"), gg.testing.inject_fault("oom", after=1):
        assert entries(case, setting)[TRANSFER].status == "failed"


@pytest.mark.skipif(sys.platform != "linux", reason="the high-water mark comes from /proc")
def test_peak_memory_sees_what_python_does_not_allocate():
    size = 64 << 20

    def touch():
        with mmap.mmap(-1, size) as pages:
            ctypes.memset(ctypes.addressof(ctypes.c_char.from_buffer(pages)), 1, size)

    host, device = memory.peaks(touch, ())
    if host is None:
        pytest.skip("this kernel cannot reset its high-water mark")
    # The kernel's counters lag by some pages on each core.
    assert host == pytest.approx(size, rel=0.2) and device is None
    assert memory.peaks(lambda: None, ())[0] < size / 4


def test_peak_memory_sees_a_device_buffer():
    devices = Setting.choose("emulated:2", quick=True).devices
    assert memory.peaks(lambda: devices[1].allocate(1000, np.float32), devices)[1] == 4000


@pytest.mark.parametrize("count", [1, 1023, 8192, 8193, 100_003])
def test_the_floor_reads_every_word_once(accelerator, count):
    rows = Rows(Setting.choose(accelerator, quick=True), count, 1)
    for floor in (floors.host_read(rows), floors.device_read(rows)):
        floor.prepare()()
    rows.host[-1] += 1  # which the copy on the device does not see
    with pytest.raises(ArithmeticError):
        floors.device_read(rows).prepare()()
    call = floors.host_read(rows).prepare()
    rows.host[0] += 1
    with pytest.raises(ArithmeticError):
        call()


def test_the_arithmetic_floor_counts_its_work(accelerator, monkeypatch):
    call = floors.arithmetic(Setting.choose(accelerator, quick=True), 1_000_000).prepare()
    call()
    launch = Stream.launch

    def one_turn_short(stream, kernel, blocks, turns, *others):
        launch(stream, kernel, blocks, turns - 1, *others)

    monkeypatch.setattr(Stream, "launch", one_turn_short)
    with pytest.raises(ArithmeticError):
        call()


@pytest.mark.host_only
@pytest.mark.parametrize("kernel", [floors.READ_KERNEL, floors.FMA_KERNEL], ids=lambda k: k.name)
def test_the_floors_build_for_every_card_without_spills(kernel, missing_tool):
    try:
        known = nvrtc.architectures()
    except (ImportError, RuntimeError) as error:
        missing_tool(f"NVRTC does not load: {error}")
    for architecture in sorted({75, 80, 86, 89, 90, 100, 120} & set(known)):
        log = nvrtc.build(kernel, architecture, "--ptxas-options=-v").log
        assert " 0 bytes spill stores" in log


def test_the_plain_method_matches_scikit_learn(monkeypatch):
    monkeypatch.setattr(peers, "_CHUNK_CELLS", 5 * 300)  # several chunks, the last of them short
    X = Rows(HOST, 1000, 7).host.astype(np.float64)
    fitted = peers.plain_fit(np, X, X[:5], 4)
    expected = KMeans(5, init=X[:5], n_init=1, max_iter=4, tol=0).fit(X)
    np.testing.assert_allclose(fitted.cluster_centers_, expected.cluster_centers_, rtol=1e-10)
    np.testing.assert_array_equal(fitted.labels_, expected.labels_)
    distances = peers.plain_transform(np, X, fitted.cluster_centers_)
    np.testing.assert_allclose(distances, expected.transform(X), rtol=1e-10)


@pytest.mark.host_only
@pytest.mark.parametrize("shortcut", ["an iteration fewer", "half the rows"])
def test_the_tolerances_catch_less_work(shortcut):
    rows = Rows(HOST, 20_000, 32)
    X, turns = (rows.host, 19) if shortcut == "an iteration fewer" else (rows.host[::2], 20)

    def cheat():
        centres = peers.plain_fit(np, X, rows.host[:8], turns).cluster_centers_
        return peers.Fitted(centres, peers.plain_predict(np, rows.host, centres), 20)

    case = kmeans.fit_case("fit", rows, 8, 20, [CPU, SKLEARN])
    contenders = [*case.contenders, Contender("cheat", "peer", "host", lambda: cheat)]
    found = entries(replace(case, contenders=contenders))
    assert [entry.status for entry in found.values()] == ["ok", "ok", "disagrees"]


@pytest.mark.host_only
def test_the_seeding_case_catches_poor_seeding():
    rows = Rows(HOST, 5000, 32, kmeans.uneven_blobs)
    case = kmeans.fit_case("fit", rows, 16, 2, [CPU, SKLEARN], seeding="k-means++")

    def at_random(seed):
        model = peers.sklearn_model(16, "random", 2).set_params(random_state=seed)
        return Contender(f"seed {seed}", "peer", "host", lambda: partial(model.fit, rows.host))

    found = entries(replace(case, contenders=[*case.contenders, *map(at_random, range(8))]))
    ours, theirs, *poor = (entry.status for entry in found.values())
    # Rows drawn at random do find every blob now and then.
    assert ours == theirs == "ok" and poor.count("disagrees") > len(poor) / 2


def timed(**seconds):
    made = [
        Entry(name, "peer", "host", median_seconds=time)
        if time
        else Entry(name, "peer", "host", "not run", f"{name} is not installed")
        for name, time in seconds.items()
    ]
    return [CaseResult("test", "fit", "", 1, 1, 4, None, {}, None, made)]


@pytest.mark.parametrize(
    ("a", "b", "quick", "expected"),
    [
        (9.0, 3.0, False, (3.0, "met", None)),
        (9.0, 2.9, False, (2.9, "missed", None)),
        (9.0, None, False, (9.0, "met", "b is not installed")),
        (None, None, False, (None, "not measured", "a is not installed; b is not installed")),
        (9.0, 3.0, True, (3.0, "not judged", "the shapes are smaller than the targets'")),
    ],
)
def test_a_target_is_judged_against_the_faster_peer(a, b, quick, expected):
    target = Target("speed", "≥", 3, lambda results: results.speedup("fit", "us", "a", "b"))
    found = evaluate_target("test", target, timed(us=1.0, a=a, b=b), replace(HOST, quick=quick))
    assert (found.measured, found.verdict, found.reason) == expected


def test_a_small_card_gets_fewer_rows_and_a_note(monkeypatch):
    setting = Setting.choose("emulated", quick=True)
    monkeypatch.setattr(setting.devices[0], "free_bytes", lambda: 4 * 128 * 1000)
    groups = (g for g in kmeans.WORKLOAD.cases(setting) if isinstance(g, tuple))
    case, _ = next(groups)
    assert case.rows.count == 1000 and "1,000 rows, not 2,501" in case.note


@pytest.mark.host_only
def test_an_emulated_run_reaches_every_kernel_and_claims_no_speed(tmp_path, monkeypatch):
    pytest.importorskip("duckdb")
    launched = set()

    def noting(stream, real, kernel, *arguments, **more):
        launched.add(kernel.source)
        return real(stream, kernel, *arguments, **more)

    for method in ("launch", "prepare"):
        monkeypatch.setattr(Stream, method, partialmethod(noting, getattr(Stream, method)))
    done = CliRunner().invoke(app, ["--device", "emulated:2", "--json", tmp_path / "out.json"])
    assert done.exit_code == 0, done.output
    assert set(nvrtc.CUDA_FOLDER.glob("*/*.cu")) <= launched
    assert max(map(len, done.output.splitlines())) <= 100 and "…" not in done.output
    assert "not a speed" in done.output and not re.search(r"\d ms ", done.output)

    results = json.loads((tmp_path / "out.json").read_text())
    assert {t["verdict"] for t in results["targets"]} == {"not measured", "not judged"}
    cases = [CaseResult.from_json(case) for case in results["cases"]]
    # The airlines' grid has only its full size, and a cluster's cases measure only speed. A real
    # table has no rows here.
    shrunk = [case for case in cases if case.case != "airlines" and case.workload != "cluster"]
    for entry in (entry for case in shrunk if case.rows for entry in case.entries):
        assert entry.speed_ratio is None and entry.gb_per_second is None
        assert entry.status == "ok" or (entry.role, entry.status) == ("peer", "not run")

    # Only a GPU gives the targets a meaning, but their arithmetic must work before one is at hand.
    figures = Results([case for case in cases if case.workload == "kmeans"], devices=2)
    assert figures.entry("gpu-k8", RESIDENT).iteration_seconds is not None
    for target in kmeans.WORKLOAD.targets:
        try:
            measured = target.measure(figures)
        except NotMeasured as reason:
            assert re.search("real GPU|host peak|real tables", str(reason))
        else:
            assert 0 <= measured <= (target.limit if target.counted else np.inf), target.name
