"""Sparse input: every format gives the dense table's model, and a corrupt one gets an error."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import gpugnok as gg
from gpugnok.data.inputs import as_table
from gpugnok.engine.executors.contexts import DeviceContext
from gpugnok.engine.memory.sparse_rows import SparseRows
from gpugnok.kernels.runtime.stream import Traffic
from gpugnok.testing import inject_fault
from tests.support import every_model
from tests.support.every_model import MODELS, bits, fitted, partitions

pytestmark = pytest.mark.filterwarnings("ignore:no convergence in 2 epochs")


def table(rows):
    X, y, weights = every_model.table(rows)
    X[np.abs(X) < 0.8] = 0
    X[::7] = 0
    return X, y, weights


def read(X, categorical=None):
    rows = as_table(X, None, categorical)
    dense = np.empty((rows.count, rows.width), rows.dtype)
    rows.on_host(Traffic()).read_into(0, dense)
    return dense


def outputs(model, X):
    methods = (name for name in ("predict_proba", "transform", "predict") if hasattr(model, name))
    return getattr(model, next(methods))(X)


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
def test_every_format_is_read_as_its_dense_table(format, kind):
    X = table(40)[0]
    for dtype in ("float32", "float64", "int8", "bool"):
        found = read(getattr(sparse, f"{format}_{kind}")(X.astype(dtype)))
        assert np.array_equal(found, X.astype(dtype))
        assert found.dtype == ("float32" if dtype == "float32" else "float64")


@pytest.mark.parametrize("index", ["int32", "int64"])
def test_unsorted_and_repeated_entries_are_summed_and_the_matrix_is_left_alone(index):
    X = sparse.csr_array(([1.0, 2, 4, 8, 16], [2, 0, 2, 1, 1], [0, 3, 3, 5]), (3, 4))
    X.indices, X.indptr = X.indices.astype(index), X.indptr.astype(index)
    X.has_canonical_format = True
    assert read(X).tolist() == [[2, 0, 5, 0], [0, 0, 0, 0], [0, 24, 0, 0]]
    assert X.indices.tolist() == [2, 0, 2, 1, 1]
    assert X.data.tolist() == [1, 2, 4, 8, 16]


def _set(name, at, value):
    return lambda X: getattr(X, name).__setitem__(at, value)


def _cut(name):
    return lambda X: setattr(X, name, getattr(X, name)[:-2])


_DAMAGE = [
    _set("indices", 3, 10**9),
    _set("indices", 3, -1),
    _set("indptr", 2, 10**9),
    _set("indptr", -1, 10**9),
    _set("indptr", 0, -5),
    *map(_cut, ["indptr", "indices", "data"]),
    lambda X: setattr(X, "indices", X.indices + 0.5),
]


@pytest.mark.parametrize(
    ("format", "damage"),
    [
        *((format, damage) for format in ("csr", "csc", "bsr") for damage in _DAMAGE),
        ("coo", _set("row", 3, 10**9)),
        ("coo", _set("col", 3, -1)),
        ("coo", _cut("data")),
        ("dia", _cut("offsets")),
        ("lil", lambda X: X.rows[1].append(7)),
        ("lil", lambda X: (X.rows[0].append(99), X.data[0].append(1.0))),
    ],
)
def test_a_corrupt_matrix_is_refused(format, damage):
    dense, y, _ = table(40)
    X = sparse.coo_array(dense).asformat(format)
    damage(X)
    with pytest.raises(gg.InputError, match="X is a corrupt sparse matrix"):
        gg.LinearRegression(device="cpu").fit(X, y)


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (np.inf, "infinite")])
def test_an_entry_that_is_not_finite_is_named(value, cause):
    X, y, _ = table(40)
    model = gg.LinearRegression(device="cpu").fit(X, y)
    X[9, 3] = value
    for call in (model.predict, lambda rows: model.fit(rows, y)):
        with pytest.raises(gg.InputError, match=f"column 3 has 1 {cause}.* first in row 9"):
            call(sparse.csr_array(X))


@pytest.mark.parametrize("name", MODELS)
def test_sparse_rows_give_the_dense_model_and_are_never_expanded_whole(name, monkeypatch):
    X, y, weights = table(5000)
    rows, dense = sparse.csr_array(X), fitted(name, X, y, weights, device="cpu")
    asked, read_into = [0], SparseRows.read_into
    monkeypatch.setattr("gpugnok.engine.executors.host.PIECE_BYTES", 1)
    monkeypatch.setattr(
        SparseRows, "read_into", lambda *a: (asked.append(len(a[2])), read_into(*a))
    )
    model = fitted(name, rows, y, weights, device="cpu")
    np.testing.assert_allclose(outputs(model, rows), outputs(dense, X), atol=2e-3)
    assert max(asked) <= 1024
    if name != "mlp":  # its batches follow the partitions
        assert bits(fitted(name, rows, y, weights, device="cpu", partitions=3)) == bits(model)


@pytest.mark.parametrize("name", MODELS)
def test_devices_give_the_same_bits_resident_or_streamed(name, monkeypatch):
    X, y, weights = table(2200)
    rows, where = sparse.csr_array(X), {"device": "emulated:2", "partitions": 2}
    whole = fitted(name, rows, y, weights, **where)
    on_cpu = fitted(name, rows, y, weights, device="cpu", partitions=2)
    np.testing.assert_allclose(outputs(whole, rows), outputs(on_cpu, X), atol=2e-3)
    monkeypatch.setattr(DeviceContext, "_piece_bytes", 1)
    assert bits(fitted(name, rows, y, weights, **where)) == bits(whole)
    monkeypatch.setattr("gpugnok.engine.placement.device_room", lambda device: 0)
    monkeypatch.setattr("gpugnok.engine.executors.device._WORTH_STREAMING", 0)
    streamed = fitted(name, rows, y, weights, **where)
    assert all(partitions(streamed, "streamed"))
    assert bits(streamed) == bits(whole)


@pytest.mark.parametrize("name", ["logistic", "linear", "kmeans"])
def test_a_fault_at_every_launch_leaves_the_model_right(name):
    X, y, _ = table(300)
    rows = sparse.csr_array(X.astype("float64"))
    expected = fitted(name, rows, y, device="emulated")
    for after in range(expected.report_.to_dict()["traffic"]["launches"]):
        with (
            pytest.warns(gg.FallbackWarning),
            gg.config_context(on_fault="fallback"),
            inject_fault(("oom", "lost")[after % 2], after),
        ):
            model = fitted(name, rows, y, device="emulated")
        model.set_params(device="cpu")
        np.testing.assert_allclose(outputs(model, rows), outputs(expected, rows), atol=1e-9)


def frame(rows=600):
    generator = np.random.default_rng(0)
    level = generator.integers(0, 30, rows)
    columns = {"level": level.astype(str).astype(object) + "x", "x": generator.normal(size=rows)}
    return pd.DataFrame(columns), columns["x"] + level % 3


@pytest.mark.parametrize("name", MODELS)
def test_a_default_column_transformer_feeds_every_model(name):
    X, y = frame()
    encode = make_column_transformer((OneHotEncoder(), ["level"]), remainder="passthrough")
    rows, y = encode.fit_transform(X), every_model.labels_for(name, y)
    assert sparse.issparse(rows)
    more = {"alpha": 1.0} if name == "linear" else {}
    pipeline = make_pipeline(encode, MODELS[name](device="cpu", **more)).fit(X, y)
    dense = MODELS[name](device="cpu", **more).fit(rows.toarray(), y)
    np.testing.assert_allclose(outputs(pipeline, X), outputs(dense, rows.toarray()), atol=2e-3)


def test_pandas_sparse_columns_stay_sparse_beside_other_kinds():
    X, y = frame()
    dense, rows = (pd.get_dummies(X, sparse=kept) for kept in (False, True))
    assert as_table(rows).sparse is not None
    assert np.array_equal(read(rows), dense.to_numpy(float))
    gaps = np.where(y > 1, y, np.nan)
    dense = dense.assign(text="t" + X["level"].str[0], gaps=gaps)
    rows = rows.assign(text="t" + X["level"].str[0], gaps=pd.arrays.SparseArray(gaps))
    models = [fitted("boosting", own, y, device="cpu") for own in (dense, rows)]
    assert bits(models[0]) == bits(models[1])
    assert np.array_equal(models[0].predict(rows[rows.columns[::-1]]), models[0].predict(dense))


def test_a_sparse_column_may_be_categorical():
    X, y, _ = table(600)
    X[:, 2] = np.rint(X[:, 2])
    data = [gg.Dataset(own, y, categorical=[2], device="cpu") for own in (X, sparse.csr_array(X))]
    assert bits(fitted("boosting", data[0])) == bits(fitted("boosting", data[1]))


@pytest.mark.parametrize("device", ["cpu", "emulated"])
def test_a_dataset_takes_more_rows_of_either_kind(device):
    X, y, _ = table(2200)
    rows, y = sparse.csr_array(X), y > 0
    data = gg.Dataset(rows[:1100], y[:1100], device=device)
    data.append(X[1100:1500], y[1100:1500]).append(rows[1500:].tocoo(), y[1500:])
    model = gg.LogisticRegression().fit(data)
    assert bits(model) == bits(gg.LogisticRegression(device=device).fit(rows, y))
    assert np.array_equal(model.predict(data), model.predict(rows))


@pytest.mark.parametrize("scoring", ["accuracy", "matthews_corrcoef"])
@pytest.mark.parametrize("piped", [False, True])
def test_a_search_scores_sparse_rows_as_it_does_dense_ones(scoring, piped):
    X, y, _ = table(900)
    model, name = gg.LogisticRegression(device="cpu"), "logisticregression__C" if piped else "C"
    search = gg.GridSearch(
        make_pipeline(model) if piped else model, {name: [1e-3, 1]}, scoring=scoring, cv=3
    )
    dense, found = (
        search.fit(own, y > 0).cv_results_["mean_test_score"] for own in (X, sparse.coo_matrix(X))
    )
    np.testing.assert_allclose(found, dense, atol=5e-3)
