"""CuPy arrays and cuDF columns wherever a user may pass them, on the software driver."""

from decimal import Decimal
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sklearn
from sklearn.metrics import make_scorer, matthews_corrcoef, silhouette_score
from sklearn.model_selection import GroupKFold
from sklearn.pipeline import make_pipeline

import gpugnok as gg
from tests.support.every_model import bits, partitions, table
from tests.support.software_driver import Card, isolated, plug_in

pytestmark = pytest.mark.host_only

X, Y, WEIGHTS = table(200)
LABELS, GROUPS = (Y > 0).astype("int64"), np.arange(len(X)) % 4


def on_card(values):
    """A CuPy array. Picking its rows takes one of CuPy's kernels, so the host does that."""
    import cupy

    class Rows(cupy.ndarray):
        def __getitem__(self, numbers):
            return on_card(self.get()[numbers])

    array = cupy.asarray(values)
    return Rows(array.shape, array.dtype, array.data, array.strides)


class Series:
    """A column as cuDF 26.10 shows it, which needs a card: only numbers have an array interface."""

    def __init__(self, values):
        self._values = values if isinstance(values, pa.Array) else pa.array(values)
        kind = self._values.type
        plain = pa.types.is_floating(kind) or pa.types.is_integer(kind)
        self.dtype = np.dtype(kind.to_pandas_dtype()) if plain else SimpleNamespace()
        self.has_nulls = bool(self._values.null_count)
        self._array = on_card(self._values.fill_null(0).to_numpy()) if plain else None

    @property
    def __cuda_array_interface__(self):
        if pa.types.is_dictionary(self._values.type):
            raise TypeError("no interface for categories")
        return self._array.__cuda_array_interface__ | ({"mask": self} if self.has_nulls else {})

    def __array__(self, dtype=None, copy=None):
        raise TypeError("no implicit conversion")

    def to_cupy(self):
        raise AssertionError("the column was copied")

    def to_arrow(self):
        return self._values

    def to_pandas(self):
        return self._values.to_pandas()


class DataFrame:
    __array__, to_cupy = Series.__array__, Series.to_cupy

    def __init__(self, columns, index=None):
        self._columns, self.columns, self.index = columns, list(columns), index

    def __getitem__(self, name):
        return self._columns[name]

    def to_arrow(self, preserve_index=None):
        return pa.table({name: column.to_arrow() for name, column in self._columns.items()})


@isolated
def test_arrays_of_any_type_and_stride_are_used_on_their_own_card():
    import cupy

    machine = plug_in(Card(), Card())
    whole = (100 * X).astype("int32")
    with cupy.cuda.Device(1):
        views = [cupy.asarray(X), cupy.asarray(whole)[::-2, 1:], cupy.asarray(X.T.copy()).T]
    for rows, values in zip(views, [X, whole[::-2, 1:], X], strict=True):
        model = gg.KMeans(3, max_iter=2, random_state=0).fit(rows)
        assert partitions(model, "device") == ["cuda:1"]
        assert bits(model) == bits(sklearn.clone(model).set_params(device="emulated").fit(values))
        np.testing.assert_array_equal(model.predict(rows).get(), model.labels_)
    assert not machine.cards[0].launches


@isolated
def test_rows_that_the_users_stream_is_still_writing_are_waited_for():
    import cupy

    plug_in(Card())
    source, rows = cupy.asarray(X), cupy.empty_like(cupy.asarray(X))
    cupy.cuda.Device().synchronize()
    writer = cupy.cuda.Stream(non_blocking=True)
    rows.data.copy_from_device_async(source.data, X.nbytes, writer)
    assert bits(gg.PCA(3).fit(rows)) == bits(gg.PCA(3).fit(X))


def searched(estimator, grid, *data, groups=None, **options):
    search = gg.GridSearch(estimator, grid, **options).fit(*data, groups=groups)
    return search.cv_results_["mean_test_score"].tolist(), search.score(*data)


@isolated
def test_groups_and_splits_may_be_on_a_card():
    plug_in(Card())
    job = gg.LinearRegression(), {"alpha": [1.0]}
    expected = searched(*job, X, Y, groups=GROUPS, cv=GroupKFold(2))
    names = pa.array(np.array(list("abcd"))[GROUPS])
    for groups in (on_card(GROUPS), Series(GROUPS), Series(names.dictionary_encode())):
        assert searched(*job, on_card(X), on_card(Y), groups=groups, cv=GroupKFold(2)) == expected
    splits = [tuple(map(on_card, split)) for split in GroupKFold(2).split(X, groups=GROUPS)]
    assert searched(*job, on_card(X), Y, cv=splits) == expected

    models = [gg.fit_many(job[0], on_card(X), Y, groups=g) for g in (on_card(GROUPS), GROUPS)]
    np.testing.assert_array_equal(models[0][3].coef_, models[1][3].coef_)


@isolated
def test_scorers_written_for_numpy_take_rows_on_a_card():
    plug_in(Card())
    # Left to choose, a model would score the few host rows on the CPU, whose last bits differ.
    logistic = gg.LogisticRegression(device="cuda"), {"C": [1.0]}
    pipeline = make_pipeline(gg.PCA(3, device="cuda"), logistic[0]), {"pca__n_components": [3]}
    own = make_scorer(lambda truth, found: matthews_corrcoef(truth, found))
    for job, scoring in [
        (logistic, "matthews_corrcoef"),
        (logistic, "neg_brier_score"),
        (logistic, own),
        (pipeline, "average_precision"),
    ]:
        found = searched(*job, on_card(X), on_card(LABELS), scoring=scoring)
        assert found == searched(*job, X, LABELS, scoring=scoring), scoring

    def silhouette(model, rows):
        return silhouette_score(rows, model.predict(rows))

    job = gg.KMeans(3), {"max_iter": [2]}
    assert searched(*job, on_card(X), scoring=silhouette) == searched(*job, X, scoring=silhouette)


@isolated
def test_a_scorer_written_for_cupy_still_gets_cupy():
    plug_in(Card())
    job = gg.LogisticRegression(), {"C": [1.0]}
    accuracy = make_scorer(lambda truth, found: np.mean(truth.get() == found.get()))
    found = searched(*job, on_card(X), on_card(LABELS), scoring=accuracy)
    np.testing.assert_allclose(np.hstack(found), np.hstack(searched(*job, X, LABELS)))


@pytest.mark.parametrize("model", [gg.PCA(3), gg.KMeans(3, max_iter=2, random_state=0)])
@pytest.mark.skipif(not find_spec("polars"), reason="Polars is not installed")
@isolated
def test_set_output_gives_host_frames_for_rows_on_a_card(model):
    plug_in(Card())
    expected = model.fit_transform(on_card(X)).get()
    with sklearn.config_context(transform_output="polars"):
        np.testing.assert_array_equal(model.transform(on_card(X)).to_numpy(), expected)
    model.set_output(transform="pandas")
    expected = pd.DataFrame(expected, columns=model.get_feature_names_out())
    pd.testing.assert_frame_equal(model.fit_transform(on_card(X)), expected)

    index = np.arange(len(X))[::-1]
    frame = DataFrame(dict(enumerate(map(Series, X.T))), Series(index))
    pd.testing.assert_frame_equal(model.transform(frame), expected.set_axis(index))


@isolated
def test_cudf_columns_of_any_type_are_targets_and_weights():
    plug_in(Card())
    rows, cents = on_card(X), np.rint(100 * Y).astype(int)
    decimals = Series([Decimal(int(cent)) / 4 for cent in cents])
    for y in (decimals, Series(pa.array(cents / 4).dictionary_encode())):
        weights = Series([Decimal(int(weight)) for weight in WEIGHTS])
        model = gg.LinearRegression().fit(rows, y, sample_weight=weights)
        expected = gg.LinearRegression().fit(rows, cents / 4, sample_weight=WEIGHTS)
        assert bits(model) == bits(expected)
        for truth in (y, DataFrame({"y": decimals})):
            assert model.score(rows, truth) == expected.score(rows, cents / 4)

    words = pa.array(np.array(["no", "yes"])[LABELS])
    expected = gg.LogisticRegression().fit(rows, LABELS)
    for y in (Series(words), Series(words.dictionary_encode())):
        for given in (y, DataFrame({"y": y})):
            model = gg.LogisticRegression().fit(rows, given)
            assert (list(model.classes_), bits(model)) == (["no", "yes"], bits(expected))
            assert model.score(rows, given) == expected.score(rows, LABELS)
        with pytest.raises(gg.InputError, match=r"y is not a table of numbers.*'(no|yes)'"):
            gg.LinearRegression().fit(rows, y)

    gapped = Series(pa.array(LABELS, mask=np.arange(len(X)) == 17))
    for model in (gg.LinearRegression(), gg.LogisticRegression()):
        with pytest.raises(gg.InputError, match="row 17"):
            model.fit(rows, gapped)


@isolated
def test_cupys_sparse_matrices_are_checked_and_scored_on_their_card():
    plug_in(Card())
    import cupy
    from cupyx.scipy import sparse as cupy_sparse
    from scipy import sparse

    rows = sparse.csr_matrix(X * (X > 0.5))
    expected = gg.LogisticRegression().fit(rows, LABELS)
    for host in (rows, rows.tocsc()):
        # CuPy's constructor loads cuSPARSE, which the software driver does not stand in for.
        given = object.__new__(getattr(cupy_sparse, f"{host.format}_matrix"))
        arrays = map(cupy.asarray, (host.data, host.indices, host.indptr))
        given.data, given.indices, given.indptr, given._shape = *arrays, host.shape
        model = gg.LogisticRegression().fit(given, LABELS)
        assert bits(model) == bits(expected)
        assert isinstance(found := model.predict_proba(given), cupy.ndarray)
        assert np.array_equal(found.get(), expected.predict_proba(rows))
        given.indices = cupy.asarray(given.indices.get() + 10**6)
        with pytest.raises(gg.InputError, match="corrupt sparse matrix"):
            model.predict(given)
