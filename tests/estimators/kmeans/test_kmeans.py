"""KMeans against scikit-learn, and on the numbers that have broken other libraries."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn import cluster, datasets
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import gpugnok as gg
from tests.support.samples import bits, blobs

EXPECTED_FAILURES = {
    # The check shuffles rows and repeats them in place of weights. Seeding draws by row number, so
    # the two fits start apart; scikit-learn's own KMeans fails it too. From the same start the
    # equivalence holds, and test_weights_act_as_repeated_rows shows it.
    "check_sample_weight_equivalence_on_dense_data": "seeding depends on the rows' positions",
    "check_sample_weight_equivalence_on_sparse_data": "seeding depends on the rows' positions",
}


@pytest.mark.host_only
@parametrize_with_checks(
    [gg.KMeans(2, max_iter=9, device="cpu"), gg.KMeans(2, max_iter=9, device="emulated")],
    expected_failed_checks=lambda estimator: EXPECTED_FAILURES,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def pair(X, start, device, weights=None, **settings):
    ours = gg.KMeans(len(start), init=start, device=device, **settings)
    theirs = cluster.KMeans(len(start), init=start, n_init=1, **settings)
    return ours.fit(X, sample_weight=weights), theirs.fit(X, sample_weight=weights)


@pytest.mark.parametrize("settings", [{}, {"tol": 0}, {"tol": 0.05}, {"max_iter": 3}], ids=str)
@pytest.mark.parametrize(("width", "k"), [(1, 4), (4, 8), (33, 5), (3, 90)])
def test_float64_matches_scikit_learn_step_for_step(width, k, settings, device):
    X = blobs(2100, width, 6, spread=2)
    ours, theirs = pair(X, X[:k], device, **settings)
    assert ours.n_iter_ == theirs.n_iter_
    np.testing.assert_array_equal(ours.labels_, theirs.labels_)
    # Both take means of the same rows in float64, in different orders.
    np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, atol=1e-12)
    assert ours.inertia_ == pytest.approx(theirs.inertia_, rel=1e-12)


def test_float32_with_weights_matches_scikit_learn(device):
    X = blobs(3000, 32, 8, "float32", spread=1)
    weights = np.random.default_rng(0).uniform(0.1, 5, len(X))
    ours, theirs = pair(X, X[:8], device, weights, tol=0)
    np.testing.assert_array_equal(ours.labels_, theirs.labels_)
    # scikit-learn adds in float32 throughout, which leaves it about six digits.
    np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, atol=1e-5)
    assert ours.inertia_ == pytest.approx(theirs.inertia_, rel=1e-5)

    new = blobs(500, 32, 8, "float32", seed=1)
    np.testing.assert_array_equal(ours.predict(new), theirs.predict(new))
    np.testing.assert_allclose(ours.transform(new), theirs.transform(new), rtol=1e-5)
    scores = [model.score(new, sample_weight=weights[:500]) for model in (ours, theirs)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-5)
    assert (ours.cluster_centers_.dtype, ours.transform(new).dtype) == (np.float32, np.float32)


def test_random_shapes_match_scikit_learn_and_the_loss_never_rises():
    generator = np.random.default_rng(7)
    for seed in range(40):
        rows, width = int(generator.integers(40, 4000)), int(generator.integers(1, 70))
        X = blobs(rows, width, 5, seed=seed) * 10.0 ** generator.integers(-9, 9)
        ours, theirs = pair(X, X[: generator.integers(1, 20)], "cpu", max_iter=8)
        assert ours.inertia_ == pytest.approx(theirs.inertia_, rel=1e-10)
        loss = np.array([*ours.report_.to_dict()["loss"], ours.inertia_])
        assert (loss[1:] <= loss[:-1] * (1 + 1e-13)).all()


@pytest.mark.parametrize("lost", [1, 3])
def test_empty_clusters_take_the_farthest_rows_as_in_scikit_learn(lost, device):
    X = blobs(2000, 4, 5)
    start = np.vstack([X[:4], 1000.0 + np.arange(4 * lost).reshape(lost, 4)])
    weights = np.random.default_rng(0).uniform(1, 2, len(X))
    for max_iter in (1, 50):
        ours, theirs = pair(X, start, device, weights, max_iter=max_iter, tol=0)
        # Which empty cluster gets which row is not specified.
        found, expected = (np.sort(model.cluster_centers_, axis=0) for model in (ours, theirs))
        np.testing.assert_allclose(found, expected, atol=1e-11)


def real_table(name, shared_file):
    if name in ("digits", "breast_cancer"):
        return getattr(datasets, f"load_{name}")().data
    columns = ["dep_delay", "arr_delay", "air_time", "distance"] if name == "flights" else None
    frame = pq.read_table(shared_file(f"{name}.parquet"), columns=columns).drop_null()
    numbers = [c.to_numpy() for c in frame.columns if str(c.type)[:3] in ("int", "dou", "flo")]
    return StandardScaler().fit_transform(np.column_stack(numbers)[:: 5 if columns else 1])


@pytest.mark.host_only
@pytest.mark.parametrize(
    ("name", "k"),
    [("digits", 10), ("breast_cancer", 8), ("letter", 26), ("letter", 100), ("flights", 12)],
)
def test_seeding_is_as_good_as_k_means_plus_plus_on_real_data(name, k, shared_file):
    X = real_table(name, shared_file)
    ours, theirs = (
        np.mean([make(k, random_state=seed).fit(X).inertia_ for seed in range(12)])
        for make in (gg.KMeans, cluster.KMeans)
    )
    assert ours <= 1.005 * theirs  # about the standard error of a mean of twelve runs


def test_seeding_finds_small_distant_clusters(device):
    X = np.random.default_rng(0).normal(size=(5000, 4))
    X[[17, 2500, 4999]] += 1e4 * np.eye(4)[:3]
    for seed in range(3):
        model = gg.KMeans(4, random_state=seed, max_iter=1, device=device).fit(X)
        assert sorted(np.bincount(model.labels_)) == [1, 1, 1, 4997]


def test_the_best_of_several_runs_is_kept(device):
    X = blobs(600, 2, 12)
    settings = {"init": "random", "random_state": 0, "max_iter": 4, "device": device}
    models = [gg.KMeans(12, n_init=runs, **settings).fit(X) for runs in (1, 2, 3, 5, 10, "auto")]
    inertias = [model.inertia_ for model in models]
    assert inertias == sorted(inertias, reverse=True)
    assert inertias[0] > inertias[-1] == inertias[-2]
    for model in models:
        np.testing.assert_array_equal(model.labels_, model.predict(X))
        assert model.score(X) == -model.inertia_


@pytest.mark.parametrize("state", [int, np.random.RandomState, np.random.default_rng])
def test_the_seed_decides_the_model(state):
    X = blobs(500, 2, 30)
    first, again, other = (gg.KMeans(9, random_state=state(seed)).fit(X) for seed in (1, 1, 2))
    assert bits(first) == bits(again) != bits(other)


def test_a_warm_start_carries_on(device):
    X = blobs(2000, 4, 6, spread=1)
    settings = {"init": X[:8], "tol": 0, "device": device}
    model = gg.KMeans(max_iter=2, warm_start=True, **settings).fit(X).fit(X)
    expected = gg.KMeans(max_iter=4, **settings).fit(X)
    np.testing.assert_array_equal(model.cluster_centers_, expected.cluster_centers_)
    with pytest.raises(gg.InputError, match=r"warm start has shape \(8, 4\)"):
        model.set_params(n_clusters=3).fit(X)
    with pytest.raises(gg.InputError, match="X has 2 features"):
        model.set_params(n_clusters=8).fit(X[:, :2])


def test_weights_act_as_repeated_rows(device):
    X, counts = blobs(1500, 4, 6, spread=1), np.random.default_rng(0).integers(0, 4, 1500)
    model = gg.KMeans(init=X[:8], device=device)
    weighted, repeated = clone(model).fit(X, sample_weight=counts), model.fit(X.repeat(counts, 0))
    assert weighted.n_iter_ == repeated.n_iter_
    np.testing.assert_allclose(weighted.cluster_centers_, repeated.cluster_centers_, atol=1e-13)


@pytest.mark.parametrize("init", ["k-means++", "random"])
@pytest.mark.parametrize("k", [5, 70])
def test_rows_of_zero_weight_affect_nothing(init, k, device):
    X, weights = blobs(1500, 4, 5, "float32"), np.arange(1500) % 3
    wild = np.where(weights[:, None] == 0, np.float32(3e38), X)
    first, second = (
        gg.KMeans(k, init=init, n_init=1, max_iter=3, random_state=0, device=device).fit(
            rows, sample_weight=weights
        )
        for rows in (X, wild)
    )
    np.testing.assert_array_equal(first.cluster_centers_, second.cluster_centers_)
    assert first.inertia_ == second.inertia_


def test_random_seeding_finds_rows_whose_weights_share_a_period():
    X = np.arange(40_000.0)[:, None]
    model = gg.KMeans(10, init="random", n_init=1, max_iter=1, random_state=0)
    model.fit(X, sample_weight=X[:, 0] % 4096 == 0)
    assert sorted(model.cluster_centers_[:, 0]) == list(range(0, 40_000, 4096))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("init", ["k-means++", "random", np.arange(20.0).reshape(5, 4)], ids=type)
@pytest.mark.parametrize("distinct", [1, 3])
def test_fewer_distinct_rows_than_clusters(distinct, init, dtype, device):
    X = np.tile(blobs(distinct, 4, 3, dtype), (700, 1))
    model = gg.KMeans(5, init=init, n_init=1, tol=0, random_state=0, device=device)
    with pytest.warns(ConvergenceWarning, match=f"only {distinct} distinct clusters"):
        model.fit(X)
    assert model.n_iter_ < 10
    assert np.isfinite(model.cluster_centers_).all()
    np.testing.assert_allclose(model.cluster_centers_[model.labels_], X, rtol=1e-6)


def test_as_many_clusters_as_rows(device):
    X = blobs(40, 4, 3)
    model = gg.KMeans(40, random_state=0, device=device).fit(X)
    assert sorted(model.labels_) == list(range(40))
    with pytest.raises(gg.InputError, match=r"n_clusters=41 .* n_samples=40"):
        model.set_params(n_clusters=41).fit(X)


def test_float32_far_from_zero_gives_the_clusters_of_the_centred_rows(device):
    far = (20_000 + blobs(3000, 4, 8, spread=0.5) / 2).astype("float32")
    centred = far.astype("float64") - 20_000
    model = gg.KMeans(init=far[:8], tol=0, max_iter=20, device=device).fit(far)
    expected = cluster.KMeans(init=centred[:8], n_init=1, tol=0, max_iter=20).fit(centred)
    # The published centres are float32, spaced 0.002 apart here, which moves a few borders.
    np.testing.assert_allclose(
        model.cluster_centers_ - 20_000, expected.cluster_centers_, atol=1e-3
    )
    assert np.mean(model.labels_ == expected.labels_) > 0.995
    np.testing.assert_array_equal(model.predict(far), model.labels_)


@pytest.mark.parametrize("outlier", [1e12, -1e12])
def test_an_outlier_costs_the_other_clusters_no_digits(outlier, device):
    X = blobs(3000, 4, 3, "float32")
    expected = gg.KMeans(3, init=X[:3], tol=0, device=device).fit(X)
    more = np.vstack([X, np.full((1, 4), outlier, "float32")])
    model = gg.KMeans(4, init=more[[0, 1, 2, -1]], tol=0, device=device).fit(more)
    np.testing.assert_allclose(model.cluster_centers_[:3], expected.cluster_centers_, atol=2e-6)
    assert model.inertia_ == pytest.approx(expected.inertia_, rel=1e-6)


@pytest.mark.filterwarnings("error")
def test_an_outlier_that_leaves_the_sums_too_coarse_is_named(device):
    X = blobs(3000, 4, 3)
    expected = gg.KMeans(3, init=X[:3], tol=0, device=device).fit(X).cluster_centers_

    def error(outlier):
        more = np.vstack([X, [0, 0, outlier, 0]])
        model = gg.KMeans(4, init=more[[0, 1, 2, -1]], tol=0, device=device).fit(more)
        return np.abs(model.cluster_centers_[:3] - expected).max()

    assert error(1e21) < 1e-3
    with pytest.warns(ConvergenceWarning, match=r"column 2 runs from .* to 1e\+27.*too coarse"):
        assert error(1e27) > 1e-2


@pytest.mark.filterwarnings("error")
def test_clusters_of_identical_rows_are_not_taken_for_outliers():
    X = np.repeat([[0.0], [1.0], [3.0]], 700, axis=0)
    for init in ("k-means++", [[0.1], [0.7], [3.3]], [[-1.0], [0.1], [0.3]]):
        assert gg.KMeans(3, init=init, tol=0, random_state=0, device="cpu").fit(X).inertia_ < 1e-25


def test_constant_and_duplicate_columns_change_no_cluster(device):
    X = blobs(1500, 1, 4)
    wide = np.hstack([X, np.full_like(X, 1e9 + 0.1), X, np.zeros_like(X)])
    expected, model = (gg.KMeans(4, init=x[:4], tol=0, device=device).fit(x) for x in (X, wide))
    np.testing.assert_array_equal(model.labels_, expected.labels_)
    assert (model.cluster_centers_[:, 1] == 1e9 + 0.1).all()


@pytest.mark.parametrize("scale", [2.0**-30, 2.0**40])
def test_the_units_do_not_matter(scale, device):
    X = blobs(1500, 4, 5, "float32")
    plain, scaled = (gg.KMeans(random_state=0, device=device).fit(x) for x in (X, X * scale))
    np.testing.assert_array_equal(scaled.cluster_centers_, plain.cluster_centers_ * scale)


@pytest.mark.parametrize(
    ("dtype", "scale", "message"),
    [
        ("float32", 1e25, "column 2 spans .* overflow float32; rescale it, or use float64"),
        ("float64", 1e200, "column 2 spans .* overflow float64"),
        ("float64", 4e307, "column 2 spans .* overflow float64"),
        ("float32", 1e-25, "vanish in float32"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_values_that_the_float_type_cannot_square_are_refused(dtype, scale, message, device):
    X = np.zeros((100, 4), dtype)
    X[:, 2] = np.linspace(-4, 4, 100) * scale
    with pytest.raises(gg.InputError, match=message):
        gg.KMeans(2, device=device).fit(X)
    if scale > 1:
        model = gg.KMeans(2, device=device).fit(blobs(9, 4, 2, dtype))
        for method in (model.predict, model.transform, model.score):
            with pytest.raises(gg.InputError, match="column 2"):
                method(X)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_clusters": 0}, "n_clusters must be a whole number"),
        ({"n_clusters": 2.0}, "n_clusters must be a whole number"),
        ({"n_clusters": True}, "n_clusters must be a whole number"),
        ({"max_iter": 0}, "max_iter"),
        ({"tol": -1}, "tol"),
        ({"tol": np.nan}, "tol"),
        ({"n_init": "many"}, "n_init"),
        ({"init": "kmeans++"}, "init must be 'k-means\\+\\+', 'random' or an array"),
        ({"init": np.ones((3, 2))}, r"init has shape \(3, 2\), but must have shape \(2, n_feat"),
        ({"init": np.ones((2, 5))}, "init has 5 columns, but X has 2"),
        ({"init": [[0, 1], [np.nan, 2]]}, "init has a NaN"),
        ({"init": [[0, 1], [2]]}, "rows differ in length"),
        ({"random_state": -1}, "random_state"),
        ({"warm_start": "yes"}, "warm_start"),
        ({"verbose": "yes"}, "verbose"),
        ({"partitions": 0}, "partitions must be 'auto' or a count"),
        ({"partitions": 10**9}, "partitions must be 'auto' or a count"),
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda:0,0"}, "names a card twice"),
        ({"device": "emulated:0"}, "1 to 64"),
    ],
    ids=str,
)
def test_a_bad_parameter_is_named_and_the_earlier_fit_stays(settings, message):
    X = blobs(20, 2, 2)
    model = gg.KMeans(2).fit(X)
    before = bits(model)
    with pytest.raises(gg.InputError, match=message):
        model.set_params(**settings).fit(X)
    assert bits(model) == before


def test_in_a_pipeline():
    X = blobs(300, 3, 4)
    pipeline = make_pipeline(StandardScaler(), gg.KMeans(4, random_state=0))
    with pytest.raises(NotFittedError):
        pipeline[-1].predict(X)
    np.testing.assert_array_equal(pipeline.fit_predict(X), pipeline.predict(X))
    assert list(pipeline.get_feature_names_out()) == [f"kmeans{i}" for i in range(4)]
