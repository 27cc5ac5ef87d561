"""Grid search: the same scores however it is run, and the work that candidates share."""

import threading
import time
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import stats
from sklearn import decomposition, linear_model
from sklearn.base import clone
from sklearn.exceptions import FitFailedWarning, NotFittedError
from sklearn.metrics import get_scorer, make_scorer, roc_auc_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import gpugnok as gg
from bench.peers.linear import sklearn_penalty
from gpugnok.algos.metrics import scoring as metrics
from gpugnok.engine.executors.device import DeviceExecutor
from gpugnok.engine.executors.host import HostExecutor
from gpugnok.engine.progress import Callback, stop_if_cancelled, with_callback
from gpugnok.engine.report import RunCounters, fault_entry
from gpugnok.errors import DeviceFault
from gpugnok.estimators.shared.encoded import fit_encoded
from gpugnok.estimators.shared.predicting import Predictor
from gpugnok.search.results import Costs
from tests.support.samples import traffic
from tests.support.tree_samples import tree_bits

generator = np.random.default_rng(0)
X = generator.normal(size=(2400, 5))
Y = X[:, 0] + X[:, 1] * X[:, 2] + generator.normal(0, 0.5, len(X))
TWO, THREE = (Y > 0.4) * 1, np.digitize(Y, [-0.5, 1])
WEIGHTS = generator.choice([0, 0.5, 1, 3], len(X))

BOOSTING = gg.GradientBoostingClassifier(max_bins=15, subsample=0.8)
TREE_GRID = {"n_estimators": [3, 1, 2], "max_depth": [1, 2]}
SEARCHES = {
    "boosting": (BOOSTING, TREE_GRID, TWO, "roc_auc"),
    "forest": (gg.RandomForestClassifier(max_bins=15), TREE_GRID, THREE, "neg_log_loss"),
    "tree": (gg.DecisionTreeRegressor(max_bins=15), {"max_depth": [1, 3]}, Y, None),
    "ridge": (gg.LinearRegression(), {"alpha": [0, 30, 3000]}, Y, "neg_mean_absolute_error"),
    "logistic": (gg.LogisticRegression(), {"C": [1e-3, 1]}, THREE, "f1_macro"),
    "mlp": (gg.MLPRegressor((4,), max_iter=2, batch_size=800), {"alpha": [0, 9]}, Y, None),
    "kmeans": (gg.KMeans(max_iter=3), {"n_clusters": [2, 5]}, None, None),
    "pca": (gg.PCA(), {"n_components": [1, 3]}, None, None),
}
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def search(name, **settings):
    model, grid, y, scoring = SEARCHES[name]
    given = {"estimator": model, "param_grid": grid, "scoring": scoring, "cv": 2, **settings}
    return gg.GridSearch(**given).fit(X, y)


def means(found):
    return found.cv_results_["mean_test_score"].tolist()


@pytest.mark.host_only
@parametrize_with_checks(
    [gg.GridSearch(gg.LinearRegression(), {"alpha": [0.1, 1]}, cv=2, device="cpu")],
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", SEARCHES)
def test_any_parallelism_gives_the_same_scores_and_each_equals_a_candidate_alone(name, device):
    first, *others = (search(name, parallelism=n, device=device) for n in (1, 3, 0))
    for other in others:
        assert means(other) == means(first) and other.best_params_ == first.best_params_
    assert len(set(means(first))) == len(means(first))
    for settings, score in list(zip(first.cv_results_["params"], means(first), strict=True))[-2:]:
        alone = {key: [value] for key, value in settings.items()}
        assert search(name, param_grid=alone, device=device, refit=False).best_score_ == score


def test_the_winner_is_refitted_as_it_would_be_alone_and_can_be_saved(tmp_path):
    found = search("boosting", estimator=clone(BOOSTING).set_params(random_state=5))
    alone = clone(BOOSTING).set_params(random_state=5, **found.best_params_).fit(X, TWO)
    assert tree_bits(found.best_estimator_) == tree_bits(alone)
    assert found.score(X, TWO) == roc_auc_score(TWO, alone.decision_function(X))
    found.save(tmp_path / "best")
    np.testing.assert_array_equal(gg.load(tmp_path / "best").predict(X), found.predict(X))
    assert "grid_search" in repr(found.report_) and not hasattr(found, "transform")


@pytest.mark.parametrize(
    ("scoring", "y"),
    [
        *((name, TWO) for name in metrics.OF_CLASSES),
        *((name, THREE) for name in ("accuracy", "neg_log_loss", "f1_macro", "recall_weighted")),
        *((name, np.column_stack([Y, X[:, 3] + TWO])) for name in metrics.OF_NUMBERS),
    ],
)
def test_scores_on_the_rows_are_grid_search_cvs(scoring, y, device):
    if y.ndim == 2:
        ours, theirs, grid = gg.LinearRegression(), linear_model.Ridge(), {"alpha": [1, 900]}
        their_grid = grid
    else:
        kinds = gg.LogisticRegression, linear_model.LogisticRegression
        (ours, theirs), grid = (kind(tol=1e-9) for kind in kinds), {"C": [1e-3]}
        their_grid = {name: [value] for name, value in sklearn_penalty(1e-3).items()}
    found = gg.GridSearch(ours, grid, scoring=scoring, cv=2, device=device).fit(X, y, WEIGHTS)
    expected = GridSearchCV(theirs, their_grid, scoring=scoring, cv=2)
    expected.fit(X, y, sample_weight=WEIGHTS)
    keys = {key.replace(*their_grid, *grid) for key in expected.cv_results_}
    assert found.cv_results_.keys() == {*keys, "error"}
    for key, values in expected.cv_results_.items():
        if key.endswith("_score"):
            np.testing.assert_allclose(found.cv_results_[key], values, atol=1e-7)


@pytest.mark.parametrize("scoring", ["roc_auc", "neg_log_loss", "balanced_accuracy"])
@pytest.mark.parametrize("name", ["boosting", "forest"])
def test_trees_score_on_the_rows_as_with_a_scorer_of_the_users(name, scoring):
    scorer = get_scorer(scoring)
    on_rows, on_copies = (
        gg.GridSearch(SEARCHES[name][0], TREE_GRID, scoring=how).fit(X, TWO)
        for how in (scoring, lambda model, X, y: scorer(model, X, y))
    )
    np.testing.assert_allclose(means(on_rows), means(on_copies), atol=1e-12)


@pytest.mark.parametrize("form", ["reader", "arrays", "frames"])
def test_any_scorer_takes_a_reader_and_appended_rows(form):
    frame = pd.DataFrame(X, columns=list("abcde"))
    if form == "reader":
        given = pa.table(frame).to_reader(), TWO
    else:
        first, second = (X, X) if form == "arrays" else (frame, pa.table(frame))
        given = (gg.Dataset(first[:1000], TWO[:1000]).append(second[1000:], TWO[1000:]),)
    found = gg.GridSearch(BOOSTING, TREE_GRID, scoring="average_precision", cv=3)
    assert means(found.fit(*given)) == means(found.fit(X, TWO))


def test_a_dataset_brings_its_targets_and_weights_to_score():
    found = search("boosting")
    expected = roc_auc_score(TWO, found.decision_function(X), sample_weight=WEIGHTS)
    assert found.score(gg.Dataset(X, TWO, sample_weight=WEIGHTS)) == expected


@pytest.mark.parametrize("labels", [[1, 2], ["no", "yes"]])
def test_score_takes_the_same_class_as_the_search(labels):
    y, every = np.array(labels)[TWO], np.arange(len(X))
    found = gg.GridSearch(BOOSTING, {"n_estimators": [9]}, scoring="recall", cv=[(every, every)])
    assert found.fit(X, y).score(X, y) == pytest.approx(found.best_score_)


def test_a_metric_that_takes_no_weights_is_given_none():
    found = gg.GridSearch(gg.KMeans(), {"n_clusters": [2]}, scoring="adjusted_rand_score")
    assert np.isfinite(found.fit(X, TWO, WEIGHTS).best_score_)


def test_a_scorer_of_clusters_need_not_take_targets():
    found = search("kmeans", scoring=lambda model, rows: model.score(rows))
    np.testing.assert_allclose(means(found), means(search("kmeans")))


def test_with_no_model_of_ours_refitted_the_report_still_prints(tmp_path):
    assert "grid_search" in repr(search("ridge", estimator=linear_model.Ridge()).report_)
    found = search("ridge", refit=False)
    assert "grid_search" in repr(found.report_)
    with pytest.raises(NotFittedError, match="refit=True"):
        found.save(tmp_path / "best")


def test_auc_stays_close_past_the_marks(monkeypatch):
    exact = means(_auc_search())
    monkeypatch.setattr(metrics, "MOST_MARKS", 200)
    assert 0 < np.abs(np.subtract(means(_auc_search()), exact)).max() < 1 / 200


def _auc_search():
    return gg.GridSearch(gg.LogisticRegression(), {"C": [1e-9, 1]}, scoring="roc_auc").fit(X, TWO)


def test_pca_scores_as_scikit_learn_does():
    rows, grid = X @ generator.normal(size=(5, 5)), {"n_components": [1, 3, 5]}
    expected = GridSearchCV(decomposition.PCA(), grid, cv=3).fit(rows)
    np.testing.assert_allclose(
        means(gg.GridSearch(gg.PCA(), grid, cv=3).fit(rows)), means(expected)
    )


@pytest.mark.parametrize(
    "cv", [KFold(3, shuffle=True, random_state=0), TimeSeriesSplit(2), GroupKFold(2), "pairs"]
)
@pytest.mark.parametrize("model", [gg.LinearRegression(), "pipeline"])
def test_splitters_and_pipelines_work_as_in_scikit_learn(cv, model):
    groups = np.arange(len(X)) % 7 if isinstance(cv, GroupKFold) else None
    cv = [([0, 0, *range(900)], range(900, 1000))] if cv == "pairs" else cv
    grid = {"alpha": [1, 500]}
    if model == "pipeline":
        model = make_pipeline(StandardScaler(), gg.LinearRegression())
        grid = {"linearregression__alpha": [1, 500]}
    frame, scoring = pd.DataFrame(X), make_scorer(lambda y, found: -np.abs(y - found).max())
    # scikit-learn 1.10 takes no range of rows.
    listed = [tuple(map(list, pair)) for pair in cv] if isinstance(cv, list) else cv
    for how in (None, scoring):
        ours, theirs = (
            kind(model, grid, cv=folds, scoring=how).fit(frame, Y, groups=groups)
            for kind, folds in ((gg.GridSearch, cv), (GridSearchCV, listed))
        )
        np.testing.assert_allclose(means(ours), means(theirs))


def test_series_are_judged_on_their_last_values():
    steps = np.arange(60.0)
    values = np.r_[steps + generator.normal(0, 0.1, 60), 2 * steps[:40] + generator.normal(size=40)]
    series, grid = np.repeat(["b", "a"], [60, 40]), {"order": [(0, 0, 0), (0, 2, 1)]}
    found = gg.GridSearch(gg.ARIMA(), grid).fit(values, series=series)
    assert found.best_params_ == {"order": (0, 2, 1)} and found.forecast(3).shape == (2, 3)
    errors = np.r_[values[48:60] - values[:48].mean(), values[92:] - values[60:92].mean()]
    assert means(found)[0] == pytest.approx(-np.abs(errors).mean())
    assert gg.GridSearch(gg.ARIMA(), grid, cv=2).fit(values[:60]).n_splits_ == 2
    with pytest.raises(gg.InputError, match="see best_score_"):
        found.score(values)


def ops_run(monkeypatch, call):
    seen = []
    for kind in (HostExecutor, DeviceExecutor):

        def run(self, op, given, real=kind.run):
            seen.append(type(op).__name__)
            return real(self, op, given)

        monkeypatch.setattr(kind, "run", run)
    call()
    return seen


def test_rows_are_binned_once_and_prefixes_and_penalties_cost_nothing(device, monkeypatch):
    seen = ops_run(monkeypatch, lambda: search("boosting", device=device, parallelism=2))
    assert seen.count("Bin") == 1
    # Folds × depths × the most trees, and the refit.
    assert 0 < seen.count("GrowTrees") <= 2 * 2 * 3 + 3
    seen = ops_run(monkeypatch, lambda: search("ridge", device=device, parallelism=2))
    assert seen.count("Gram") == 2 + 1


@pytest.mark.parametrize("name", ["boosting", "logistic", "kmeans"])
@pytest.mark.parametrize("partitions", [1, 2])
def test_the_rows_go_to_their_devices_once(name, partitions):
    model, grid, y, _ = SEARCHES[name]

    def sent(times):
        rows, labels = np.tile(X, (times, 1)), None if y is None else np.tile(y, times)
        placed = {"device": "emulated:2", "partitions": partitions}
        found = gg.GridSearch(model, grid, cv=2, parallelism=2, **placed).fit(rows, labels)
        return traffic(found)["bytes_to_device"]

    # A row brings 5 values, 4 masks, a target, and its number for each device in the bins' sample.
    assert 5 + 4 <= (sent(2) - sent(1)) / len(X) / 8 < 5 + 4 + 1 + partitions + 0.5


def test_a_dataset_is_not_sent_again(accelerator):
    placed = gg.Dataset(np.tile(X, 6), Y, device=accelerator)
    found = gg.GridSearch(gg.LinearRegression(), {"alpha": [1, 2]}).fit(placed)
    assert traffic(found)["bytes_to_device"] < 5 * len(X) * 8
    assert found.report_.to_dict()["partitions"][0]["device"].startswith(accelerator)


class Slow(gg.LinearRegression):
    """Notes how many are in training, and lingers where it can be cancelled."""

    lock, now, seen = threading.Lock(), 0, []

    def fit(self, X, y=None):
        with self.lock:
            Slow.now += 1
            Slow.seen.append(Slow.now)
        try:
            until = time.monotonic() + self.alpha
            while time.monotonic() < until:
                stop_if_cancelled()
                time.sleep(0.005)
            return super().fit(X, y)
        finally:
            with self.lock:
                Slow.now -= 1


@pytest.mark.parametrize("parallelism", [1, 3])
def test_exactly_that_many_train_at_once(parallelism):
    Slow.seen.clear()
    found = gg.GridSearch(Slow(), {"alpha": [0.1] * 5}, parallelism=parallelism).fit(X, Y)
    assert max(Slow.seen) == parallelism == found.report_.to_dict()["parallelism"]


def test_limits_stop_it_with_what_has_finished():
    grid = {"alpha": [0.01, 60, 61]}
    found = gg.GridSearch(Slow(), grid, max_runtime_secs=1e-3, parallelism=2).fit(X, Y)
    assert found.cv_results_["params"] == [{"alpha": 0.01}] and Slow.now == 0
    assert not found.report_.to_dict()["converged"]
    assert len(means(search("boosting", max_models=4))) == 4


def test_progress_shows_and_cancelling_stops_every_candidate(capsys):
    heard = []
    callback = Callback(lambda now: (heard.append(now), callback.cancel.set()))
    with with_callback(callback), pytest.raises(gg.TrainingCancelled):
        gg.GridSearch(Slow(), {"alpha": [60, 0.01, 61]}, parallelism=3, verbose=1).fit(X, Y)
    assert [(now.iteration, now.max_iterations) for now in heard] == [(1, 3)]
    assert Slow.now == 0 and not any("search" in t.name for t in threading.enumerate())
    assert "grid_search" in capsys.readouterr().err


def test_random_draws_repeat_for_a_seed():
    def drawn(grid, **settings):
        found = search("ridge", param_grid=grid, strategy="random", **settings)
        return found.cv_results_["param_alpha"].tolist()

    spread = {"alpha": stats.loguniform(1, 100)}
    assert drawn(spread) == drawn(spread) != drawn(spread, random_state=1)
    assert len(drawn(spread)) == 10 and len(drawn(spread, max_models=3)) == 3
    assert sorted(drawn({"alpha": [1, 2]})) == [1, 2]


def test_a_candidate_that_fails_is_listed_and_the_others_finish():
    with pytest.warns(FitFailedWarning, match="3 of 6 candidates failed"):
        found = search("boosting", param_grid={**TREE_GRID, "max_depth": [0, 2]}, parallelism=2)
    assert [bool(e and "max_depth must" in e) for e in found.cv_results_["error"]] == [
        *[True] * 3,
        *[False] * 3,
    ]
    assert means(found)[3:] == means(search("boosting"))[3:] and np.isnan(means(found)[:3]).all()
    assert found.cv_results_["rank_test_score"][:3].tolist() == [4, 4, 4]
    with pytest.raises(gg.InputError, match=r"none of the 1 candidates.*alpha must"):
        search("ridge", param_grid={"alpha": [-1]})


def test_the_worst_score_still_beats_a_failure():
    with pytest.warns(FitFailedWarning) as caught:
        found = search("ridge", param_grid={"alpha": [-1, 2]}, scoring=lambda *_: -np.inf)
    assert found.cv_results_["rank_test_score"].tolist() == [2, 1] and len(caught) == 1


def test_a_short_model_finishes_though_a_longer_one_diverges():
    model = gg.GradientBoostingRegressor(learning_rate=1e30, max_depth=1)
    with pytest.warns(FitFailedWarning, match="diverged"):
        found = gg.GridSearch(model, {"n_estimators": [1, 50]}).fit(X, Y)
    assert found.best_params_ == {"n_estimators": 1}


@pytest.mark.parametrize("after", [0, 9, 60])
def test_running_out_of_memory_lowers_the_parallelism_and_changes_no_score(after, accelerator):
    with gg.testing.inject_fault("oom", after):
        found = search("boosting", device=accelerator, parallelism=3)
    assert means(found) == means(search("boosting", device=accelerator))
    assert [fault["kind"] for fault in found.report_.to_dict()["faults"]] == ["oom"]


def test_the_host_running_out_of_memory_is_retried_too(monkeypatch):
    real, failures = Predictor._final, [MemoryError()]
    expected = means(search("ridge", scoring="neg_max_error"))

    def final(*arguments):
        if failures:
            raise failures.pop()
        return real(*arguments)

    monkeypatch.setattr(Predictor, "_final", final)
    assert means(search("ridge", scoring="neg_max_error", parallelism=2)) == expected


def test_a_lost_device_leaves_the_search_to_the_cpu(accelerator):
    expected = means(search("forest", device="cpu"))
    with (
        gg.config_context(on_fault="fallback"),
        gg.testing.inject_fault("lost", 40),
        pytest.warns(gg.FallbackWarning),
    ):
        found = search("forest", device=accelerator, parallelism=2)
    np.testing.assert_allclose(means(found), expected, rtol=1e-12)


def test_a_loss_that_runs_meet_at_different_iterations_is_listed_once():
    costs, fault = Costs(), DeviceFault("lost", "cuda:0", "it fell off the bus")
    for iteration in (2, 0, 1):
        costs.add(replace(RunCounters.of(1), faults=[fault_entry(fault, iteration)]))
    assert costs.faults == [fault_entry(fault, 2)]


@pytest.mark.host_only
def test_a_tight_limit_admits_fewer_and_is_kept():
    rows, y = np.tile(X, (40, 1)).astype(np.float32), np.tile(TWO, 40)
    gg.set_config(threads=4)

    def run(limit):
        found = gg.GridSearch(
            BOOSTING, {"max_depth": [2, 3, 4, 5], "n_estimators": [2]}, parallelism=0, device="cpu"
        )
        tracemalloc.start()
        try:
            with gg.config_context(memory_limit=limit):
                found.fit(rows, y)
            return found, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    gg.GridSearch(BOOSTING, TREE_GRID, device="cpu").fit(rows[:3000], y[:3000])  # compiles
    (free, _), (tight, peak) = run(None), run(10 << 20)
    assert means(tight) == means(free) and peak < 10 << 20
    assert tight.report_.to_dict()["parallelism"] < free.report_.to_dict()["parallelism"] == 4


def test_encoded_columns_suit_each_candidate():
    frame = pd.DataFrame({"x": X[:, 0], "town": np.array(list("abc"))[THREE], "y": Y})
    settings = {"features": ["x", "town"], "label": "y", "sample_weight": None, "dtype": None}
    for alphas in ([0, 1e9], [1, 1e9]):
        found = gg.GridSearch(gg.LinearRegression(), {"alpha": alphas})
        for model in (found, alone := gg.LinearRegression(alpha=alphas[0])):
            fit_encoded(model, frame, standardize=True, **settings)
        np.testing.assert_array_equal(found.best_estimator_.coef_, alone.coef_)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"param_grid": {"alhpa": [1]}}, "names 'alhpa'"),
        ({"param_grid": {"alpha": 1}}, "lists of values"),
        ({"param_grid": {"device": ["cpu"]}}, "placed once"),
        ({"param_grid": []}, "no candidates"),
        ({"estimator": gg.LinearRegression}, "estimator must"),
        ({"cv": [(range(9), [])]}, "none to validate on"),
        ({"parallelism": -1}, "parallelism must"),
        ({"strategy": "best"}, "strategy must"),
        ({"scoring": "aucc"}, "scoring must"),
        ({"scoring": ["r2", "r2"]}, "scoring must"),
        ({"scoring": ["r2"]}, "refit must name"),
        ({"refit": lambda results: -1}, "refit must return"),
        ({"error_score": "skip"}, "error_score must"),
        ({"cv": 1}, "cv must"),
        ({"cv": 5000}, "2400 rows"),
        ({"cv": 0.99999}, "of 2400 rows leaves none"),
        ({"max_runtime_secs": 0}, "max_runtime_secs must"),
    ],
)
def test_a_bad_parameter_is_named(settings, message):
    with pytest.raises(gg.InputError, match=message):
        search("ridge", **settings)
