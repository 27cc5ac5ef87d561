"""A fit on a Source gives the bits of a fit on the frame, whether its rows fit in memory or not."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.base import clone

import gpugnok as gg
from gpugnok.data import sources
from gpugnok.data.tables.spooled import SpooledTable
from gpugnok.engine.progress import Callback, with_callback
from gpugnok.estimators.shared.encoded import fit_encoded

ROWS = 3_001
NUMBERS, MIXED = ["a", "b"], ["city", "a", "code", "b"]


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, ROWS)).astype(np.float32)
    # Later files bring new levels, and the last has NULLs.
    city = np.where(np.arange(ROWS) > 2_000, "Rome", rng.choice(["Oslo", "Bern"], ROWS))
    y = a - b + (city == "Oslo") + rng.normal(size=ROWS)
    columns = {"a": a, "b": b, "city": pa.array(city, mask=np.arange(ROWS) > 2_950), "y": y}
    return pa.table(
        columns
        | {
            "code": rng.integers(3, 7, ROWS),
            "gappy": pa.array(rng.integers(0, 50, ROWS), mask=np.arange(ROWS) > 2_500),
            "day": pa.array(rng.integers(0, 9_000, ROWS, np.int32)).cast(pa.date32()),
            "class": np.where(y > 1, "high", np.where(y > 0, "middle", "low")),
            "weight": rng.integers(0, 3, ROWS),
        }
    )


def written(frame, folder):
    for start in range(0, len(frame), 700):
        pq.write_table(frame[start : start + 700], folder / f"{start:05}.parquet")
    return gg.read(folder)


@pytest.fixture(params=["in memory", "spooled"])
def source(request, frame, tmp_path, monkeypatch):
    if request.param == "spooled":  # the devices keep their room
        monkeypatch.setattr("gpugnok.data.tables.source.host_budget", lambda: 1_000)
        monkeypatch.setattr("gpugnok.data.targets._LABEL_ROWS", 500)
    return written(frame, tmp_path)


SEEDED = {"random_state": 0}
MODELS = [
    (gg.KMeans(3, max_iter=4, **SEEDED), None),
    (gg.PCA(2), None),
    (gg.LinearRegression(), "y"),
    (gg.LogisticRegression(), "class"),
    (gg.DecisionTreeRegressor(max_depth=3, **SEEDED), "y"),
    (gg.RandomForestClassifier(n_estimators=2, max_depth=3, **SEEDED), "class"),
    (gg.GradientBoostingClassifier(n_estimators=2, **SEEDED), "class"),
    (gg.MLPRegressor(hidden_layer_sizes=(4,), max_iter=1, **SEEDED), "y"),
]


def outputs(model, X):
    methods = (getattr(model, name, None) for name in ("predict_proba", "transform", "predict"))
    return next(filter(None, methods))(X)


@pytest.mark.parametrize(("model", "label"), MODELS, ids=lambda v: type(v).__name__)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_every_estimator_takes_a_source(model, label, source, frame):
    def results(rows):
        plain = clone(model).set_params(device="cpu")
        plain.fit(rows.select(NUMBERS), label and frame[label])
        options = {"features": MIXED, "categorical": ["code"], "sample_weight": "weight"}
        dataset = gg.Dataset(rows, label=label, device="cpu", **options)
        mixed = clone(plain).fit(dataset)
        fitted = mixed.predict(dataset) if label else outputs(mixed, dataset)
        score = mixed.score(dataset, None) if label else 0
        return outputs(plain, rows), outputs(mixed, rows), fitted, score

    for ours, expected in zip(results(source), results(frame), strict=True):
        np.testing.assert_array_equal(ours, expected, strict=True)


def test_imputing_and_scaling_on_a_device(source, frame, device):
    def centres(rows):
        model = gg.KMeans(3, max_iter=2, device=device, **SEEDED)
        options = {"sample_weight": None, "standardize": True, "dtype": "float32"}
        missing = fit_encoded(model, rows, features=["gappy", "city", "day", "a"], **options)
        return missing, model.encoded_features_, model.cluster_centers_.tobytes()

    assert centres(source) == centres(frame)


@pytest.mark.parametrize("kind", [pa.int8(), pa.float32(), pa.string(), pa.decimal128(21, 1)])
def test_classes_that_come_late_keep_their_type_and_weight(kind, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    labels = pa.array(np.repeat([7, 3, 11, 7], [900, 900, 900, 301])).cast(kind)
    frame = pa.table({"x": rng.normal(size=ROWS), "y": labels, "w": rng.random(ROWS)})

    def fitted(rows):
        dataset = gg.Dataset(rows, label="y", sample_weight="w", device="cpu")
        return gg.LogisticRegression(class_weight="balanced").fit(dataset)

    expected = fitted(frame)
    monkeypatch.setattr("gpugnok.data.tables.source.host_budget", lambda: 1_000)
    model = fitted(written(frame, tmp_path))
    np.testing.assert_array_equal(model.classes_, expected.classes_, strict=True)
    np.testing.assert_array_equal(model.coef_, expected.coef_)


def test_rows_spool_past_memory_limit(frame, tmp_path):
    source = written(frame, tmp_path).select(NUMBERS)
    for limit in (1 << 30, 8 * ROWS - 1):
        with gg.config_context(memory_limit=limit):
            table = gg.Dataset(source, device="cpu")._table
        assert isinstance(table, SpooledTable) == (limit < 8 * ROWS)


PEAKS = """
import re, sys, warnings, gpugnok as gg
warnings.simplefilter("ignore")
gg.set_config(memory_limit=6 << 20, threads=2)
for files in (["{0}/0"] * 2, ["{0}/0"] * 20):
    source = gg.query(f"FROM read_parquet({{files}})")
    dataset = gg.Dataset(source, label="y", device="cpu")
    gg.KMeans(2, init="random", n_init=1, max_iter=2).fit(dataset)
    gg.LogisticRegression(max_iter=1).fit(dataset)
    print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.host_only
@pytest.mark.skipif(sys.platform != "linux", reason="the high-water mark comes from /proc")
def test_a_querys_peak_memory_stays_flat_at_ten_times_the_rows(tmp_path):
    pytest.importorskip("duckdb")
    values = np.random.default_rng(0).normal(size=(32, 50_000))
    columns = {f"x{at}": column for at, column in enumerate(values)}
    labels = {"y": np.where(values[0] > values[1], "yes", "no")}
    # DuckDB buffers some row groups a thread, which the smaller table must fill too.
    options = {"use_dictionary": False, "row_group_size": 10_000}
    pq.write_table(pa.table(columns | labels), tmp_path / "0", **options)
    command = [sys.executable, "-c", PEAKS.format(tmp_path)]
    output = subprocess.check_output(command, timeout=300)
    few, many = (1024 * int(kilobytes) for kilobytes in output.split())
    # Holding the further rows would take all their size; allocators' caches take some of it.
    assert many - few < 18 * values.nbytes / 4


def test_a_cancellation_stops_the_reading(source, monkeypatch):
    monkeypatch.setattr("gpugnok.data.dataset.Partitions", None)  # it must not get so far
    (callback := Callback()).cancel.set()
    with with_callback(callback), pytest.raises(gg.TrainingCancelled):
        gg.Dataset(source.select(NUMBERS))


def test_series_groups_and_moments(source, frame):
    def results(rows):
        arima = gg.ARIMA((1, 0, 0), device="cpu").fit(rows.select(["y"]), rows.select(["code"]))
        each = gg.fit_many(
            gg.LinearRegression(), rows.select(["a", "y", "code"]), "y", groups="code"
        )
        moments = gg.Moments.of(rows.select(NUMBERS), rows.select(["y"]))
        return arima.forecast(2), each[4].coef_, gg.LinearRegression().fit(moments).coef_

    for ours, expected in zip(results(source), results(frame), strict=True):
        np.testing.assert_array_equal(ours, expected, strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (gg.Moments.of, "numbers only"),
        (lambda s: gg.PCA().fit(s.select(["gappy"])), "'gappy' has 500 NaN .* first in row 2501"),
        (lambda s: gg.PCA().fit(sources.part(s.select(["a"]), 0, 0)), "0 sample"),
        (lambda s: gg.Dataset(s, features=["z"]), "no column 'z'"),
        (
            lambda s: gg.LogisticRegression().fit(gg.Dataset(s, features=["a"], label="city")),
            "missing or infinite in row 2951",
        ),
    ],
)
def test_bad_columns_are_named(source, call, message):
    with pytest.raises(gg.InputError, match=message):
        call(source)


def test_an_identifier_is_refused_before_it_fills_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("gpugnok.data.tables.spooled.MOST_ENTRIES", 1_000)
    source = written(pa.table({"key": np.arange(ROWS).astype(str)}), tmp_path)
    with gg.config_context(memory_limit=1), pytest.raises(gg.InputError, match="more than 1,000"):
        gg.Dataset(source)


@pytest.mark.parametrize("library", ["cupy", "cudf"])
def test_rows_reach_the_libraries_of_a_real_gpu(library, frame, tmp_path, accelerator):
    if accelerator != "cuda":
        pytest.skip(f"{library} needs a GPU")
    pytest.importorskip(library)
    source = written(frame, tmp_path).select(NUMBERS)
    values = source.to_cupy().get() if library == "cupy" else source.to_cudf().to_numpy()
    np.testing.assert_array_equal(values, source.to_numpy(), strict=True)
