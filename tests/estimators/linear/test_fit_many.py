"""One model for each group: batched least squares, and any other estimator on a pool."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from scipy.linalg import LinAlgWarning
from sklearn import linear_model, pipeline, preprocessing
from sklearn.exceptions import FitFailedWarning

import gpugnok as gg
from gpugnok.algos.linear import groups as batching
from tests.support.linear_samples import assert_alike, fitted_bits, gap, regression
from tests.support.samples import on_device, traffic

pytestmark = pytest.mark.filterwarnings("error")

X, y = regression(3000)
SHUFFLED = np.random.default_rng(0).integers(0, 30, len(X))
y = y + SHUFFLED * X[:, 0] / 10


@pytest.mark.parametrize("groups", [SHUFFLED, np.sort(SHUFFLED)], ids=["shuffled", "in runs"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (gg.LinearRegression, {}),
        (gg.LinearRegression, {"alpha": 5.0, "fit_intercept": False}),
        (gg.Ridge, {}),
    ],
)
def test_batched_fits_equal_fits_alone(groups, kind, settings, device):
    models = gg.fit_many(kind(device=device, **settings), X, y, groups=groups)
    assert list(models) == list(range(30)) and not models.failures
    assert len({model.report_.to_dict()["run_id"] for model in models.values()}) == 1
    assert traffic(models[0])["passes"] == 2  # the ranges, and the products
    for group, model in models.items():
        rows = groups == group
        alone = kind(device="cpu", **settings).fit(X[rows], y[rows])
        assert_alike(model, alone, 1e-11)
        assert gap(model.set_params(device="cpu").predict(X), alone.predict(X)) < 1e-11


def test_partitions_and_batches_of_groups_change_no_bit(device, monkeypatch):
    def bits(rows=X, **placement):
        models = gg.fit_many(gg.LinearRegression(**placement), rows, y, groups=np.sort(SHUFFLED))
        return [fitted_bits(model) for model in models.values()]

    expected = bits(device=device)
    monkeypatch.setattr(batching, "_MOST_SUMS", 28 * 11)
    assert bits(device="emulated:3" if device == "emulated" else device, partitions=5) == expected
    assert device == "cpu" or bits(on_device(X, device)) == expected


def test_a_batched_model_is_like_any_other(tmp_path):
    rows, Y = X.astype("float32"), np.column_stack([y, np.sin(y)])
    models = gg.fit_many(gg.LinearRegression(device="cpu"), rows, Y, groups=SHUFFLED)
    models[3].save(tmp_path / "model")
    assert fitted_bits(gg.load(tmp_path / "model")) == fitted_bits(models[3])
    models[3].partial_fit(rows[SHUFFLED == 4], Y[SHUFFLED == 4])
    both = np.isin(SHUFFLED, [3, 4])
    assert_alike(models[3], gg.LinearRegression(device="cpu").fit(rows[both], Y[both]), 1e-4)


def test_bad_groups_are_reported_and_harm_no_other(device):
    rows, targets, estimator = X.copy(), y.copy(), gg.LinearRegression(device=device)
    rows[np.argmax(SHUFFLED == 2), 1] = np.nan  # its first row, about which the others are summed
    targets[np.flatnonzero(SHUFFLED == 5)[7]] = np.inf
    rows[SHUFFLED == 7, 4] = rows[SHUFFLED == 7, 0]
    with pytest.warns((FitFailedWarning, LinAlgWarning)) as caught:
        models = gg.fit_many(estimator, rows, targets, groups=SHUFFLED)
    assert [warning.category for warning in caught] == [LinAlgWarning, FitFailedWarning]
    assert "2 of 30 groups failed; the first is 2" in str(caught[1].message)
    assert list(models.failures) == [2, 5] and "infinite" in str(models.failures[5])
    assert 2 not in models and len(models) == 28 and models[7].rank_ == 4
    with pytest.raises(KeyError, match="group 2 failed"):
        models[2]
    assert_alike(models[9], estimator.fit(X[SHUFFLED == 9], y[SHUFFLED == 9]), 1e-11)


@pytest.mark.parametrize("size", [1e-12, 1e9, 1e150])
def test_one_groups_units_cost_nobody_digits(size):
    rows = np.where((SHUFFLED == 1)[:, None], size * X, X)
    models = gg.fit_many(gg.LinearRegression(device="cpu"), rows, y, groups=SHUFFLED)
    for group in (0, 1):
        alone = gg.LinearRegression(device="cpu").fit(rows[group == SHUFFLED], y[group == SHUFFLED])
        assert_alike(models[group], alone, 1e-11)


@pytest.mark.parametrize("size", [1e6, 1e30])
@pytest.mark.parametrize("in_target", [False, True])
def test_one_wild_cell_sends_no_other_group_out_of_the_batch(size, in_target, device):
    rows, targets, wild = X.copy(), y.copy(), np.flatnonzero(SHUFFLED == 1)[9]
    (targets if in_target else rows[:, 2])[wild] = size
    estimator = gg.LinearRegression(device=device)
    models, clean = (gg.fit_many(estimator, *t, groups=SHUFFLED) for t in [(rows, targets), (X, y)])
    others = [group for group in models if group != 1]
    assert len({models[group].report_.to_dict()["run_id"] for group in others}) == 1
    assert all(fitted_bits(models[group]) == fitted_bits(clean[group]) for group in others)
    assert_alike(models[1], estimator.fit(rows[SHUFFLED == 1], targets[SHUFFLED == 1]), 1e-10)


@pytest.mark.parametrize("library", ["pyarrow", "pandas", "polars"])
@pytest.mark.parametrize("estimator", [gg.LinearRegression(), linear_model.Ridge(0)], ids=str)
def test_a_frames_columns_may_name_the_groups_and_the_target(library, estimator):
    module = pytest.importorskip(library)
    shops = np.array(["north", "east", "west"])[SHUFFLED % 3]
    columns = {"shop": shops, **dict(zip("abcde", X.T, strict=True)), "sales": y}
    table = pa.table(columns) if module is pa else module.DataFrame(columns)
    models = gg.fit_many(estimator, table, "sales", groups="shop")
    assert list(models) == ["east", "north", "west"]
    assert models["west"].feature_names_in_.tolist() == list("abcde")
    expected = linear_model.LinearRegression().fit(X[shops == "west"], y[shops == "west"])
    assert gap(models["west"].coef_, expected.coef_) < 1e-11


def test_several_columns_make_groups_of_tuples():
    shops, years = np.array(["north", "east"])[SHUFFLED % 2], 2020 + SHUFFLED % 3 * (SHUFFLED % 2)
    table = pa.table({"shop": shops, "year": years, "x": X[:, 0], "sales": y})
    models = gg.fit_many(gg.LinearRegression(device="cpu"), table, "sales", groups=["shop", "year"])
    assert list(models) == [("east", 2020), ("east", 2021), ("east", 2022), ("north", 2020)]
    rows = (shops == "east") & (years == 2020)
    assert gap(models["east", 2020].coef_, np.polyfit(X[rows, 0], y[rows], 1)[:1]) < 1e-11


def test_other_estimators_run_on_a_pool(device):
    gg.set_config(threads=3)
    groups, labels = SHUFFLED % 5, y > np.median(y)
    labels[groups == 3] = True
    estimator = gg.LogisticRegression(device=device)
    with pytest.warns(FitFailedWarning, match="the first is 3: y needs at least 2 classes"):
        models = gg.fit_many(estimator, X, labels, groups=groups)
    assert list(models) == [0, 1, 2, 4] and not hasattr(estimator, "coef_")
    for group, model in models.items():
        alone = estimator.fit(X[groups == group], labels[groups == group])
        assert fitted_bits(model) == fitted_bits(alone)


FIRST_FITS = """
import threading, time
import numpy as np
import gpugnok as gg
from gpugnok.fallback.runtime import jit

X, models, compiled = np.random.default_rng(0).normal(size=(50, 5)), [], jit.compiled
second = threading.Thread(target=lambda: models.append(gg.PCA(device="cpu").fit(X)))

def slowly(function):
    if function.__name__ == "_add_gram":
        second.start()
        second.join(2)
    return compiled(function)

jit.compiled = slowly
gg.PCA(device="cpu").fit(X)
second.join()
assert models
"""


@pytest.mark.host_only
def test_a_thread_waits_for_a_cpu_kernel_that_another_is_still_importing():
    subprocess.run([sys.executable, "-c", FIRST_FITS], check=True, timeout=200)


def test_a_pipeline_needs_no_target():
    steps = pipeline.make_pipeline(preprocessing.StandardScaler(), gg.PCA(2, device="cpu"))
    models = gg.fit_many(steps, X, groups=SHUFFLED % 2)
    assert gap(models[1].transform(X), steps.fit(X[SHUFFLED % 2 == 1]).transform(X)) == 0


def test_a_fault_at_every_launch_of_the_batched_pass(accelerator):
    estimator = gg.LinearRegression(device=accelerator)
    expected = gg.fit_many(estimator, X, y, groups=SHUFFLED)
    for after in range(traffic(expected[0])["launches"]):
        with (
            gg.config_context(on_fault="fallback"),
            gg.testing.inject_fault("oom", after),
            pytest.warns(gg.FallbackWarning),
        ):
            assert_alike(gg.fit_many(estimator, X, y, groups=SHUFFLED)[9], expected[9], 1e-11)


@pytest.mark.parametrize("estimator", [gg.LinearRegression(), gg.LogisticRegression()], ids=str)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": SHUFFLED[:9]}, "groups has 9 rows, but X has 3000"),
        ({"y": y[:9]}, "y has 9"),
        ({"groups": np.where(SHUFFLED == 4, np.nan, SHUFFLED)}, "groups is NaN"),
        ({"groups": "shop"}, "only if X is a frame"),
    ],
)
def test_a_mistake_in_the_whole_call_is_an_error(estimator, change, message):
    with pytest.raises(gg.InputError, match=message):
        gg.fit_many(estimator, X, **{"y": y, "groups": SHUFFLED, **change})
