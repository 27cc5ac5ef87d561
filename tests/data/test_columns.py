"""Columns as they come: text, dates, decimals and NULLs, encoded from the training rows alone."""

import datetime as dt
import pickle
import tracemalloc
import warnings
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from sklearn import cluster, decomposition, linear_model

import gpugnok as gg
from gpugnok.data.binding import listed
from gpugnok.data.encoding.profile import profile_columns
from gpugnok.data.inputs import as_table
from gpugnok.estimators.loading import from_bytes
from gpugnok.estimators.shared.base import Estimator
from gpugnok.estimators.shared.encoded import fit_encoded
from gpugnok.estimators.storage.model_file import to_bytes
from gpugnok.fixedpoint import AccumulatorOverflow
from gpugnok.kernels.runtime.stream import Traffic
from tests.support.samples import from_device, on_device, traffic

N = 1500
RNG = np.random.default_rng(0)
CITIES = ["Oslo", "東京", "a\0b"]
CITY = RNG.choice(4, N, p=[0.5, 0.3, 0.15, 0.05])  # 3 is NULL
SIZE = np.where(RNG.random(N) < 0.1, np.nan, RNG.normal(50, 5, N))
DAY, FLAG, CENTS = RNG.integers(19_000, 20_000, N), RNG.random(N) < 0.3, RNG.integers(0, 999, N)
Y = np.nan_to_num(SIZE, nan=50) / 5 + 2 * (CITY == 1) + DAY / 500 + FLAG + RNG.normal(size=N)
TABLE = pa.table(
    {
        "size": pa.array(SIZE, from_pandas=True),
        "city": [[*CITIES, None][code] for code in CITY],
        "day": pa.array(DAY.astype("M8[D]")),
        "flag": FLAG,
        "price": [Decimal(int(cents)) / 100 for cents in CENTS],
        "y": Y,
        "high": np.where(np.median(Y) < Y, "yes", "no"),
    }
)
FEATURES = TABLE.column_names[:5]
COLUMNS = [("size", None), *(("city", c) for c in CITIES), *((n, None) for n in FEATURES[2:])]


def by_hand():
    """The model's columns in source units, and how they are standardised."""
    indicators = np.where(CITY[:, None] == 3, np.nan, CITY[:, None] == np.arange(3))
    values = np.column_stack([SIZE, indicators, DAY, FLAG, CENTS / 100])
    mean, deviation = np.nanmean(values, axis=0), np.nanstd(values, axis=0)
    filled = np.where(np.isnan(values), mean, values)
    mean[1:4], deviation[1:4] = 0, 1
    return filled, mean, deviation


FILLED, SHIFT, SCALE = by_hand()
SCALED = (FILLED - SHIFT) / SCALE


def encoded(model, table=TABLE, **options):
    defaults = {"features": FEATURES, "sample_weight": None, "standardize": True, "dtype": None}
    model.missing = fit_encoded(model, table, **defaults | options)
    return model


def reloaded(model):
    return from_bytes(to_bytes(model), "cpu")


def replaced(name, values, table=TABLE):
    return table.set_column(table.column_names.index(name), name, values)


def test_kmeans_matches_scikit_learn_on_columns_encoded_by_hand(device):
    model = encoded(gg.KMeans(3, init=FILLED[:3], tol=0, device=device))
    expected = cluster.KMeans(3, init=SCALED[:3], tol=0).fit(SCALED)
    assert model.missing == np.isnan(SIZE).sum() + (CITY == 3).sum()
    for copy in (model, reloaded(model), pickle.loads(pickle.dumps(model))):
        assert (copy.n_features_in_, list(copy.feature_names_in_)) == (5, FEATURES)
        assert copy._model_columns() == COLUMNS
        np.testing.assert_allclose(
            copy.cluster_centers_, expected.cluster_centers_ * SCALE + SHIFT, atol=1e-9
        )
        np.testing.assert_array_equal(copy.predict(TABLE), expected.labels_)
    assert model.encoded_features_[:2] == ["size", "city=Oslo"]


def test_logistic_regression_and_pca_match_scikit_learn():
    model = reloaded(encoded(gg.LogisticRegression(tol=1e-8), label="high"))
    expected = linear_model.LogisticRegression(tol=1e-10, solver="newton-cholesky").fit(
        SCALED, TABLE["high"]
    )
    np.testing.assert_allclose(model.coef_, expected.coef_ / SCALE, atol=1e-5)
    np.testing.assert_array_equal(model.predict(TABLE), expected.predict(SCALED))
    scores = reloaded(encoded(gg.PCA(3))).transform(TABLE)
    np.testing.assert_allclose(scores, decomposition.PCA(3).fit_transform(SCALED), atol=1e-8)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("intercept", [True, False])
def test_least_squares_has_a_reference_level_so_its_rank_is_full(intercept):
    model = gg.LinearRegression(fit_intercept=intercept)
    model = reloaded(encoded(model, label="y"))
    kept = [at for at in range(7) if at != 1 or not intercept]
    assert model._model_columns() == [COLUMNS[at] for at in kept]
    expected = linear_model.Ridge(0, fit_intercept=intercept, solver="svd").fit(FILLED[:, kept], Y)
    np.testing.assert_allclose(model.coef_, expected.coef_, rtol=1e-7)
    np.testing.assert_allclose(model.predict(TABLE), expected.predict(FILLED[:, kept]), rtol=1e-9)


def other_codes():
    halves = [TABLE["city"].slice(0, 700), TABLE["city"].slice(700)]
    return pa.chunked_array([half.combine_chunks().dictionary_encode() for half in halves])


def with_unused_category():
    frame = TABLE.to_pandas()
    kind = pytest.importorskip("pandas").CategoricalDtype(["unused", *CITIES[::-1]])
    return frame.astype({"city": kind, "day": "datetime64[ms]"})


SPELLINGS = {
    "chunked": lambda: pa.Table.from_batches(TABLE.to_batches(77)),
    "dictionaries": lambda: replaced("city", other_codes()),
    "views": lambda: replaced("city", TABLE["city"].cast(pa.string_view())),
    "time stamps": lambda: replaced("day", TABLE["day"].cast(pa.timestamp("ns", "UTC"))),
    "pandas": lambda: pytest.importorskip("pandas") and TABLE.to_pandas(),
    "pandas categories": lambda: pytest.importorskip("pandas") and with_unused_category(),
    "Polars": lambda: pytest.importorskip("polars").from_arrow(replaced("city", other_codes())),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", SPELLINGS.values(), ids=SPELLINGS)
def test_the_same_values_give_the_same_bits_however_they_are_held(make):
    expected, model = (encoded(gg.KMeans(3, random_state=0), t) for t in (TABLE, make()))
    # Libraries round a decimal to a float differently, by one unit in the last place.
    np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_, rtol=1e-14)
    np.testing.assert_array_equal(model.cluster_centers_[:, 1:4], expected.cluster_centers_[:, 1:4])
    np.testing.assert_array_equal(expected.predict(make()), expected.predict(TABLE))


def test_an_unseen_level_is_missing_with_a_warning():
    model, rows = encoded(gg.KMeans(3, random_state=0)), TABLE.slice(0, 2)
    with pytest.warns(UserWarning, match="'city' has values that training did not see.*'Lima'"):
        unseen = model.transform(replaced("city", [["Lima", "a"]], rows))
    for nulls in (pa.nulls(2), pa.nulls(2, pa.string()), pa.nulls(2, pa.float64())):
        np.testing.assert_array_equal(unseen, model.transform(replaced("city", nulls, rows)))
    assert np.isfinite(model.transform(replaced("day", pa.nulls(2), rows))).all()


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("city", [1], "'city' holds numbers, but it held text"),
        ("size", ["1"], "'size' holds text, but it held numbers"),
        ("size", [dt.date(2024, 1, 1)], "'size' holds dates"),
        ("day", [20240101], "'day' holds no dates"),
        ("day", ["2024-01-01"], "'day' holds no dates"),
        ("size", [[1.0]], "'size' has type list"),
        ("size", [np.inf], "'size' has 1 infinite value"),
    ],
)
def test_a_column_of_another_kind_is_refused_at_prediction(name, values, message):
    with pytest.raises(gg.InputError, match=message):
        encoded(gg.KMeans(2)).predict(replaced(name, [values], TABLE.slice(0, 1)))


def test_rows_of_no_weight_teach_nothing():
    extra = replaced("size", [[1e9]], replaced("city", [["Lima"]], TABLE.slice(0, 1)))
    table = pa.concat_tables([TABLE, extra]).append_column("w", [np.append(np.ones(N), 0)])
    model = encoded(gg.KMeans(3, init=FILLED[:3]), table, sample_weight="w")
    expected = encoded(gg.KMeans(3, init=FILLED[:3]))
    assert model._encoding.key == expected._encoding.key


@pytest.mark.parametrize("scale", [1e-200, 1, 1e300])
def test_the_column_profile_agrees_with_numpy_on_any_number_of_threads(scale):
    rng = np.random.default_rng(1)
    values, weights = rng.normal(size=(40_000, 5)) + 1e4, rng.integers(0, 3, 40_000) / 7
    values[:, 3], values[:20_000, 4], values[::3, 0] = 0.1, np.nan, np.nan
    seen = profile_columns(as_table(values * scale), weights)
    masked = np.ma.masked_invalid(values)
    mean = np.ma.average(masked, 0, weights)
    deviation = np.sqrt(np.ma.average((masked - mean) ** 2, 0, weights))
    np.testing.assert_allclose(seen.mean / scale, mean, rtol=1e-12)
    np.testing.assert_allclose(seen.deviation / scale, deviation, atol=1e-11)
    assert (seen.deviation[3], list(seen.missing)) == (0, list(np.isnan(values).sum(axis=0)))
    with gg.config_context(threads=1):
        again = profile_columns(as_table(np.asfortranarray(values * scale)), weights)
    np.testing.assert_array_equal([again.mean, again.deviation], [seen.mean, seen.deviation])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([f"u{i}" for i in range(N)], "'city' looks like an identifier: it has 1,500 distinct"),
        ([f"u{i % 800}" for i in range(N)], "identifier.*or list it as categorical"),
        (pa.nulls(N, pa.string()), "'city' is NULL in every training row"),
        (pa.nulls(N), "'city' is NULL in every training row"),
    ],
)
def test_a_column_that_cannot_be_categories_is_refused(values, message):
    with pytest.raises(gg.InputError, match=message):
        encoded(gg.KMeans(2), replaced("city", pa.array(values)))


def test_too_many_levels_are_refused_and_numbers_in_text_are_noticed():
    many = pa.table({"x": [f"u{i % 1025}" for i in range(4000)]})
    with pytest.raises(gg.InputError, match="1,025 distinct values, and the limit is 1,024"):
        encoded(gg.KMeans(2), many, features=["x"])
    digits = replaced("city", [[str(i % 9) if i else "?" for i in range(N)]])
    with pytest.warns(UserWarning, match=r"'city' is text that reads as numbers, but for '\?'"):
        encoded(gg.KMeans(2), digits)
    with warnings.catch_warnings(action="error"):
        encoded(gg.KMeans(2), digits, categorical=["city"])


def test_indicators_are_never_all_in_memory():
    table = pa.table({"x": np.arange(40_000) % 500})
    options = {"features": ["x"], "categorical": ["x"]}
    encoded(gg.KMeans(2, max_iter=1, init="random", n_init=1), table.slice(0, 2000), **options)
    tracemalloc.start()
    with gg.config_context(threads=2):
        encoded(gg.KMeans(2, max_iter=1, init="random", n_init=1), table, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40_000 * 500 * 8 / 10


class Native(Estimator):
    """Shows the rows that a tree model would get."""

    _algorithm, _stored, _native = "native", (), True

    def __init__(self, categorical_features=None, partitions=1, device="cpu", verbose=False):
        self.categorical_features = categorical_features
        self.partitions, self.device, self.verbose = partitions, device, verbose

    def _categorical_columns(self):
        return listed(self.categorical_features)

    def fit(self, X, y=None, sample_weight=None):
        with self._training(X, sample_weight) as run:
            self._adopt(run.table, rows_=self._rows(run.table), table_=run.table)
        return self

    def transform(self, X):
        with self._scoring(X) as (_, table):
            return self._rows(table)

    def _rows(self, table):
        rows = np.empty((table.count, table.width), table.dtype)
        table.on_host(Traffic()).read_into(0, rows)
        if np.isinf(rows).any():
            raise AccumulatorOverflow
        return rows


@pytest.mark.parametrize(
    "fit",
    [
        lambda: Native().fit(TABLE.select(FEATURES)),
        lambda: Native().fit(gg.Dataset(TABLE, features=FEATURES)),
        lambda: encoded(Native()),
    ],
)
def test_a_native_model_gets_codes_and_missing_values(fit):
    model = fit()
    expected = np.column_stack([SIZE, np.where(CITY == 3, np.nan, CITY), DAY, FLAG, CENTS / 100])
    np.testing.assert_allclose(model.rows_, expected, rtol=1e-15)
    np.testing.assert_array_equal(model.transform(TABLE), model.rows_)
    assert model.table_.levels == (0, 3, 0, 0, 0)


def test_a_native_model_reads_arrays_in_place_or_with_categories(accelerator):
    values = np.array([[7, np.nan], [5, np.nan], [9, np.nan], [np.nan, np.nan]], np.float32)
    for data in (values, gg.Dataset(values)):
        assert np.shares_memory(Native().fit(data).table_.in_place, values)
    for data in (values, values.astype(object), on_device(values, accelerator)):
        model = Native([0]).fit(data, sample_weight=[1, 1, 2, 1])
        np.testing.assert_array_equal(model.rows_[:, 0], [2, 1, 0, np.nan])
    model = Native([True, False]).fit(gg.Dataset(values))
    assert (model.table_.levels, model.rows_.dtype) == ((3, 0), np.float32)
    np.testing.assert_array_equal(model.transform([[9, 1], [5, 2]]), [[2, 1], [0, 2]])
    for use in (Native().fit, model.transform):
        with pytest.raises(gg.InputError, match="column 1 has 1 infinite value, first in row 1"):
            use([[5, np.nan], [np.nan, np.inf]])
    with pytest.raises(gg.InputError, match="categorical column 'x' is not a feature"):
        Native(["x"]).fit(values)


def test_a_dataset_places_each_form_once(accelerator):
    data = gg.Dataset(TABLE, features=FEATURES[1:], label="y", device=accelerator)
    first, second = (gg.KMeans(3, init=FILLED[:3, 1:], max_iter=2).fit(data) for _ in range(2))
    assert traffic(first)["bytes_to_device"] > N * 6 * 8 > 10 * traffic(second)["bytes_to_device"]
    expected = gg.KMeans(3, init=FILLED[:3, 1:], max_iter=2).fit(FILLED[:, 1:])
    np.testing.assert_allclose(second.cluster_centers_, expected.cluster_centers_)
    for rows in (data, TABLE, gg.Dataset(TABLE, features=FEATURES[::-1])):
        np.testing.assert_array_equal(reloaded(second).predict(rows), expected.labels_)
    with pytest.raises(gg.InputError, match="numbers only"):
        gg.Moments.of(data)


@pytest.mark.parametrize("features", [["size"], ["city", "size"]])
def test_only_native_models_take_a_datasets_missing_numbers(features):
    data = gg.Dataset(TABLE, features=features)
    with pytest.raises(gg.InputError, match=r"column 'size' has \d+ NaN or missing values"):
        gg.KMeans(2).fit(data)
    np.testing.assert_array_equal(Native().fit(data).rows_[:, -1], SIZE)


def test_device_rows_with_categories_get_their_answer_on_the_device(accelerator):
    values = np.column_stack([CITY, Y])
    model = gg.KMeans(3, random_state=0).fit(gg.Dataset(values, categorical=[0]))
    labels = from_device(model.predict(on_device(values, accelerator)))
    np.testing.assert_array_equal(labels, model.labels_)
