"""Logistic regression against scikit-learn and statsmodels, and on data that is hard for both."""

import tracemalloc

import numpy as np
import pytest
from scipy.linalg import LinAlgWarning
from sklearn import datasets, linear_model, metrics
from sklearn.exceptions import ConvergenceWarning

import gpugnok as gg
from bench.peers.linear import sklearn_penalty
from gpugnok.algos.linear import hessians, moments, preconditioners
from tests.support.linear_samples import classification, gap, uneven_weights
from tests.support.samples import from_device, on_device, traffic

pytestmark = pytest.mark.filterwarnings("error")


def exact(C=1.0, **settings):
    settings |= sklearn_penalty(C)
    return linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-13, **settings)


def excess_loss(model, best, X, y):
    """Of the mean objective, in float64, over that of the best model."""

    def objective(m):
        scores = X.astype(float) @ m.coef_.T + m.intercept_
        scores = np.hstack([0 * scores, scores]) if scores.shape[1] == 1 else scores
        losses = np.logaddexp.reduce(scores, axis=1) - scores[np.arange(len(y)), y]
        return (losses.sum() + np.square(m.coef_).sum() / 2 / model.C) / len(y)

    return objective(model) - objective(best)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "settings",
    [{}, {"C": 0.003}, {"fit_intercept": False}, {"class_weight": {0: 3, 1: 0.5}}],
    ids=str,
)
def test_it_matches_scikit_learn(classes, settings, device):
    X, y = classification(classes, 1500)
    weights = uneven_weights(len(X)) if "class_weight" in settings else None
    ours = gg.LogisticRegression(tol=1e-10, device=device, **settings).fit(X, y, weights)
    theirs = exact(**settings).fit(X, y, weights)
    assert gap(ours.coef_, theirs.coef_) < 1e-8
    assert gap(ours.intercept_, theirs.intercept_) < 1e-8
    for method in ("decision_function", "predict_proba", "predict_log_proba", "predict"):
        assert gap(getattr(ours, method)(X), getattr(theirs, method)(X)) < 1e-8, method
    assert ours.score(X, y, weights) == theirs.score(X, y, weights)


def test_balanced_classes_count_the_rows_weights():
    X, y = classification(3)
    weights = uneven_weights(len(X))
    ours = gg.LogisticRegression(class_weight="balanced", tol=1e-10, device="cpu")
    balanced = weights * weights.sum() / 3 / np.bincount(y, weights)[y]
    assert gap(ours.fit(X, y, weights).coef_, exact().fit(X, y, balanced).coef_) < 1e-8


def test_without_a_penalty_it_matches_statsmodels_on_real_data():
    api = pytest.importorskip("statsmodels.discrete.discrete_model")
    X, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    design, model = np.column_stack([np.ones(len(X)), X]), gg.LogisticRegression(C=np.inf, tol=1e-9)
    for labels in (np.digitize(y, [140]), np.digitize(y, [90, 200])):
        expected = api.MNLogit(labels, design).fit(disp=False).params.T
        found = np.column_stack([model.fit(X, labels).intercept_, model.coef_])
        # statsmodels scores the first class as zero.
        np.testing.assert_allclose(found[1:] - found[0] if labels.max() > 1 else found, expected)


@pytest.mark.parametrize("load", [datasets.load_breast_cancer, datasets.load_wine])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_unscaled_real_data_reaches_the_optimum_by_default(load, dtype):
    X, y = load(return_X_y=True)
    X = X.astype(dtype)
    model = gg.LogisticRegression(device="cpu").fit(X, y)
    assert abs(excess_loss(model, exact().fit(X.astype(float), y), X, y)) < 1e-8


def encoded(frame, test):
    """As the published figures were made: one-hot, mean-imputed and standardised."""
    X = pytest.importorskip("pandas").get_dummies(frame, dtype="float32").astype("float32")
    X = X.fillna(X[~test].mean())
    return ((X - X[~test].mean()) / X[~test].std().replace(0, 1)).to_numpy()


def flights(shared_file, pandas):
    weather = ["temp", "humid", "wind_speed", "wind_gust", "precip", "pressure", "visib"]
    own, keys = ["carrier", "origin", "dest", "hour", "distance"], ["origin", "time_hour"]
    frame = pandas.read_parquet(shared_file("flights.parquet")).dropna(subset="arr_delay")
    skies = pandas.read_parquet(shared_file("weather.parquet"), columns=keys + weather)
    frame = frame.merge(skies, "left", keys)
    return frame[own + weather].assign(late=frame.arr_delay > 15, is_test=frame.day % 5 == 0)


@pytest.mark.host_only
@pytest.mark.parametrize(
    ("name", "label", "figure"),
    [("adult", "income", 0.908), ("letter", "letter", 0.773), ("flights", "late", 0.693)],
)
def test_quality_on_public_data(name, label, figure, shared_file):
    pandas = pytest.importorskip("pandas")
    if name == "flights":
        frame = flights(shared_file, pandas)
    else:
        frame = pandas.read_parquet(shared_file(f"{name}.parquet"))
    y, test = frame.pop(label).to_numpy(), frame.pop("is_test").to_numpy()
    X = encoded(frame, test)
    model = gg.LogisticRegression(device="cpu").fit(X[~test], y[~test])
    if len(model.classes_) == 2:
        found = metrics.roc_auc_score(y[test], model.predict_proba(X[test])[:, 1])
    else:
        found = model.score(X[test], y[test])
    assert found == pytest.approx(figure, abs=0.005)


@pytest.mark.parametrize("intercept", [True, False])
def test_a_column_with_mean_50_and_spread_005_reaches_the_optimum(intercept, device):
    X, y = classification(2)
    X[:, 0], X[:, 1] = 50 + 0.05 * X[:, 0], 1e3 * X[:, 1]
    model = gg.LogisticRegression(C=1e4, fit_intercept=intercept, device=device).fit(X, y)
    assert abs(excess_loss(model, exact(C=1e4, fit_intercept=intercept).fit(X, y), X, y)) < 1e-8


def test_float32_rows_far_from_zero_give_the_centred_slopes(device):
    X, y = classification(2, width=32, dtype="float32")
    X += 20_000
    model, centred = gg.LogisticRegression(device=device).fit(X, y), X.astype(float) - 20_000
    expected = exact().fit(centred, y)
    assert gap(model.coef_, expected.coef_) < 1e-3  # what the default tolerance leaves
    assert gap(model.predict_proba(X), expected.predict_proba(centred)) < 1e-3


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("wholly", [True, False])
def test_separable_classes_without_a_penalty_warn_and_stay_finite(classes, wholly, device):
    X, y = classification(classes, 600)
    if wholly:
        y = np.digitize(X[:, 0], np.quantile(X[:, 0], [0.4, 0.7][: classes - 1]))
    else:
        X[:, 0] = (y == 1) & (np.arange(len(y)) % 9 == 0)
    with pytest.warns(ConvergenceWarning, match="separable"):
        model = gg.LogisticRegression(C=np.inf, device=device).fit(X, y)
    assert np.isfinite(model.coef_).all() and np.isfinite(model.predict_log_proba(X)).all()
    certain = slice(None) if wholly else X[:, 0] == 1
    assert model.score(X[certain], y[certain]) == 1


@pytest.mark.parametrize("flaw", ["duplicate", "constant"])
def test_lost_rank_warns_only_without_a_penalty(flaw, device):
    X, y = classification(2)
    X[:, 4] = X[:, 0] if flaw == "duplicate" else 0.1
    penalised = gg.LogisticRegression(tol=1e-9, device=device).fit(X, y)
    assert gap(penalised.coef_, exact().fit(X, y).coef_) < 1e-7
    with pytest.warns(LinAlgWarning, match="rank 4"):
        model = gg.LogisticRegression(C=np.inf, tol=1e-7, device=device).fit(X, y)
    expected = exact(C=np.inf).fit(X[:, :4], y)
    assert gap(model.predict_proba(X), expected.predict_proba(X[:, :4])) < 1e-6
    assert np.abs(model.coef_).max() < 2 * np.abs(expected.coef_).max()


@pytest.mark.parametrize(
    "names", [[3, 7], [False, True], ["no", "yes"], [-1.0, 2.0], ["a", "b", "c"]], ids=str
)
def test_labels_come_back_as_they_came(names, device):
    X, codes = classification(len(names), 1100)
    labels, model = np.array(names), gg.LogisticRegression(device=device)
    expected = labels[model.fit(X, codes).predict(X)]
    found = model.fit(X, labels[codes]).predict(X)
    assert found.dtype == labels.dtype and found.tolist() == expected.tolist()


def test_predictions_on_device_rows_stay_there(accelerator):
    X, y = classification(3)
    rows = on_device(X, accelerator)
    model = gg.LogisticRegression().fit(rows, on_device(y + 4, accelerator))
    for method in (model.predict, model.predict_proba):
        assert gap(from_device(method(rows)), method(X)) < 1e-14


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize(("largest", "budget"), [(2500, 0), (8, 0), (0, 8)])
def test_the_methods_for_wide_tables_reach_the_same_optimum(classes, largest, budget, monkeypatch):
    monkeypatch.setattr(hessians, "LARGEST_MATRIX", largest)
    monkeypatch.setattr(preconditioners, "_FIRST_BUDGET", budget)
    X, y = classification(classes)
    X *= [1e-3, 1, 1e4, 1, 30]
    model = gg.LogisticRegression(device="cpu").fit(X, y)
    assert abs(excess_loss(model, exact().fit(X, y), X, y)) < 1e-8


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("rows", ["mixed", "sorted", "rare value", "few weighted", "rare class"])
def test_a_sample_steers_long_tables_only_if_it_is_like_them(rows, classes, monkeypatch):
    (X, y), weights, samples = classification(classes, 140_000), None, []
    if rows == "sorted":
        X, y = X[np.argsort(y, kind="stable")], np.sort(y)
    elif rows == "rare value":
        X[:, 0] = np.arange(len(X)) < 50
    elif rows == "few weighted":
        weights = 1.0 * (np.arange(len(X)) < 1000)
    elif rows == "rare class":
        y[1000:] = 0
    gram_matrix = moments.gram_matrix

    def noting(*arguments, sample=None):
        samples.append(sample is not None)
        return gram_matrix(*arguments, sample=sample)

    monkeypatch.setattr(moments, "gram_matrix", noting)
    one, four = (
        gg.LogisticRegression(device="cpu", partitions=n).fit(X, y, weights) for n in (1, 4)
    )
    assert np.array_equal(one.coef_, four.coef_) and samples[0]
    if rows in ("mixed", "rare value", "few weighted"):
        assert samples[1] == (rows == "mixed")  # else the whole pass follows
    X, y = (X, y) if weights is None else (X[:1000], y[:1000])
    assert excess_loss(one, exact().fit(X, y), X, y) < 1e-8


@pytest.mark.parametrize("shape", ["skewed", "heavy tails", "indicators", "rare class"])
@pytest.mark.parametrize("strength", [1, 6])
def test_rows_that_are_far_from_normal_reach_the_optimum_too(shape, strength):
    generator = np.random.default_rng(0)
    X = {
        "skewed": generator.lognormal(0, 2, (4000, 5)),
        "heavy tails": generator.standard_cauchy((4000, 5)),
        "indicators": 1.0 * (generator.random((4000, 5)) < [0.5, 0.1, 0.02, 0.01, 0.005]),
        "rare class": generator.normal(size=(4000, 5)),
    }[shape]
    noisy = strength * X @ generator.normal(size=5) + generator.logistic(size=len(X))
    y = (noisy > np.quantile(noisy, 0.997 if shape == "rare class" else 0.5)).astype(int)
    model = gg.LogisticRegression(device="cpu").fit(X, y)
    assert excess_loss(model, exact().fit(X, y), X, y) < 1e-8


def test_2000_columns(device):
    X = np.random.default_rng(0).standard_normal((1100, 2000), np.float32)
    y = (X[:, :20].sum(axis=1) > 0).astype(int)
    model = gg.LogisticRegression(C=1e-3, device=device).fit(X, y)
    best = linear_model.LogisticRegression(solver="lbfgs", tol=1e-9, **sklearn_penalty(1e-3))
    best.fit(X.astype(float), y)
    assert abs(excess_loss(model, best, X, y)) < 1e-8


def test_a_warm_start_goes_on_from_the_last_fit():
    X, y = classification(3)
    model = gg.LogisticRegression(max_iter=2, warm_start=True, device="cpu")
    with pytest.warns(ConvergenceWarning, match="raise max_iter"):
        stopped = model.fit(X, y).report_.to_dict()
    resumed = model.set_params(max_iter=100).fit(X, y).report_.to_dict()
    assert (stopped["converged"], resumed["converged"]) == (False, True)
    assert resumed["loss"][0] < stopped["loss"][-1]
    assert model.fit(X, y).n_iter_ == 1 and traffic(model)["passes"] <= 4
    with pytest.raises(gg.InputError, match="same classes"):
        model.fit(X, y + 1)


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        ([1, 1, 1, 1], {}, "at least 2 classes"),
        ([0, 1, 0, 1], {"class_weight": {0: 0}}, "at least 2 classes"),
        ([0, 1, 0, 1], {"class_weight": {"0": 2}}, "class_weight names '0'"),
        ([0, 1, 0, 1], {"class_weight": "even"}, "class_weight must be"),
        ([0.5, 1, 0, 1], {}, "continuous"),
        ([0, 1, np.nan, 1], {}, "row 2"),
    ],
)
def test_bad_labels_are_refused(labels, settings, message):
    with pytest.raises(gg.InputError, match=message):
        gg.LogisticRegression(device="cpu", **settings).fit(np.eye(4), labels)


@pytest.mark.host_only
def test_a_fit_that_is_about_to_end_pays_for_no_hessian(monkeypatch):
    generator = np.random.default_rng(0)
    X = generator.standard_normal((20_000, 1000), np.float32)
    X += (generator.standard_normal((8, 1000)) / 2).astype("f4")[generator.integers(8, size=len(X))]
    score = X @ generator.standard_normal(1000).astype("f4") / 1000**0.5
    score += generator.standard_normal(len(X))
    y = score > np.median(score)
    skipped = gg.LogisticRegression(device="cpu").fit(X, y)
    monkeypatch.setattr("gpugnok.algos.linear.lbfgs._RATE_STEPS", 10**9)
    paid = gg.LogisticRegression(device="cpu").fit(X, y)
    assert skipped.n_iter_ > paid.n_iter_ and gap(skipped.coef_, paid.coef_) < 1e-3


def with_a_far_cell(dtype, label, size, cells=1, classes=2):
    """The second column's slope is 2, so a far cell agrees with the others on a positive row."""
    generator = np.random.default_rng(0)
    X = generator.normal(size=(20_000, 4))
    noisy = X @ [1, 2, -1, 0.5] + generator.logistic(size=len(X))
    y = np.digitize(noisy, [0] if classes == 2 else [-1, 1])
    far = np.flatnonzero(y == label)[:cells]
    X[far, 1] = size
    return X.astype(dtype), y, np.setdiff1d(np.arange(len(X)), far)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("label", "size", "cells", "classes"),
    [(1, 1e9, 1, 2), (1, 1e5, 1, 2), (1, 1e30, 1, 2), (0, -1e12, 1, 2), (1, 1e9, 300, 2),
     (2, 1e9, 1, 3)],
)  # fmt: skip
@pytest.mark.parametrize("settings", [{}, {"C": np.inf}, {"l1_ratio": 1}], ids=str)
def test_far_cells_that_agree_change_nothing(dtype, label, size, cells, classes, settings):
    X, y, rest = with_a_far_cell(dtype, label, size, cells, classes)
    found = gg.LogisticRegression(**settings, device="cpu").fit(X, y)
    without = gg.LogisticRegression(**settings, device="cpu").fit(X[rest], y[rest])
    assert found.report_.to_dict()["converged"] and gap(found.coef_, without.coef_) < 1e-3
    assert gap(found.predict_proba(X[rest]), without.predict_proba(X[rest])) < 1e-3


def test_a_far_cell_is_passed_with_a_diagonal_preconditioner_too(monkeypatch):
    monkeypatch.setattr(hessians, "LARGEST_MATRIX", 0)
    X, y, rest = with_a_far_cell("float32", 1, 1e9)
    found = gg.LogisticRegression(device="cpu").fit(X, y)
    assert gap(found.coef_, exact().fit(X[rest].astype(float), y[rest]).coef_) < 1e-3


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_far_cell_that_disagrees_holds_its_coefficient_at_zero(dtype):
    X, y, rest = with_a_far_cell(dtype, 0, 1e9)
    found = gg.LogisticRegression(device="cpu").fit(X, y).coef_[0]
    expected = exact().fit(X[rest][:, [0, 2, 3]].astype(float), y[rest]).coef_[0]
    assert -1e-7 < found[1] < 0 and gap(found[[0, 2, 3]], expected) < 1e-3


def test_an_optimum_that_a_far_row_hides_is_not_called_converged():
    X, y, _ = with_a_far_cell("float32", 0, 1e9)
    X[X[:, 1].argmax()] = 1e9
    with pytest.warns(ConvergenceWarning, match=r"column \d has values so far"):
        assert not gg.LogisticRegression(device="cpu").fit(X, y).report_.to_dict()["converged"]


@pytest.mark.host_only
@pytest.mark.parametrize(("classes", "width"), [(500, 4), (200, 10), (30, 6)])
def test_many_classes_take_megabytes(classes, width):
    generator = np.random.default_rng(0)
    y = np.arange(2500) % classes
    X = generator.normal(0, 2, (classes, width))[y] + generator.normal(size=(len(y), width))
    tracemalloc.start()
    try:
        model = gg.LogisticRegression(device="cpu").fit(X, y)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    # The penalty makes the objective strongly convex, so its gradient bounds the excess loss.
    residuals = model.predict_proba(X) - np.eye(classes)[y]
    assert np.square(residuals.T @ X + model.coef_).sum() / 2 / len(y) < 1e-6
    assert np.abs(residuals.mean(axis=0)).max() < 1e-6


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("l1_ratio", [0.5, 1.0])
@pytest.mark.parametrize("largest", [2500, 0], ids=["matrix", "diagonal"])
def test_the_elastic_net_matches_scikit_learn(classes, l1_ratio, largest, monkeypatch):
    monkeypatch.setattr(hessians, "LARGEST_MATRIX", largest)
    X, y = classification(classes, 400, 9)
    X = np.column_stack([X - X.mean(axis=0), np.eye(3)[np.digitize(X[:, 0], [-2, 1])]])
    settings = {"C": 0.05, "l1_ratio": l1_ratio, "tol": 1e-9, "max_iter": 10_000}
    ours = gg.LogisticRegression(**settings, device="cpu").fit(X, y)
    old = {"penalty": "elasticnet"} if linear_model.LogisticRegression().l1_ratio is None else {}
    theirs = linear_model.LogisticRegression(**settings, **old, solver="saga").fit(X, y)
    assert gap(ours.coef_, theirs.coef_) < 1e-6 and gap(ours.intercept_, theirs.intercept_) < 1e-5
    assert np.array_equal(ours.coef_ == 0, theirs.coef_ == 0) and (ours.coef_ == 0).any()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_summary_matches_statsmodels(dtype, tmp_path):
    api = pytest.importorskip("statsmodels.discrete.discrete_model")
    X, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    X, model = X.astype(dtype), gg.LogisticRegression(C=np.inf, tol=1e-6, device="cpu")
    design = np.column_stack([np.ones(len(X)), X])

    theirs = api.Logit(y > 140, design).fit(disp=False)
    model.fit(X, y > 140).save(tmp_path / "model")
    table = gg.load(tmp_path / "model").summary(0.9)
    assert table.equals(model.summary(0.9)) and table["term"][0].as_py() == "intercept"
    assert gap(table["std_error"].to_numpy() / theirs.bse, np.ones(11)) < 1e-4
    assert gap(table["p_value"], theirs.pvalues) < 1e-3
    assert gap(table["lower"], theirs.conf_int(0.1)[:, 0]) < 1e-4

    # statsmodels scores the first class as zero, and our classes' scores sum to zero.
    labels, centring = np.digitize(y, [90, 200]), np.kron((np.eye(3) - 1 / 3)[:, 1:], np.eye(11))
    covariance = centring @ api.MNLogit(labels, design).fit(disp=False).cov_params() @ centring.T
    table = model.fit(X, labels).summary()
    assert table["class"].to_pylist() == np.repeat([0, 1, 2], 11).tolist()
    assert gap(table["std_error"].to_numpy() / np.sqrt(np.diag(covariance)), np.ones(33)) < 1e-4
    assert model.set_params(C=1.0).fit(X, labels).summary()["p_value"].null_count == 33


def test_n_jobs_and_random_state_leave_the_model_as_it_is():
    generator = np.random.default_rng(0)
    X = generator.normal(size=(3000, 3))
    y = X[:, 0] > generator.logistic(size=len(X))
    expected = gg.LogisticRegression().fit(X, y).coef_
    for n_jobs in (-1, 1):
        model = gg.LogisticRegression(n_jobs=n_jobs, random_state=7).fit(X, y)
        assert np.array_equal(model.coef_, expected)
    with pytest.raises(gg.InputError, match="n_jobs"):
        gg.LogisticRegression(n_jobs=0).fit(X, y)
