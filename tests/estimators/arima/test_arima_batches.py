"""ARIMA over many series: inputs, bad series, devices, faults and saving."""

import datetime
import decimal
import pickle
import threading
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, FitFailedWarning, NotFittedError
from sklearn.utils import estimator_checks

import gpugnok as gg
from gpugnok.algos.arima import forecasts, order_search
from gpugnok.engine.progress import Callback, with_callback
from gpugnok.estimators import loading
from gpugnok.estimators.storage import model_file
from gpugnok.testing import inject_fault
from tests.support.arima_oracle import simulate
from tests.support.samples import on_device, traffic

pytestmark = pytest.mark.filterwarnings("error:.* encountered in :RuntimeWarning")

QUARTERLY = {"order": (0, 1, 1), "seasonal_order": (0, 1, 1, 4)}
TRUTH = {"ma": [-0.4], "seasonal_ma": [-0.5], "d": 1, "seasonal_d": 1, "season": 4}
SERIES = [10.0**n * simulate(n, count, **TRUTH) for n, count in enumerate((40, 23, 61, 40))]
SERIES[1][[0, 9, 10]] = SERIES[3][[2, -1]] = np.nan
Y, LABELS = np.concatenate(SERIES), np.repeat(np.arange(4), list(map(len, SERIES)))


def quarterly(**settings):
    return gg.ARIMA(**{**QUARTERLY, "device": "cpu", **settings})


def results(model):
    """Everything numeric, with the series along the last axis."""
    bounds = model.forecast_interval(6)
    parts = [model.loglik_, model.sigma2_, model.intercept_, model.forecast(6), *bounds]
    return np.concatenate(
        [np.transpose(np.atleast_1d(p)).reshape(-1, len(model.errors_)) for p in parts]
    )


@pytest.mark.parametrize(
    "settings",
    [QUARTERLY, {"order": (2, 1, 2), "fit_intercept": True}, {"season_length": 4}],
    ids=["seasonal", "several starts", "search"],
)
def test_a_series_in_a_batch_has_the_bits_it_has_alone(settings, monkeypatch):
    model = gg.ARIMA(**settings, device="cpu")
    alone = np.hstack([results(clone(model).fit(y)) for y in SERIES])
    assert np.isfinite(alone).all()
    monkeypatch.setattr(order_search, "_BATCH_MODELS", 25)
    monkeypatch.setattr(forecasts, "_BATCH_CELLS", 200)
    np.testing.assert_array_equal(results(model.fit(Y, LABELS)), alone)


def test_so_it_has_on_a_device_and_there_agrees_with_the_cpu(accelerator):
    model = quarterly(device=accelerator)
    together = results(model.fit(Y, LABELS))
    np.testing.assert_array_equal(np.hstack([results(model.fit(y)) for y in SERIES]), together)
    # The logarithms may differ in the last bit, which moves where the optimiser stops.
    np.testing.assert_allclose(together, results(quarterly().fit(Y, LABELS)), rtol=1e-5)


def test_a_search_on_a_device_chooses_as_the_cpu_does(accelerator):
    y = simulate(0, 30, ar=[0.8])
    ours, cpu_kernels = (gg.ARIMA(device=on).fit(y) for on in (accelerator, "cpu"))
    assert ours.order_ == cpu_kernels.order_ != (0, 0, 0)
    np.testing.assert_allclose(results(ours), results(cpu_kernels), rtol=1e-5)


def test_threads_change_no_bit():
    y, labels = np.tile(Y, 60), (LABELS + 4 * np.arange(60)[:, None]).ravel()
    for threads in (1, 3):
        with gg.config_context(threads=threads):
            found = results(quarterly().fit(y, labels))
        np.testing.assert_array_equal(found, np.tile(results(quarterly().fit(Y, LABELS)), 60))


def test_interleaved_rows_and_unsorted_labels():
    names = np.array(["d", "c", "b", "a"])
    by_time = np.argsort(np.concatenate([np.arange(len(y)) for y in SERIES]), kind="stable")
    model = quarterly().fit(Y[by_time], names[LABELS[by_time]])
    assert model.series_.tolist() == ["a", "b", "c", "d"] and model.forecast(2).shape == (4, 2)
    np.testing.assert_array_equal(results(model)[:, ::-1], results(quarterly().fit(Y, LABELS)))


@pytest.mark.parametrize("regressors", [0, 2])
@pytest.mark.parametrize("length", [275, 5000])
def test_a_fit_allocates_at_most_two_and_a_half_times_a_float32_input(length, regressors):
    table = np.random.default_rng(0).normal(size=(110_000, 1 + regressors)).astype(np.float32)
    y, X = table[:, 0].copy(), table[:, 1:].copy() if regressors else None
    y[1000], labels = np.nan, np.arange(len(y)) // length
    model = gg.ARIMA((0, 1, 1), (0, 1, 1, 12), device="cpu").fit(y[:99])
    tracemalloc.start()
    try:
        with gg.config_context(threads=1):
            model.fit(y, labels, X=X)
        assert tracemalloc.get_traced_memory()[1] < 2.5 * table.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dated", [False, True])
@pytest.mark.parametrize("shuffled", [False, True], ids=["day by day", "shuffled"])
def test_so_it_does_when_the_rows_are_out_of_order(dated, shuffled):
    generator = np.random.default_rng(0)
    rows = generator.permutation(450_000) if shuffled else np.arange(450_000)
    days, labels = np.divmod(rows[1:], 450)
    y = generator.normal(size=len(days)).astype(np.float32)
    time = np.datetime64("2024-01-01", "us") + days.astype("m8[D]") if dated else None
    model = gg.ARIMA((0, 1, 1), (0, 1, 1, 12), device="cpu")
    some = np.flatnonzero(labels == 5)
    alone = model.fit(y[some], time=time[some] if dated else None).forecast(3)
    tracemalloc.start()
    try:
        with gg.config_context(threads=1):
            model.fit(y, labels, time=time)
        assert tracemalloc.get_traced_memory()[1] / y.nbytes < 2.5
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(model.forecast(3)[5], alone)


@pytest.mark.parametrize("others", [1, 20])
@pytest.mark.parametrize(
    ("stamp", "cause"),
    [
        ("2024-01-10", "has two rows at time = 2024-01-10"),
        ("2024-01-10T12", "steps from time = 2024-01-10 to 2024-01-10 12:00:00, off the calendar"),
        ("2024-01-13", "steps from time = 2024-01-12 to 2024-01-13, off the calendar"),
        ("9999-12-31", "has only 41 rows from time = 2024-01-01 to 9999-12-31"),
    ],
    ids=["repeat", "noon", "Saturday", "far"],
)
def test_a_series_with_a_bad_time_fails_alone(stamp, cause, others, tmp_path):
    days = np.busday_offset("2024-01-01", np.arange(41)).astype("M8[us]")
    time = np.append(np.tile(days[:40], others + 1), np.datetime64(stamp))
    labels = np.append(np.repeat(np.arange(others + 1), 40), 0)
    y, X = np.random.default_rng(0).normal(size=(2, len(time)))
    model, good = gg.ARIMA((1, 0, 0), season_length=5, device="cpu"), labels > 0
    given = {"X": X[good], "time": time[good]}
    without = clone(model).fit(y[good], labels[good], **given)
    with pytest.warns(FitFailedWarning, match=f"1 of .*series 0 {cause}"):
        model.fit(y, labels, X=X, time=time).save(tmp_path / "m")
    model = gg.load(tmp_path / "m")
    errors = model.residuals(y, labels, X=X, time=time)
    np.testing.assert_array_equal(errors[good], without.residuals(y[good], labels[good], **given))
    assert np.isnan(errors[~good]).all()

    each = np.arange(others + 1)
    model.update(y[each], each, X=X[each], time=days[[40] * len(each)])
    without.update(y[each[1:]], each[1:], X=X[each[1:]], time=days[[40] * others])
    frame = model.forecast_frame(1, X=X[each])
    assert frame[1:].equals(without.forecast_frame(1, X=X[each[1:]]))
    assert frame["forecast"][0].as_py() is None and cause in frame["error"][0].as_py()
    scores = gg.backtest(gg.ARIMA((1, 0, 0)), y, labels, time=time, horizon=3, windows=1)
    assert cause in scores["error"][0].as_py() and scores["mae"].null_count == 1


def test_times_that_repeat_in_most_series_are_an_error():
    labels, time = np.repeat([0, 1, 2], 20), np.append(np.arange(40) // 2, np.arange(20))
    with pytest.raises(gg.InputError, match="two rows at time = 0 of series 0"):
        quarterly().fit(np.arange(60.0), labels, time=time)


def test_one_label_keeps_the_axis_of_series():
    model = quarterly().fit(SERIES[0], ["only"] * 40)
    assert model.forecast(3).shape == (1, 3) and model.loglik_.shape == (1,)


def polars_series(y):
    return pytest.importorskip("polars").Series(y, nan_to_null=True)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda y: [None if np.isnan(value) else value for value in y],
        lambda y: np.repeat(y, 2)[::2],
        lambda y: y[:, None],
        lambda y: y.astype(np.float32),
        lambda y: np.ma.masked_array(np.nan_to_num(y), np.isnan(y)),
        lambda y: pd.Series(y, dtype="Int64"),
        lambda y: pd.DataFrame({"y": y}),
        lambda y: pa.chunked_array([pa.array(part, from_pandas=True) for part in (y[:7], y[7:])]),
        polars_series,
    ],
)
def test_any_kind_of_column(wrap):
    y = np.round(SERIES[1])
    y.flags.writeable = False
    np.testing.assert_array_equal(results(quarterly().fit(wrap(y))), results(quarterly().fit(y)))


def test_a_column_on_a_device(accelerator):
    model = quarterly().fit(on_device(Y, accelerator), on_device(LABELS, accelerator))
    np.testing.assert_array_equal(results(model), results(quarterly().fit(Y, LABELS)))


@pytest.mark.parametrize("settings", [QUARTERLY, {"season_length": 4}], ids=["given", "search"])
@pytest.mark.parametrize("value", [0.0, -7.3])
def test_a_constant_series_forecasts_itself(settings, value, device):
    y = np.r_[np.nan, np.full(20, value), np.nan]
    model = gg.ARIMA(**settings, device=device).fit(y)
    assert np.all(model.forecast(5) == value) and np.all(
        np.array(model.forecast_interval(5)) == value
    )
    assert (model.sigma2_, model.loglik_) == (0, np.inf)


@pytest.mark.parametrize("settings", [QUARTERLY, {"season_length": 4}], ids=["given", "search"])
@pytest.mark.parametrize("wave", [0, 1])
def test_a_series_without_noise_is_continued(settings, wave):
    y = 0.1 * np.arange(48) + wave * np.tile([3.0, -1, 0.7, 5], 12)
    model = gg.ARIMA(**settings, device="cpu").fit(y[:40])
    np.testing.assert_allclose(model.forecast_interval(8), [y[40:]] * 2, atol=1e-10)


def test_bad_series_fail_alone(device):
    bad = {-1: [1.0, 2, 4], 7: np.full(30, np.nan), 9: np.r_[SERIES[0][:30], -np.inf]}
    y = np.concatenate([*bad.values(), Y])
    labels = np.r_[np.repeat(list(bad), list(map(len, bad.values()))), LABELS]
    with pytest.warns(FitFailedWarning, match="3 of 7 series have no model"):
        model = quarterly(device=device).fit(y, labels)
    assert model.errors_ == [
        "series -1 is too short: it has 3 values, and the model needs 8",
        *[None] * 4,
        "series 7 is too short: it has 0 values, and the model needs 8",
        "series 9 has an infinite value at position 30; mark it missing or drop it",
    ]
    found = results(model)
    assert np.isnan(found[:, [0, 5, 6]]).all() and np.isnan(model.aicc_[[0, 5, 6]]).all()
    np.testing.assert_array_equal(found[:, 1:5], results(quarterly(device=device).fit(Y, LABELS)))
    assert {at for at, _, _ in model._coefficient_table()} == {1, 2, 3, 4}


@pytest.mark.parametrize("settings", [QUARTERLY, {}], ids=["given", "search"])
def test_every_series_may_fail(settings, tmp_path):
    with pytest.warns(FitFailedWarning, match="2 of 2"):
        gg.ARIMA(**settings, device="cpu").fit([1, 2, 3], list("aab")).save(tmp_path / "model")
    model = gg.load(tmp_path / "model")
    assert np.isnan(results(model)).all() and "series 'b' is too short" in model.errors_[1]


def test_a_lone_bad_series_raises_and_leaves_the_last_model():
    model = quarterly().fit(SERIES[0])
    before = results(model)
    with pytest.raises(gg.InputError, match="too short: it has 7 values, and the model needs 8"):
        model.fit(SERIES[0][:7])
    np.testing.assert_array_equal(results(model), before)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.FitFailedWarning")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {"order": (2, 1, 1), "seasonal_order": (1, 1, 1, 3)},
        {"order": (3, 0, 2)},
        {"season_length": 3},
    ],
    ids=["seasonal", "plain", "search"],
)
def test_odd_series_get_an_error_or_an_ordered_interval(settings):
    generator, series = np.random.default_rng(0), []
    for count in range(1, 31):
        t = np.arange(count)
        kinds = [generator.poisson(0.2, count), t % 2, t == count // 2, t**2, np.sin(t), 3.0**t]
        for y in kinds:
            series.append(np.where(generator.random(count) < count % 3 / 5, np.nan, y))
    labels = np.repeat(np.arange(len(series)), list(map(len, series)))
    model = gg.ARIMA(**settings, device="cpu").fit(np.concatenate(series), labels)
    assert all(error is None or "too short" in error for error in model.errors_)
    fitted = np.array([error is None for error in model.errors_])
    (lower, upper), means = model.forecast_interval(3), model.forecast(3)
    assert fitted.sum() > 80 and np.isnan(means[~fitted]).all()
    # A step may be unknown, where a season was never seen.
    assert ((lower <= means) & (means <= upper) & np.isfinite(upper))[fitted].any(axis=1).all()
    assert np.array_equal(np.isnan(lower), np.isnan(means))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"partitions": 2}, "cannot be split. Train a model for each series"),
        ({"partitions": "auto"}, "cannot be split"),
        ({"order": "best"}, r"order must be 'auto' or \(p, d, q\)"),
        ({"order": (1, 1)}, "order must be"),
        ({"order": (1, -1, 0)}, "order must be"),
        ({"order": (1.5, 0, 0)}, "order must be"),
        ({"order": (0, 3, 0)}, "at most 2 times"),
        ({"order": (10**30, 0, 0)}, "reaches back more than 2,048"),
        ({"seasonal_order": (0, 1, 1, 2048)}, "reaches back"),
        ({"seasonal_order": (0, 1, 1)}, "needs a season of at least 2"),
        ({"season_length": 12}, "season is 4; season_length is 12"),
        ({"season_length": 0}, "season_length must be"),
        ({"fit_intercept": True}, r"d \+ D of at most 1"),
        ({"fit_intercept": "yes"}, "fit_intercept must be"),
        ({"max_iter": 0}, "max_iter must be"),
        ({"tol": -1}, "tol must be"),
        ({"warm_start": 2}, "warm_start must be"),
        ({"device": "tpu"}, "device must be"),
    ],
)
def test_bad_parameters(settings, message):
    with pytest.raises(gg.InputError, match=message):
        quarterly(**settings).fit(SERIES[0])


@pytest.mark.parametrize(
    ("y", "labels", "message"),
    [
        ([], None, "y is empty"),
        (np.ones((9, 2)), None, "y must be a vector.*`series`"),
        (pd.DataFrame({"a": Y, "b": Y}), None, "y has 2 columns"),
        (list("abcdefghij"), None, "y holds text"),
        (Y, LABELS[1:], "series has 163 rows, but y has 164"),
        (Y, [None, *"a" * 163], "series is NaN, missing or infinite in row 0"),
    ],
)
def test_bad_input(y, labels, message):
    with pytest.raises(gg.InputError, match=message):
        quarterly().fit(y, labels)


@pytest.mark.parametrize(
    "check",
    [
        "estimator_cloneable",
        "estimator_repr",
        "valid_tag_types",
        "no_attributes_set_in_init",
        "parameters_default_constructible",
        "do_not_raise_errors_in_init_or_set_params",
        "get_params_invariance",
        "set_params",
    ],
)
def test_scikit_learns_checks_that_need_no_matrix(check):
    getattr(estimator_checks, f"check_{check}")("ARIMA", gg.ARIMA())


def test_bad_forecast_arguments():
    with pytest.raises(NotFittedError):
        quarterly().forecast(1)
    model = quarterly().fit(SERIES[0])
    for h in (0, 1.5, None):
        with pytest.raises(gg.InputError, match="h must be"):
            model.forecast(h)
    for method in (model.forecast, model.forecast_interval, model.forecast_frame):
        with pytest.raises(gg.InputError, match="the limit is 5,000,000 for a series"):
            method(10**9)
    for level in (0, 1, 95, np.nan, "0.9"):
        with pytest.raises(gg.InputError, match="level must be between 0 and 1"):
            model.forecast_interval(1, level)
    np.testing.assert_array_equal(
        model.forecast_interval(1), np.array(model.forecast_interval(9))[:, :1]
    )


def test_orders_may_be_lists_and_the_season_may_stand_apart():
    model = quarterly(order=[0, 1, 1], seasonal_order=[0, 1, 1], season_length=4).fit(SERIES[0])
    assert (model.order_, model.seasonal_order_) == tuple(QUARTERLY.values())
    np.testing.assert_array_equal(results(model), results(quarterly().fit(SERIES[0])))


def test_the_table_of_coefficients():
    model = gg.ARIMA((2, 0, 0), (0, 1, 1, 4), fit_intercept=True, device="cpu").fit(SERIES[0])
    names = ["ar1", "ar2", "seasonal_ma1", "drift", "sigma2"]
    values = [*model.ar_, *model.seasonal_ma_, model.intercept_, model.sigma2_]
    assert model._coefficient_table() == list(zip([0] * 5, names, values, strict=True))


def test_too_few_iterations_warn():
    with pytest.warns(ConvergenceWarning, match="4 of 4 series did not converge in 2"):
        model = quarterly(max_iter=2).fit(Y, LABELS)
    assert not model.converged_.any() and not model.report_.to_dict()["converged"]


@pytest.mark.parametrize(
    "settings", [{"order": (2, 1, 0), "seasonal_order": (1, 0, 1, 4)}, {"season_length": 4}]
)
def test_a_warm_start_follows_the_labels_and_saves_passes(settings):
    series = [
        simulate(seed, 150, ar=[0.5, -0.3], seasonal_ar=[0.6], d=1, season=4) for seed in range(3)
    ]
    y, labels = np.concatenate(series), np.repeat([1, 2, 3], 150)
    cold = gg.ARIMA(**settings, warm_start=True, device="cpu").fit(y, labels)
    warm = pickle.loads(pickle.dumps(cold)).fit(y[150:], labels[150:])
    assert traffic(warm)["passes"] < traffic(cold)["passes"] / 2
    np.testing.assert_allclose(warm.loglik_, cold.loglik_[1:], atol=1e-6)
    unknown = np.repeat([7, 8, 9], 150)
    np.testing.assert_array_equal(results(warm.fit(y, unknown)), results(cold))


def test_an_iteration_is_one_launch_and_one_wait_and_moves_no_rows(accelerator):
    y = np.concatenate([simulate(seed, 300, **TRUTH) for seed in range(3)])
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        few, more = (
            traffic(quarterly(max_iter=n, device=accelerator).fit(y, np.arange(900) // 300))
            for n in (2, 3)
        )
    # After the iterations come three passes for the standard errors, and one for the states.
    assert (few["passes"], few["launches"]) == (6, 6)
    assert {name: more[name] - count for name, count in few.items()} == {
        "passes": 1,
        "launches": 1,
        "syncs": 1,
        "bytes_to_device": 3 * (96 + 24 + 2 * 24),
        "bytes_from_device": 3 * 2 * 16,
        "allreduce_bytes": 0,
    }


@pytest.mark.parametrize("kind", ["oom", "lost"])
def test_a_fault_at_every_launch(kind, accelerator):
    model = quarterly(device=accelerator)
    expected, launches = results(model.fit(Y, LABELS)), traffic(model)["launches"]
    iterations = model.report_.to_dict()["iterations"]
    for after in range(launches):
        recovering = gg.config_context(on_fault="fallback")
        with pytest.warns(gg.FallbackWarning), recovering, inject_fault(kind, after):
            report = model.fit(Y, LABELS).report_.to_dict()
        assert [(fault["kind"], fault["iteration"]) for fault in report["faults"]] == [
            (kind, min(after, iterations))
        ]
        assert report["partitions"][0]["device"] == "cpu"
        np.testing.assert_allclose(results(model), expected, rtol=1e-5)  # as between back ends
    with pytest.raises(gg.DeviceError), inject_fault(kind, 1):
        model.fit(Y, LABELS)


def test_a_search_survives_a_fault_at_its_first_middle_and_last_launch(accelerator):
    model, y = gg.ARIMA(device=accelerator), simulate(0, 30, ar=[0.8])
    expected, launches = results(model.fit(y)), traffic(model)["launches"]
    for after in (0, launches // 2, launches - 2, launches - 1):
        recovering = gg.config_context(on_fault="fallback")
        with pytest.warns(gg.FallbackWarning), recovering, inject_fault("lost", after):
            model.fit(y)
        np.testing.assert_allclose(results(model), expected, rtol=1e-5)


def test_launches_do_not_grow_with_the_series(accelerator):
    labels = (LABELS + 4 * np.arange(40)[:, None]).ravel()
    few = quarterly(device=accelerator).fit(Y, LABELS)
    many = quarterly(device=accelerator).fit(np.tile(Y, 40), labels)
    for count in ("passes", "launches", "syncs"):
        assert traffic(many)[count] == traffic(few)[count]


@pytest.mark.parametrize("settings", [QUARTERLY, {"season_length": 4}], ids=["given", "search"])
def test_progress_and_cancelling(settings, capsys):
    model, seen, cancel = gg.ARIMA(**settings, verbose=True, device="cpu"), [], threading.Event()
    with with_callback(Callback(lambda now: seen.append(now.loss))):
        assert model.fit(Y, LABELS).report_.to_dict()["loss"] == seen
    assert len(seen) > 1 and "arima" in capsys.readouterr().err
    with (
        pytest.raises(gg.TrainingCancelled),
        with_callback(Callback(lambda _: cancel.set(), cancel)),
    ):
        model.fit(Y, LABELS)


@pytest.mark.parametrize(
    "names",
    [
        np.array([3, 5, 8, 2**40]),
        np.array([0.5, 1, 2, 3]),
        np.array(["", "a", "b'; --", "é"]),
        np.array(["a", "b", "c", "d"], object),
        np.array(["a", "b", "c", "d"], np.dtypes.StringDType()),
        np.array([b"a", b"b", b"c", b"d\0"], object),
        np.arange(4).astype("datetime64[D]"),
        np.array([datetime.date(2020, 1, day) for day in range(1, 5)]),
        np.array([decimal.Decimal(f"{n}.25") for n in range(4)]),
    ],
    ids=lambda names: type(names[0]).__name__,
)
def test_labels_of_any_type_come_back_and_are_saved(names, tmp_path):
    model = quarterly().fit(Y, names[LABELS])
    model.save(tmp_path / "model")
    for copy in (model, gg.load(tmp_path / "model", "cpu"), pickle.loads(pickle.dumps(model))):
        assert copy.series_.tolist() == names.tolist() and copy.series_.dtype == model.series_.dtype
        assert copy.get_params() == model.get_params() and copy.errors_ == model.errors_
        assert copy._coefficient_table() == model._coefficient_table()
        np.testing.assert_array_equal(results(copy), results(model))


def test_the_time_axis_is_saved_untouched_and_dropped_by_a_new_fit(tmp_path):
    axis = {
        "ends": np.array([["2020-01-31", "NaT"]], "datetime64[us]"),
        "steps": np.array([1, 3], np.int32),
        "names": np.array(["a.b", None], object),
        "none": np.empty(0),
        "a.scalar": np.float32(1.5),
        **{"unit": "month", "count": 2**60, "flag": True, "zone": None},
    }
    model = gg.ARIMA(season_length=4, device="cpu").fit(SERIES[0])
    model._time_axis = axis
    model.save(tmp_path / "model")
    loaded = gg.load(tmp_path / "model", "cpu")
    assert repr(loaded._time_axis) == repr(axis)
    np.testing.assert_array_equal(results(loaded), results(model))
    loaded.fit(SERIES[0]).save(tmp_path / "model")
    assert "flag" not in loaded._time_axis | gg.load(tmp_path / "model")._time_axis


@pytest.mark.parametrize("part", ["orders", "ma", "sigma", "states", "labels"])
def test_a_file_whose_parts_do_not_fit_is_refused(part):
    model = quarterly().fit(Y, LABELS)
    if part == "labels":
        model.series_ = model.series_[1:]
    else:
        vars(model._models)[part] = getattr(model._models, part)[1:]
    with pytest.raises(gg.InputError, match="not a valid model"):
        loading.from_bytes(model_file.to_bytes(model))
