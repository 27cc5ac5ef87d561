"""PCA against scikit-learn's full SVD."""

import numpy as np
import pytest
from sklearn import datasets, decomposition

import gpugnok as gg
from tests.support.linear_samples import assert_alike, gap, regression
from tests.support.samples import traffic

pytestmark = pytest.mark.filterwarnings("error")


def exact(*arguments, **settings):
    return decomposition.PCA(*arguments, svd_solver="full", **settings)


@pytest.mark.parametrize("wanted", [None, 2, 0.8])
@pytest.mark.parametrize("whiten", [False, True])
def test_it_matches_scikit_learn(wanted, whiten, device):
    X, _ = regression()
    ours, theirs = gg.PCA(wanted, whiten=whiten, device=device), exact(wanted, whiten=whiten)
    found, expected = ours.fit_transform(X), theirs.fit_transform(X)
    assert_alike(ours, theirs, 1e-12)
    assert gap(found, expected) < 1e-12
    assert gap(ours.inverse_transform(found), theirs.inverse_transform(expected)) < 1e-12
    assert ours.get_feature_names_out().tolist() == theirs.get_feature_names_out().tolist()


def test_the_small_components_of_real_data_keep_their_digits():
    """Their variances span twelve orders of magnitude."""
    X = datasets.load_breast_cancer().data
    ours, theirs = gg.PCA(device="cpu").fit(X), exact().fit(X)
    np.testing.assert_allclose(ours.explained_variance_, theirs.explained_variance_, rtol=1e-9)
    assert gap(ours.components_, theirs.components_) < 1e-8


def test_a_second_pass_is_spent_only_on_components_that_need_it(device):
    generator = np.random.default_rng(0)
    turn = np.linalg.qr(generator.normal(size=(5, 5)))[0]
    X = generator.normal(size=(1500, 5)) * [1, 0.5, 1e-3, 1e-6, 1e-9] @ turn
    data = gg.Dataset(X, device=device)
    few, every = gg.PCA(2).fit(data), gg.PCA().fit(data)
    assert (traffic(few)["passes"], traffic(every)["passes"]) == (1, 2)
    np.testing.assert_allclose(every.singular_values_, exact().fit(X).singular_values_, rtol=1e-6)


def test_float32_rows_far_from_zero_give_the_centred_components(device):
    X = regression(width=32, dtype="float32")[0] * np.float32(0.9) ** np.arange(32, dtype="f4")
    X += 20_000
    ours, theirs = gg.PCA(4, device=device).fit(X), exact(4).fit(X.astype(float))
    assert_alike(ours, theirs, 1e-5)
    assert gap(ours.transform(X), theirs.transform(X.astype(float))) < 1e-5


def test_signs_are_stable_where_two_entries_tie():
    for seed in range(8):
        first = np.random.default_rng(seed).normal(size=200)
        X = np.column_stack([first, -first * (1 + (-1) ** seed * 1e-9)])
        assert np.sign(gg.PCA(1, device="cpu").fit(X).components_).tolist() == [[1, -1]]


@pytest.mark.parametrize("flaw", ["duplicate", "constant", "too few rows", "all constant"])
def test_whitening_does_not_blow_up_a_component_with_no_variance(flaw, device):
    X, _ = regression(4 if flaw == "too few rows" else 1200)
    X[:, 0 if flaw == "all constant" else 4 :] = X[:, :1] if flaw == "duplicate" else 0.1
    model = gg.PCA(whiten=True, device=device)
    whitened, rank = model.fit_transform(X), np.linalg.matrix_rank(X - X[0])
    expected = np.arange(model.n_components_) < rank
    np.testing.assert_allclose(whitened.std(axis=0, ddof=1), expected, atol=1e-9)
    assert gap(model.inverse_transform(whitened), X) < 1e-12


@pytest.mark.parametrize("wanted", [0, -1, 1.5, "mle", True, 6])
def test_bad_counts_are_refused(wanted):
    with pytest.raises(gg.InputError, match="n_components"):
        gg.PCA(wanted, device="cpu").fit(regression(20)[0])
