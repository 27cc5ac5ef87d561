"""Small batches on the host, which a prepared predictor scores."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.exceptions import NotFittedError

import gpugnok as gg
from gpugnok.engine.placement import Placement
from tests.support import every_model

pytestmark = pytest.mark.filterwarnings("ignore:no convergence")

X, Y, _ = every_model.table(1500)
MANY = np.array(list("abcdefghijk"))[(Y * 2).astype(int) % 11]
_trees = {"n_estimators": 8, "max_depth": 3, "random_state": 0}
MODELS = {
    **{name: (make, every_model.labels_for(name, Y)) for name, make in every_model.MODELS.items()},
    "multinomial": (gg.LogisticRegression, MANY),
    "poisson": (gg.PoissonRegressor, np.abs(Y)),
    "boosted-classes": (partial(gg.GradientBoostingClassifier, **_trees), Y > 0),
}
METHODS = "predict", "predict_proba", "predict_log_proba", "decision_function", "transform"


@cache
def _fitted(name):
    make, y = MODELS[name]
    return make(device="cpu").fit(X, y)


def fitted(name):
    return copy.deepcopy(_fitted(name))


def assert_same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def forbid_placement(monkeypatch):
    monkeypatch.setattr(Placement, "plan", lambda *_: pytest.fail("the rows were placed"))


@pytest.mark.parametrize("name", MODELS)
def test_small_batches_get_the_bits_of_a_large_one_without_placement(name, monkeypatch):
    model = fitted(name)
    calls = [getattr(model, method) for method in METHODS if hasattr(model, method)]
    expected = [call(X) for call in calls]
    for call, whole in zip(calls, expected, strict=True):
        assert_same(call(X[:2]), whole[:2])
    forbid_placement(monkeypatch)
    for call, whole in zip(calls, expected, strict=True):
        parts = [slice(at, at + 1) for at in range(20)] + [slice(7, 47), slice(0, 1024)]
        for part, found in [(part, call(X[part])) for part in parts]:
            assert_same(found, whole[part])
        assert_same(call(np.asfortranarray(X[:5])), whole[:5])
        assert_same(call(pd.DataFrame(X[:5])), whole[:5])


def test_each_type_of_rows_has_its_own_kernels():
    model, doubles = fitted("linear"), X.astype(float)
    for rows in (X, doubles, X, doubles, X.astype(int), doubles.tolist(), X.astype(">f4")):
        assert_same(model.predict(rows[:3]), model.predict(rows)[:3])


@pytest.mark.parametrize("kind", [gg.LogisticRegression, MODELS["boosted-classes"][0]])
def test_frames_are_bound_by_name_and_by_value(kind, monkeypatch):
    frame = pd.DataFrame({"a": np.where(X[:, 2] > 1, np.nan, X[:, 0]), "n": X[:, 1].astype(int)})
    frame["text"], frame["level"] = MANY, pd.Categorical(np.where(X[:, 3] > 0, "up", None))
    model = kind(device="cpu").fit(gg.Dataset(frame.fillna({"a": 0}), device="cpu"), Y > 0)
    frame = frame.fillna({"a": 0}) if kind is gg.LogisticRegression else frame
    whole = model.predict_proba(frame)
    model.predict_proba(frame[:1])
    forbid_placement(monkeypatch)
    for at in range(0, 60, 3):
        rows = frame[at : at + 1 + at % 2]
        pl = pytest.importorskip("polars")
        others = pa.table(rows), pl.from_pandas(rows), pa.table(rows).to_pylist()
        for form in (rows, rows.iloc[:, ::-1], *others):
            assert_same(model.predict_proba(form), whole[at : at + len(rows)])
    with pytest.warns(UserWarning, match="training did not see, such as 'new'"):
        unseen = model.predict_proba(frame[:1].assign(text="new"))
    assert_same(unseen, model.predict_proba(frame[:1].assign(text=None)))
    with pytest.raises(gg.InputError, match="no column 'n'"):
        model.predict(frame[:1].rename(columns={"n": "m"}))


@pytest.mark.parametrize("encoded", [False, True])
@pytest.mark.parametrize("kind", ["f4", "f8", "f2", "i1", "u8", "?", "Int64", "float32[pyarrow]"])
def test_columns_of_any_type_are_read_as_in_a_large_frame(kind, encoded):
    frame = pd.DataFrame({"a": X[:, 0], "b": np.abs(X[:, 1] * 3).round(), "c": X[:, 2]})
    model = gg.LinearRegression(device="cpu")
    if encoded:
        frame["c"] = (X[:, 2] * 2).astype(int)
        model.fit(gg.Dataset(frame, categorical=["c"], device="cpu"), Y)
    else:
        model.fit(frame, Y)
    frame = frame.astype({"b": kind}).assign(unused="text")
    for form in (frame, pa.table(frame)):
        whole = model.predict(form)
        for at in range(4):
            assert_same(model.predict(form[at : at + 2]), whole[at : at + 2])


@pytest.mark.parametrize("name", ["poisson", "boosting"])
def test_offsets_are_added(name):
    model = fitted(name)
    plain, shifted = model.predict(X), model.predict(X, offset=X[:, 5])
    for at in range(3):
        assert_same(model.predict(X[at:9], offset=X[at:9, 5]), shifted[at:9])
        assert_same(model.predict(X[at:9]), plain[at:9])


@pytest.mark.parametrize("name", MODELS)
def test_bad_rows_are_refused_and_leave_no_trace(name):
    model = fitted(name)
    for call in [getattr(model, m) for m in ("predict", "transform") if hasattr(model, m)]:
        before, bad = call(X[:2]), X[:2].copy()
        bad[1, 3] = np.inf
        with pytest.raises(gg.InputError, match="column 3"):
            call(bad)
        with pytest.raises(gg.InputError, match="X has 7 features"):
            call(X[:2, :7].copy())
        assert_same(call(X[:2]), before)


def _double(array):
    array *= 2


@pytest.mark.parametrize(
    ("name", "method", "change"),
    [
        ("linear", "predict", lambda m: m.fit(X, -Y)),
        ("linear", "predict", lambda m: m.partial_fit(X, -Y)),
        ("linear", "predict", lambda m: setattr(m, "intercept_", 5.0)),
        ("logistic", "predict_proba", lambda m: _double(m.coef_)),
        ("logistic", "predict", lambda m: setattr(m, "classes_", np.array(["no", "yes"]))),
        ("kmeans", "transform", lambda m: _double(m.cluster_centers_[1])),
        ("pca", "transform", lambda m: m.set_params(whiten=True)),
        ("mlp", "predict", lambda m: _double(m.coefs_[1])),
        ("mlp", "predict", lambda m: m.intercepts_.__setitem__(1, m.intercepts_[1] + 1)),
        ("boosting", "predict", lambda m: m.set_params(warm_start=True, n_estimators=3).fit(X, Y)),
    ],
)
def test_a_changed_model_predicts_anew(name, method, change):
    model = fitted(name)
    call = getattr(model, method)
    before = [call(X[:4]) for _ in range(2)][-1]
    change(model)
    assert before.tobytes() != call(X[:4]).tobytes()
    assert_same(call(X[:4]), call(X)[:4])


def test_columns_that_are_renamed_in_place_are_bound_anew():
    frame = pd.DataFrame(X[:, :2], columns=["a", "b"])
    model = gg.LinearRegression(device="cpu").fit(frame, Y)
    model.predict(frame[:4])
    model.feature_names_in_[:] = "b", "a"
    assert_same(model.predict(frame[:4]), model.predict(frame)[:4])


def test_a_named_device_is_honoured(monkeypatch):
    model = fitted("linear")
    model.predict(X[:1])
    asked = []

    def plan(source, weights, partitions, device):
        asked.append(device)
        raise gg.DeviceError("absent")

    monkeypatch.setattr(Placement, "plan", plan)
    with gg.config_context(on_fault="raise"), pytest.raises(gg.DeviceError):
        model.set_params(device="cuda").predict(X[:1])
    assert asked == ["cuda"]


def test_an_unfitted_model_says_so():
    with pytest.raises(NotFittedError):
        gg.LogisticRegression().predict(X[:1])


def test_the_predictor_is_not_pickled_and_keeps_nothing_alive():
    model = fitted("logistic")
    before = pickle.dumps(model)
    for _ in range(2):
        model.predict(X[:1])
    assert pickle.dumps(model) == before
    watched = weakref.ref(model), weakref.ref(model.coef_)
    del model
    gc.collect()
    assert [reference() for reference in watched] == [None, None]


@pytest.mark.parametrize("name", ["linear", "boosting", "mlp", "kmeans"])
def test_threads_share_a_model(name):
    model = fitted(name)
    whole = model.predict(X)
    with ThreadPoolExecutor(6) as pool:
        parts = pool.map(lambda at: model.predict(X[at : at + 1000]), range(300))
        for at, found in enumerate(parts):
            assert_same(found, whole[at : at + 1000])
