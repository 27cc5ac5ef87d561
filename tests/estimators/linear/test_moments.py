"""Summaries made apart, and fits that take their rows a batch at a time."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

import gpugnok as gg
from tests.support.linear_samples import assert_alike, fitted_bits, gap, regression, uneven_weights

pytestmark = pytest.mark.filterwarnings("error")

X, y = regression(8000)
SHARDS = np.split(np.argsort(X[:, 0]), [700, 701, 1500, 3000, 3100, 5000, 7000])  # all unlike
MODELS = [gg.LinearRegression, gg.PCA]


def frame(values, names="abcde"):
    return pa.table(dict(zip(names, values.T, strict=True)))


@pytest.mark.parametrize("weighted", [False, True])
def test_eight_summaries_in_any_order_give_the_whole_fit(weighted, device):
    weights = uneven_weights(len(X)) if weighted else np.ones(len(X))
    parts = [gg.Moments.of(X[s], y[s], sample_weight=weights[s], device=device) for s in SHARDS]
    wholes = [kind(device="cpu").fit(X, y, weights) for kind in MODELS]
    for seed in range(10):
        total = sum(parts[i] for i in np.random.default_rng(seed).permutation(8))
        assert total.rows == np.count_nonzero(weights)
        for whole in wholes:
            assert_alike(type(whole)().fit(total), whole, 5e-14)


def test_float32_shards_far_from_zero_are_summed_in_float64():
    rows = (X + 1000).astype("float32")
    total = sum(gg.Moments.of(rows[shard], device="cpu") for shard in SHARDS)
    assert_alike(gg.PCA().fit(total), gg.PCA(device="cpu").fit(rows.astype(float)), 1e-11)


def test_a_missing_or_empty_shard_costs_only_its_rows():
    some = gg.Moments.of(X[:900], y[:900])
    nothing = [None, gg.Moments(), gg.Moments.of(X[:0], y[:0]), gg.Moments.of(frame(X[:0]), y[:0])]
    nothing.append(gg.Moments.of(X[:5], y[:5], sample_weight=np.zeros(5)))
    total = sum([nothing[1], *nothing, some, *nothing])
    assert fitted_bits(gg.PCA().fit(total)) == fitted_bits(gg.PCA().fit(some))
    assert total.rows == 900
    with pytest.raises(gg.InputError, match="no rows"):
        gg.PCA().fit(nothing[2])


def test_named_columns_are_matched_by_name():
    first, second = gg.Moments.of(frame(X[:50]), y[:50]), frame(X[50:, ::-1], "edcba")
    model = gg.LinearRegression().fit(first + gg.Moments.of(second, y[50:]))
    assert model.feature_names_in_.tolist() == list("abcde")
    assert_alike(model, gg.LinearRegression().fit(X, y), 1e-13)
    with pytest.raises(gg.InputError, match="only one has column 'e'"):
        first + gg.Moments.of(frame(X, "abcdf"), y)
    with pytest.raises(gg.InputError, match="5 features and 1 targets to moments of 5 features"):
        first + gg.Moments.of(X)


def test_named_targets_are_matched_by_name_across_a_save(tmp_path):
    Y, path = np.column_stack([y, np.sin(y)]), tmp_path / "saved"
    first, second = (X[:50], frame(Y[:50], "uv")), (X[50:], frame(Y[50:, ::-1], "vu"))
    expected = gg.LinearRegression().fit(X, Y)
    gg.Moments.of(*first).save(path)
    assert_alike(gg.LinearRegression().fit(gg.load(path) + gg.Moments.of(*second)), expected, 1e-12)
    gg.LinearRegression().fit(*first).save(path)
    assert_alike(gg.load(path).partial_fit(*second), expected, 1e-12)
    with pytest.raises(gg.InputError, match="only one has column 'v'"):
        gg.load(path).partial_fit(X, frame(Y, "uw"))


@pytest.mark.parametrize("kind", MODELS)
def test_columns_whose_products_cannot_be_kept_are_refused(kind):
    with pytest.raises(gg.InputError, match="products vanish"):
        kind().fit(X * 1e-170, y)
    with pytest.raises(gg.InputError, match="numbers only"):
        kind().partial_fit(gg.Dataset(pa.table({"shop": ["a", "b", "a"]}), y[:3]))


def test_summaries_survive_a_file(tmp_path):
    path = tmp_path / "shard.moments"
    for summary in (gg.Moments.of(frame(X), y), gg.Moments.of(X, np.column_stack([y, -y]))):
        summary.save(path)
        before, after = (gg.LinearRegression().fit(m) for m in (summary, gg.load(path)))
        assert fitted_bits(after) == fitted_bits(before)
        assert hasattr(after, "feature_names_in_") == hasattr(before, "feature_names_in_")
    gg.Moments().save(path)
    assert gg.load(path).rows == 0


def test_a_summary_brings_its_own_targets():
    with pytest.raises(gg.InputError, match="no targets"):
        gg.LinearRegression().fit(gg.Moments.of(X))
    with pytest.raises(gg.InputError, match="their own y"):
        gg.LinearRegression().fit(gg.Moments.of(X, y), y)


@pytest.mark.parametrize("kind", MODELS)
def test_batches_give_the_whole_fit_across_a_save(kind, device, tmp_path):
    model = kind(device=device)
    for number, shard in enumerate(SHARDS):
        if number % 3 == 2:
            model.partial_fit(gg.Moments.of(X[shard], y[shard], device="cpu"))
        else:
            model.partial_fit(X[shard], y[shard])
        model.partial_fit(X[:0], y[:0]).save(tmp_path / "model")
        model = gg.load(tmp_path / "model", device)
    assert_alike(model, kind(device="cpu").fit(X, y), 5e-14)
    assert_alike(model.fit(X[:99], y[:99]), kind(device="cpu").fit(X[:99], y[:99]), 1e-12)


@pytest.mark.parametrize("kind", MODELS)
def test_a_bad_batch_loses_nothing(kind):
    model = kind().partial_fit(X[:4000], y[:4000])
    for bad in (X[:9] * np.nan, X[:9, :4]):
        with pytest.raises(gg.InputError):
            model.partial_fit(bad, y[:9])
    assert_alike(model.partial_fit(X[4000:], y[4000:]), kind().fit(X, y), 5e-14)


def test_a_summary_that_cannot_be_refined_says_when_it_has_lost_digits():
    rows = X.copy()
    rows[:, 4] = rows[:, 0] + 1e-9 * rows[:, 4]
    with pytest.warns(Warning, match="rank 4"):
        model = gg.LinearRegression().fit(gg.Moments.of(rows, y))
    assert gap(model.predict(rows), gg.LinearRegression().fit(X[:, :4], y).predict(X[:, :4])) < 1e-7


@pytest.mark.host_only
@pytest.mark.parametrize("kind", MODELS)
def test_a_streams_memory_stays_flat_at_ten_times_the_rows(kind):
    def peak(batches):
        model = kind(device="cpu")
        tracemalloc.start()
        try:
            for seed in range(batches):
                model.partial_fit(*regression(8000, seed=seed))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2)  # compiling allocates too
    assert peak(30) < 1.1 * peak(3)
