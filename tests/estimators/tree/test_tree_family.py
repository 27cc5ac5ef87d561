"""What decision trees, forests and boosting all promise."""

import pickle
import threading
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

import gpugnok as gg
from gpugnok.engine.progress import Callback, with_callback
from gpugnok.fallback.runtime import programs
from tests.support.samples import from_device, on_device, traffic, with_fault
from tests.support.tree_samples import KINDS, model_of, scores, table, target_of, tree_bits

X, Y = table(3300)
every_kind = pytest.mark.parametrize("name", KINDS)
some_kinds = pytest.mark.parametrize("name", ["forest of classes", "squared"])


def fit(name, rows=X, weights=None, **settings):
    return model_of(name, **settings).fit(rows, target_of(name, Y[: len(rows)]), weights)


def not_repeats(estimator):
    """As scikit-learn says of its own forests: a row is drawn, or left out, as a whole."""
    reason = "a weight of n is one row to draw, not n rows"
    drawn = getattr(estimator, "bootstrap", False)
    checks = (f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse"))
    return dict.fromkeys(checks, reason) if drawn else {}


@pytest.mark.host_only
@parametrize_with_checks(
    [
        gg.DecisionTreeClassifier(device="cpu"),
        gg.DecisionTreeRegressor(device="cpu"),
        gg.RandomForestClassifier(5, device="cpu"),
        gg.RandomForestRegressor(5, device="cpu"),
        gg.GradientBoostingClassifier(n_estimators=10, min_samples_leaf=1, device="cpu"),
        gg.GradientBoostingRegressor(n_estimators=10, min_samples_leaf=1, device="cpu"),
    ],
    expected_failed_checks=not_repeats,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@every_kind
def test_any_split_gives_the_same_bits(name, device):
    """The rows are sorted by target, so partitions lack classes; of nine, five have no rows."""
    order = np.argsort(Y)
    rows, y, weights = X[order], target_of(name, Y[order]), np.arange(len(X)) % 4 / 3
    several, found = "emulated:3" if device == "emulated" else device, []
    for where, partitions, threads in [(device, 1, 1), (several, 9, 3)]:
        gg.set_config(threads=threads)
        model = model_of(name, device=where, partitions=partitions).fit(rows, y, weights)
        found.append((tree_bits(model), model.report_.to_dict()["loss"], scores(model, X).data))
    assert found[0] == found[1]


@pytest.mark.host_only
@pytest.mark.parametrize("name", ["forest of classes", "binary"])
def test_threads_that_share_a_node_give_the_same_bits(name):
    rows, y = table(90_000, 41)
    found = []
    for threads in (1, 3):
        gg.set_config(threads=threads)
        model = model_of(name, device="cpu", max_depth=9, max_bins=255)
        found.append(tree_bits(model.fit(rows, target_of(name, y))))
    assert found[0] == found[1]


@every_kind
def test_kernels_and_cpu_kernels_grow_the_same_trees(name, accelerator):
    rows = X.astype(np.float64) if name in ("squared", "softmax") else X
    ours, cpu_kernel = (fit(name, rows, device=where) for where in (accelerator, "cpu"))
    if name in ("binary", "softmax", "poisson"):  # each has its own exponential
        np.testing.assert_array_equal(ours._trees.nodes, cpu_kernel._trees.nodes)
        np.testing.assert_allclose(scores(ours, rows), scores(cpu_kernel, rows), rtol=1e-5)
    else:
        assert tree_bits(ours) == tree_bits(cpu_kernel)
        np.testing.assert_array_equal(scores(ours, rows), scores(cpu_kernel, rows))
    losses = [model.report_.to_dict()["loss"] for model in (ours, cpu_kernel)]
    np.testing.assert_allclose(*losses, rtol=1e-5)


@pytest.mark.parametrize(
    ("rows", "width", "classes", "settings"),
    [
        (1, 3, 0, {}),
        (2100, 141, 0, {"max_depth": 2}),  # too wide to stage a row
        (9001, 9, 0, {"max_depth": 2}),  # more rows than one block adds up at a time
        (6000, 3, 40, {"max_depth": 2}),  # one column's classes outgrow shared memory
        (300, 33, 3, {}),  # down to single rows
    ],
)
def test_kernels_take_awkward_shapes(rows, width, classes, settings, accelerator):
    values, y = table(rows, width)
    y = np.argsort(np.argsort(y)) * classes // rows if classes else y
    kind = gg.DecisionTreeClassifier if classes else gg.DecisionTreeRegressor
    ours, cpu_kernel = (kind(**settings, device=on).fit(values, y) for on in (accelerator, "cpu"))
    assert tree_bits(ours) == tree_bits(cpu_kernel)
    np.testing.assert_array_equal(scores(ours, values), scores(cpu_kernel, values))


def test_a_level_in_several_turns_gives_the_same_tree(accelerator, monkeypatch):
    def grown(device=accelerator):
        return fit("tree of classes", X[:1500], max_depth=7, device=device)

    whole = grown()
    monkeypatch.setattr("gpugnok.algos.tree.grower._LEAST_TURN_WORDS", 1)
    batched = grown()
    assert traffic(batched)["launches"] > traffic(whole)["launches"]
    assert tree_bits(batched) == tree_bits(whole) == tree_bits(grown("cpu"))


@pytest.mark.host_only
@every_kind
def test_histograms_and_small_nodes_rows_give_the_same_tree(name, monkeypatch):
    settings = {"weights": np.arange(len(X)) % 3, "max_depth": 11, "device": "cpu"}
    expected = tree_bits(fit(name, **settings))
    monkeypatch.setattr("gpugnok.fallback.tree.growth._MOST_SMALL_ROWS", 0)
    assert tree_bits(fit(name, **settings)) == expected
    monkeypatch.setattr("gpugnok.fallback.tree.growth._KEPT_HISTOGRAMS", 0)
    monkeypatch.setattr(programs, "_UNBROKEN_CYCLES", 1)  # it pauses after every step
    assert tree_bits(fit(name, **settings)) == expected


def test_one_very_deep_tree_is_cancelled_part_way(device, monkeypatch):
    """Each level can part only one row from the others, so the tree takes hundreds of turns."""
    rows, y = np.tri(400, dtype=np.float32), np.arange(400) % 2
    model, cancel, checks = gg.DecisionTreeClassifier(device=device), threading.Event(), []
    monkeypatch.setattr(programs, "_UNBROKEN_CYCLES", 10_000)
    # Only the checks inside the tree can be so many.
    monkeypatch.setattr(cancel, "is_set", lambda: checks.append(0) or len(checks) > 30)
    with with_callback(Callback(lambda _: None, cancel)), pytest.raises(gg.TrainingCancelled):
        model.fit(rows, y)
    assert len(checks) < 35 and not hasattr(model, "classes_")


@pytest.mark.parametrize("name", ["binary", "forest of classes"])
def test_many_small_trees_score_as_the_kernel_walks_them(name, accelerator):
    """The CPU sweeps those that split on no category."""
    model = fit(name, n_estimators=12, max_depth=3, max_features=2, device="cpu")
    rules = np.maximum.reduceat(model._trees.nodes[:, 1], model._trees.starts[:-1, 0])
    assert 2 < np.sum(rules < 512) < 12
    score = getattr(model, "decision_function", model.predict_proba)
    expected = score(X)
    model.device = accelerator
    np.testing.assert_array_equal(score(X), expected)


@pytest.mark.parametrize(
    ("name", "kind", "several"),
    [("quantile", "oom", False), ("forest of classes", "lost", True), ("binary", "lost", False)],
)
def test_a_fault_at_any_launch_gives_the_right_model(name, kind, several, accelerator):
    def run():
        where = "emulated:2" if several else accelerator
        return fit(name, X[:1100], device=where, partitions=2, max_depth=2, max_bins=7)

    expected = run()
    for after in range(traffic(expected)["launches"]):
        model = with_fault(kind, after, run)
        assert [fault["kind"] for fault in model.report_.to_dict()["faults"]] == [kind]
        np.testing.assert_array_equal(model._trees.nodes, expected._trees.nodes)
        tolerance = 1e-5 if name == "binary" else 0  # each side has its own exponential
        np.testing.assert_allclose(model._trees.values, expected._trees.values, rtol=tolerance)
    for after in range(3):
        found = with_fault(kind, after, lambda: scores(expected, X[:1100]))
        np.testing.assert_allclose(found, scores(expected, X[:1100]), rtol=1e-6)


def test_a_tree_takes_one_wait_and_no_row_reaches_the_host(accelerator):
    def a_tree(depth, rows=None):
        placed = gg.Dataset(X[:rows], Y[:rows], device=accelerator)
        model_of("squared", n_estimators=1, max_depth=1).fit(placed)  # places the targets
        one, two = (
            model_of("squared", n_estimators=n, max_depth=depth, min_samples_leaf=1).fit(placed)
            for n in (1, 2)
        )
        leaves = len(two._trees.values) - len(one._trees.values)
        return leaves, {key: count - traffic(one)[key] for key, count in traffic(two).items()}

    (few, shallow), (many, deep) = a_tree(2), a_tree(6)
    assert few == 4 and many > 40
    assert deep["launches"] - shallow["launches"] <= 4 * 6
    assert deep["syncs"] == shallow["syncs"] == 1
    assert shallow["bytes_from_device"] == a_tree(2, 1100)[1]["bytes_from_device"] < 8000


@pytest.mark.host_only
@pytest.mark.parametrize(
    "model",
    [
        gg.GradientBoostingClassifier(n_estimators=2, device="cpu"),
        gg.RandomForestClassifier(1, max_depth=20, device="cpu"),
        gg.DecisionTreeClassifier(device="cpu"),
    ],
    ids=lambda model: type(model).__name__,
)
def test_even_a_deep_tree_allocates_less_than_the_rows(model):
    """The histograms take some megabytes whatever the rows, so the table must be large."""
    rows, y = table(800_000, 32)
    y = y + rows[:, 5] > 1
    model.fit(rows[:3000], y[:3000])  # compiles
    tracemalloc.start()
    try:
        model.fit(rows, y)
        assert tracemalloc.get_traced_memory()[1] < rows.nbytes
    finally:
        tracemalloc.stop()


@some_kinds
def test_any_layout_gives_the_same_bits_and_stays_as_it_was(name, device):
    rows = X[:1100]
    frozen = rows.copy()
    frozen.flags.writeable = False
    doubled = pa.table(dict(zip("abcdef", np.vstack([rows, rows]).T, strict=True)))
    chunked = pa.concat_tables([doubled.slice(1100, 13), doubled.slice(13, 1087)])
    layouts = [np.asfortranarray(rows), np.repeat(rows, 2, axis=1)[:, ::2], frozen]
    expected = tree_bits(fit(name, rows, device=device))
    for layout in (*layouts, chunked):
        assert tree_bits(fit(name, layout, device=device)) == expected
    assert all(np.array_equal(layout, rows, equal_nan=True) for layout in layouts)
    placed = gg.Dataset(rows, target_of(name, Y[:1100]), device=device)
    assert tree_bits(model_of(name).fit(placed)) == expected


@some_kinds
def test_rows_on_a_device_give_the_same_bits_and_results_there(name, accelerator):
    rows, y = on_device(X, accelerator), on_device(target_of(name, Y), accelerator)
    model = model_of(name, categorical_features=None).fit(rows, y)
    assert tree_bits(model) == tree_bits(fit(name, categorical_features=None, device=accelerator))
    np.testing.assert_array_equal(from_device(model.predict(rows)), model.predict(X))


@every_kind
def test_rows_of_no_weight_count_for_nothing(name):
    weights, rows, y = np.arange(len(X)) % 3, X.copy(), Y.copy()
    expected = fit(name, weights=weights, device="cpu")
    rows[weights == 0], y[weights == 0] = 1e30, Y[0]
    model = model_of(name, device="cpu").fit(rows, target_of(name, y), weights)
    np.testing.assert_array_equal(model._binning.cuts, expected._binning.cuts)
    np.testing.assert_array_equal(scores(model, X), scores(expected, X))


@some_kinds
def test_tiny_and_distant_columns_split_as_any_other(name, device):
    rows = X[:1100].astype(np.float64)
    moved = rows * [1e-9, 1e200, 1, 1, 1, 1] + [0, 0, 0, 0, 0, 2e4]
    usual, odd = (scores(fit(name, r, device=device), r) for r in (rows, moved))
    np.testing.assert_array_equal(odd, usual)


@some_kinds
def test_an_infinity_is_an_error_that_names_its_column(name, device):
    rows, model = X[:1100].copy(), fit(name, X[:1100], device=device)
    before, rows[1050, 3] = tree_bits(model), -np.inf
    for call in (lambda: model.fit(rows, target_of(name, Y[:1100])), lambda: model.predict(rows)):
        with pytest.raises(gg.InputError, match=r"column 3 has 1 infinite.*row 1050"):
            call()
    assert tree_bits(model) == before


@pytest.mark.parametrize("kind", [gg.DecisionTreeClassifier, gg.GradientBoostingClassifier])
@pytest.mark.parametrize("labels", [[3, 7], [False, True], ["no", "sí"], ["a", "b", "c"]])
def test_labels_come_back_as_they_came(kind, labels):
    y = np.array(labels)[np.arange(120) * len(labels) // 120]
    rows = np.arange(120.0)[:, None]
    found = kind().fit(rows, y).predict(rows)
    assert found.dtype == y.dtype and found.tolist() == y.tolist()


@every_kind
def test_a_saved_or_pickled_model_predicts_the_same(name, tmp_path):
    frame = pd.DataFrame(X, columns=list("abcdef")).assign(c=[f"level {c}" for c in X[:, 2]])
    model = fit(name, frame, categorical_features=None, device="cpu")
    model.save(tmp_path / "model")
    turned = frame.iloc[:, ::-1].assign(c=pd.Categorical(frame.c, sorted(set(frame.c))[::-1]), z=1)
    for copy in (gg.load(tmp_path / "model", "cpu"), pickle.loads(pickle.dumps(model))):
        assert copy.get_params() == model.get_params()
        np.testing.assert_array_equal(copy.feature_importances_, model.feature_importances_)
        np.testing.assert_array_equal(scores(copy, turned), scores(model, frame))


@pytest.mark.parametrize("column", range(4))
def test_a_file_whose_nodes_point_outside_is_refused(column, tmp_path):
    model = fit("squared", device="cpu")
    model._trees.nodes[0, column] = 10_000
    model.save(tmp_path / "model")
    with pytest.raises(gg.InputError, match=r"not a valid model.*outside"):
        gg.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "parameter", "value"),
    [
        ("tree of classes", "max_depth", 0),
        ("tree of classes", "max_bins", 256),
        ("tree of numbers", "min_samples_leaf", -1),
        ("tree of numbers", "min_samples_split", 1.0),
        ("tree of numbers", "min_weight_fraction_leaf", 0.6),
        ("forest of classes", "max_features", "half"),
        ("forest of numbers", "n_estimators", 0),
        ("binary", "loss", "poisson"),
        ("squared", "subsample", 1.5),
        ("squared", "cat_smooth", -1),
        ("squared", "learning_rate", 0),
        ("quantile", "quantile", 1),
    ],
)
def test_a_bad_parameter_is_named(name, parameter, value):
    with pytest.raises(gg.InputError, match=f"^{parameter} must"):
        fit(name, **{parameter: value})
