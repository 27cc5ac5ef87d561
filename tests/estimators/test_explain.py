"""`explain`, `apply`, `dump_trees` and `export_text`, against oracles that read only the dump."""

import functools
import itertools
import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import sparse
from sklearn.exceptions import NotFittedError

import gpugnok as gg
from gpugnok.algos.tree import shap as tree_shap
from gpugnok.estimators.inspection import trees as inspection
from gpugnok.estimators.interface import first_rounds
from gpugnok.estimators.shared.encoded import fit_encoded
from gpugnok.estimators.shared.table_model import TableModel
from gpugnok.estimators.shared.tasks import CLASSIFICATION, CLUSTERING
from tests.support.samples import with_fault
from tests.support.tree_samples import KINDS, model_of, table, target_of


def mixed(rows=2500, seed=0):
    """Gaps, ties, exclusive columns, dates, a small category, and one that is cut in parts."""
    draw = np.random.default_rng(seed)
    size, shop, town = (
        draw.lognormal(4, 1, rows),
        draw.integers(0, 400, rows),
        draw.integers(0, 5, rows),
    )
    flags, day = np.eye(3)[draw.integers(0, 3, rows)], draw.integers(19_000, 19_020, rows)
    gaps = draw.random(rows) < 0.15
    y = np.log(size) - 5 + shop % 3 * (1 + flags[:, 0]) - town % 2 + (day > 19_010) - gaps
    columns = {
        "size": pa.array(size, mask=gaps),
        "shop": [f"s{number}" for number in shop],
        "town": pa.array(np.array([*"ABCDE"])[town], mask=draw.random(rows) < 0.1),
        "red": flags[:, 0],
        "blue": flags[:, 1],
        "day": pa.array(day.astype("datetime64[D]")),
    }
    return pa.table(columns), y


FRAME, Y = mixed()


def fitted(name, **settings):
    settings = {"categorical_features": None, "max_depth": 5, "max_features": None, **settings}
    return model_of(name, device="cpu", **settings).fit(FRAME, target_of(name, Y))


def raw_scores(model, X):
    for method in ("decision_function", "predict_proba"):
        if hasattr(model, method):
            return getattr(model, method)(X)
    logged = getattr(model, "loss", "") == "poisson" or isinstance(model, gg.PoissonRegressor)
    return np.log(model.predict(X)) if logged else model.predict(X)


def assert_adds_up(model, X, tolerance):
    values, base_values, _ = model.explain(X)
    scores = raw_scores(model, X)
    assert base_values.shape == scores.shape
    np.testing.assert_allclose(base_values + values.sum(axis=1), scores, rtol=0, atol=tolerance)


def records(frame):
    return frame.drop_columns("day").append_column("day", frame["day"].cast("int32")).to_pylist()


def dumped(model):
    nodes = model.dump_trees().to_pylist()
    return [list(own) for _, own in itertools.groupby(nodes, lambda node: node["tree"])]


def child(node, row):
    if (value := row[node["feature"]]) is None:
        left = node["missing_left"]
    elif node["threshold"] is None:
        left = str(value) in node["left_levels"]
    else:
        left = value <= node["threshold"]
    return node["left" if left else "right"]


def expectation(tree, row, known, at=0):
    """Follow the row on the known columns, and the training rows on the others."""
    if (node := tree[at])["feature"] is None:
        return np.array(node["value"])
    if node["feature"] in known:
        return expectation(tree, row, known, child(node, row))
    sides = node["left"], node["right"]
    total = sum(tree[side]["cover"] for side in sides)
    return sum(tree[side]["cover"] / total * expectation(tree, row, known, side) for side in sides)


def score(model, trees, row, known):
    terms = np.array([expectation(tree, row, known) for tree in trees])
    if "class" in trees[0][0]:
        labels = np.array([tree[0]["class"] for tree in trees])
        return np.array([terms[labels == label].sum() for label in model.classes_])
    return terms.sum(axis=0) if hasattr(model, "learning_rate") else terms.mean(axis=0)


def brute_force(model, trees, row):
    width = len(row)
    subsets = [s for size in range(width + 1) for s in itertools.combinations(row, size)]
    worth = {frozenset(subset): score(model, trees, row, subset) for subset in subsets}
    values = [
        sum(
            (worth[known | {name}] - worth[known]) / (width * math.comb(width - 1, len(known)))
            for known in worth
            if name not in known
        )
        for name in row
    ]
    return values, worth[frozenset()]


@pytest.mark.parametrize("name", KINDS)
def test_tree_values_are_shapleys_by_brute_force(name, device):
    model, rows = fitted(name), FRAME[:6]
    assert model.set_params(device=device).explain(rows).feature_names == FRAME.column_names
    found, trees = model.explain(rows), dumped(model)
    for at, row in enumerate(records(rows)):
        values, base = brute_force(model, trees, row)
        np.testing.assert_allclose(found.values[at], values, rtol=0, atol=1e-13)
        np.testing.assert_allclose(found.base_values[at], base, rtol=0, atol=1e-13)
    assert_adds_up(model, FRAME[:70], 1e-12)


def test_the_parts_of_a_large_category_are_one_player():
    model = gg.DecisionTreeRegressor(max_depth=6, device="cpu").fit(FRAME, Y)
    splits = model._trees.nodes[model.dump_trees()["feature"].to_numpy() == "shop"]
    assert len(set(splits[:, 0])) > 1
    for row, found in zip(records(FRAME[:4]), model.explain(FRAME[:4]).values, strict=True):
        np.testing.assert_allclose(found, brute_force(model, dumped(model), row)[0], atol=1e-13)


@pytest.mark.parametrize("name", KINDS)
def test_the_dump_leads_rows_to_the_leaves_of_apply_and_to_their_scores(name):
    model = fitted(name)
    trees, rows = dumped(model), FRAME[:200]
    cuts = [node["threshold"] for tree in trees for node in tree if node["feature"] == "size"]
    cuts = np.array([cut for cut in cuts if np.isfinite(cut)])
    assert len(cuts)
    edges = np.resize([cuts, np.nextafter(cuts, np.inf)], len(rows))
    rows = pa.concat_tables([rows, rows.set_column(0, "size", [edges])])

    def leaf(tree, row, at=0):
        return at if tree[at]["feature"] is None else leaf(tree, row, child(tree[at], row))

    expected = [[leaf(tree, row) for tree in trees] for row in records(rows)]
    shapes = {"tree of classes": (), "tree of numbers": (), "binary": (2, 1), "softmax": (2, 3)}
    assert model.apply(rows).shape == (len(rows), *shapes.get(name, (2,)))
    assert model.apply(rows).reshape(len(rows), -1).tolist() == expected
    scores = [score(model, trees, row, row) for row in records(rows)]
    np.testing.assert_allclose(scores, raw_scores(model, rows), atol=1e-12)


def test_node_numbers_past_a_floats_digits(monkeypatch, device):
    model = fitted("forest of numbers")
    expected = model.apply(FRAME[:99])
    monkeypatch.setattr(inspection, "_DIGIT", 8)
    assert expected.max() > 8
    np.testing.assert_array_equal(model.set_params(device=device).apply(FRAME[:99]), expected)


def test_rules_read_in_the_sources_terms():
    town, size = ["Aden", "Aden", "Aden", "Bern", "Bern", "Cork"], [1.0, 2.0, None, 1.0, 2.0, 1.0]
    rows = pa.table({"town": town, "size m²": size})
    model = gg.DecisionTreeRegressor().fit(rows, [1.0, 3, 1, 50, 50, 50])
    assert model.export_text() == (
        "if town in {'Aden'}:\n"
        '    if "size m²" <= 1.5 or missing:\n'
        "        leaf 3: 1 (cover 2)\n"
        "    else:\n"
        "        leaf 4: 3 (cover 1)\n"
        "else:\n"
        "    leaf 2: 50 (cover 3)\n"
    ).replace(
        "{'Aden'}", "{'Aden'}" + " or missing" * model.dump_trees()["missing_left"][0].as_py()
    )
    days = pa.table({"day": np.array(["2024-02-28", "2024-03-01"], "datetime64[D]")})
    text = gg.DecisionTreeClassifier().fit(days, ["no", "yes"]).export_text()
    assert "day <= 19782.0 days (as a date, 2024-02-29 00:00:00)" in text
    assert "leaf 2: {'yes': 1} (cover 1)" in text
    assert fitted("softmax").export_text(-2).startswith("# adds to the score of class 1\n")
    for tree in (1, -2, 0.0, "0", False):
        with pytest.raises(gg.InputError, match="tree must be a number from 0 to 0"):
            model.export_text(tree)


def by_subset_sizes(tree, row, at=0, path=()):
    """Shapley's sum for paths that repeat no column, by polynomials that count the known ones."""
    if (node := tree[at])["feature"] is not None:
        for side in node["left"], node["right"]:
            step = node["feature"], tree[side]["cover"] / node["cover"], child(node, row) == side
            yield from by_subset_sizes(tree, row, side, (*path, step))
        return
    weights = [1 / (len(path) * math.comb(len(path) - 1, size)) for size in range(len(path))]
    for name, share, met in path:
        others = ([z, float(o)] for other, z, o in path if other != name)
        worth = functools.reduce(np.convolve, others, np.ones(1))
        yield int(name[1:]), node["value"] * (met - share) * (worth @ weights)


def test_long_paths_lose_no_digits():
    X = np.eye(450, 150)  # whether any column is set takes one chain of splits
    rows = (np.random.default_rng(0).random((40, 150)) < np.linspace(0, 1, 40)[:, None] ** 4) * 1.0
    model = gg.DecisionTreeRegressor(device="cpu").fit(X, X.sum(axis=1))
    assert model.get_depth() == 150
    assert_adds_up(model, rows, 1e-13)
    model.fit(X[:, :50], X[:, :50].sum(axis=1))
    row = {f"x{at}": value for at, value in enumerate(rows[22, :50])}
    expected = np.bincount(*zip(*by_subset_sizes(dumped(model)[0], row), strict=True))
    np.testing.assert_allclose(model.explain(rows[22:23, :50]).values[0], expected, rtol=1e-11)


def test_deep_forests_match_the_shap_package():
    shap = pytest.importorskip("shap")
    X, y = table(600, 12, "float64")
    X = np.nan_to_num(X)
    model, trees = gg.RandomForestRegressor(3, random_state=0, device="cpu").fit(X, y), []
    for nodes in dumped(model):

        def column(name, empty, nodes=nodes):
            return np.array([empty if node[name] is None else node[name] for node in nodes])

        trees.append(
            {
                "children_left": column("left", -1),
                "children_right": column("right", -1),
                "children_default": column("left", -1),
                "features": np.array([int(name[1:]) for name in column("feature", "x-2")]),
                "thresholds": column("threshold", 0.0),
                "values": column("value", 0.0)[:, None] / 3,
                "node_sample_weight": column("cover", 0.0),
            }
        )
    assert model._trees.depths.max() > 12
    expected = shap.TreeExplainer({"trees": trees}).shap_values(X[:40], check_additivity=False)
    np.testing.assert_allclose(model.explain(X[:40]).values, expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("name", ["adult", "letter"])
def test_values_add_up_on_real_tables(name, shared_file):
    rows, label = pq.read_table(shared_file(f"{name}.parquet")), {"adult": "income"}.get(name, name)
    X, y = rows.drop_columns([label, "is_test"]), rows[label]
    for model in gg.GradientBoostingClassifier(n_estimators=4), gg.RandomForestClassifier(2):
        assert_adds_up(model.set_params(device="cpu", random_state=0).fit(X, y), X[:200], 1e-6)


def test_the_same_bits_at_any_partition_count_and_after_any_fault(monkeypatch, accelerator):
    monkeypatch.setattr(tree_shap, "_BATCH_NODES", 20)
    model, rows = fitted("softmax"), FRAME[:2100]
    model._trees = model._trees[:3]
    on_cpu = model.explain(rows).values
    assert len(tree_shap._arranged[model._trees].batches) > 1
    assert_adds_up(model, rows, 1e-12)
    with gg.config_context(threads=1):
        np.testing.assert_array_equal(model.set_params(partitions=3).explain(rows).values, on_cpu)
    np.testing.assert_array_equal(model.explain(rows[77:78]).values, on_cpu[77:78])

    whole = model.set_params(partitions=1, device=accelerator).explain(rows).values
    np.testing.assert_allclose(whole, on_cpu, rtol=0, atol=1e-14)
    model.set_params(
        partitions=3, device="emulated:2" if accelerator == "emulated" else accelerator
    )
    np.testing.assert_array_equal(model.explain(rows).values, whole)

    model.set_params(partitions=1, device=accelerator)
    launches = 1 + len(tree_shap._arranged[model._trees].batches)
    for kind, after in itertools.product(["oom", "lost"], range(launches)):
        found = with_fault(kind, after, lambda: model.explain(rows[:40]))
        np.testing.assert_array_equal(found.values, on_cpu[:40])


def test_rows_that_do_not_fit_are_streamed(accelerator):
    X, y = table(12_000, 24)
    model = model_of("squared", device="cpu", max_depth=2).fit(X, y)
    expected = model.explain(X).values
    with gg.config_context(memory_limit=2_000_000):
        found = model.set_params(device=accelerator).explain(X).values
    assert found.nbytes > 2_000_000
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-14)


def test_trees_without_a_split_and_forests_of_one_class(device):
    X = np.arange(12.0).reshape(6, 2)
    found = gg.DecisionTreeRegressor(device=device).fit(X, np.full(6, 7.0)).explain(X)
    assert (found.values.tolist(), found.base_values.tolist()) == ([[0, 0]] * 6, [7] * 6)
    model = gg.RandomForestClassifier(2, bootstrap=False, device=device).fit(X, ["a"] * 6)
    assert_adds_up(model, X, 0)
    assert model.export_text() == "leaf 0: {'a': 1} (cover 6)\n"


@pytest.mark.parametrize("name", ["squared", "softmax"])
def test_boosting_that_kept_no_round_is_its_base_value(name):
    model = first_rounds(fitted(name), 0)
    assert_adds_up(model, FRAME[:9], 1e-12)
    assert not model.explain(FRAME[:9]).values.any()
    assert len(model.dump_trees()) == model.apply(FRAME[:9]).size == 0
    with pytest.raises(gg.InputError, match="has no trees"):
        model.export_text()


def test_levels_are_listed_in_order():
    rows = pa.table({"size": [10] * 5 + [9] * 3 + [2] * 4 + [30] * 2 + [4]})
    model = gg.DecisionTreeRegressor(categorical_features=["size"])
    model.fit(rows, [0.0] * 12 + [1.0] * 3)
    assert model.dump_trees()["left_levels"][0].as_py() in (["2", "9", "10"], ["4", "30"])


def test_a_model_that_encodes_float32_columns_rounds_before_it_compares():
    rows = pa.table({"x": np.float32([0.1, 0.2]), "town": ["Aden"] * 2})
    model = gg.DecisionTreeRegressor().fit(rows, [0.0, 1.0])
    root = dumped(model)[0][0]
    near = root["threshold"] + np.linspace(-2e-8, 2e-8, 9)
    expected = [child(root, {"x": float(np.float32(x))}) for x in near]
    assert model.apply(pa.table({"x": near, "town": ["Aden"] * 9})).tolist() == expected


RELEASED = Path(__file__).parents[1] / "released" / "1"


@pytest.mark.parametrize("name", ["gradient_boosting_classifier", "random_forest_regressor"])
def test_released_trees_show_themselves_but_must_be_trained_again_to_explain(name):
    model = gg.load(RELEASED / f"{name}.safetensors", "cpu")
    rows, trees = pq.read_table(RELEASED / "rows.parquet")[:20], dumped(model)
    with pytest.raises(gg.InputError, match="train it again"):
        model.explain(rows)
    scores = [score(model, trees, row, row) for row in records(rows)]
    np.testing.assert_allclose(scores, raw_scores(model, rows), atol=1e-12)
    assert model.dump_trees()["cover"].null_count == len(model._trees.nodes)
    assert "cover" not in model.export_text()


@pytest.mark.parametrize("name", ["linear_regression", "logistic_regression"])
def test_released_linear_models_explain(name):
    model = gg.load(RELEASED / f"{name}.safetensors", "cpu")
    assert_adds_up(model, pq.read_table(RELEASED / "rows.parquet"), 1e-12)


LINEAR = {
    "least squares": (gg.LinearRegression(), Y),
    "two targets": (gg.Ridge(), np.column_stack([Y, Y**2])),
    "lasso": (gg.Lasso(alpha=0.01), Y),
    "two classes": (gg.LogisticRegression(), Y > 0),
    "three classes": (gg.LogisticRegression(), np.digitize(Y, [0, 2])),
    "poisson": (gg.PoissonRegressor(alpha=0.01), np.rint(np.abs(Y))),
}


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("name", LINEAR)
def test_a_linear_value_is_what_is_lost_by_averaging_over_the_column(name, standardize, tmp_path):
    (model, y), count = LINEAR[name], 300
    size = FRAME["size"].fill_null(50.0).to_numpy()[:count] / 100
    X = pa.table({"town": FRAME["town"][:count], "size": size, "red": FRAME["red"][:count]})
    weights = np.arange(count) % 3 + 0.5
    model.set_params(device="cpu")
    rows, names = (
        X.append_column("w", [weights]),
        {"features": X.column_names, "sample_weight": "w"},
    )
    if y.ndim == 1:
        rows = rows.append_column("y", [y[:count]])
        fit_encoded(model, rows, label="y", standardize=standardize, dtype=None, **names)
    else:
        model.fit(gg.Dataset(rows, y[:count], device="cpu", **names))
    model.save(tmp_path / "model")
    found, scores = gg.load(tmp_path / "model", "cpu").explain(X), raw_scores(model, X)
    np.testing.assert_allclose(found.base_values[0], np.average(scores, 0, weights), atol=1e-9)
    for row, at in itertools.product(range(3), range(3)):
        varied = X.take([row] * count).set_column(at, X.column_names[at], X[at])
        mean = np.average(raw_scores(model, varied), 0, weights)
        np.testing.assert_allclose(found.values[row, at], scores[row] - mean, atol=1e-9)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_linear_baseline_is_the_mean_even_beside_an_outlier(device):
    X = np.random.default_rng(0).normal(size=(3000, 2))
    y, X[0, 0] = X.sum(axis=1) > 0.5 * np.sin(np.arange(3000)), 1e9
    model = gg.LogisticRegression(device="cpu").fit(X, y).set_params(device=device)
    expected = (X[:50] - X.mean(axis=0)) * model.coef_
    np.testing.assert_allclose(model.explain(X[:50]).values, expected, rtol=1e-9)


def test_an_offset_is_part_of_the_base_value():
    rows = pa.table({"x": np.sin(np.arange(99.0)), "time": np.log(np.arange(99) % 5 + 1.0)})
    model = gg.PoissonRegressor(device="cpu").fit(
        gg.Dataset(rows, np.arange(99) % 4, offset="time")
    )
    assert model.explain(rows).feature_names == ["x"]
    assert_adds_up(model, rows, 1e-12)


@pytest.mark.parametrize("kind", [gg.Ridge, gg.DecisionTreeRegressor])
def test_sparse_rows_and_bad_rows(kind):
    X = sparse.random(80, 5, 0.4, "csr", random_state=0)
    with pytest.raises(NotFittedError):
        kind().explain(X)
    model = kind(device="cpu").fit(X, X @ np.arange(5.0))
    np.testing.assert_array_equal(model.explain(X).values, model.explain(X.toarray()).values)
    with pytest.raises(gg.InputError, match="infinite"):
        model.explain([[0, np.inf, 0, 0, 0]])
    with pytest.raises(gg.InputError, match="expecting 5 features"):
        model.explain([[0.0]])


@pytest.mark.parametrize("name", ["binary", "softmax", "forest of classes"])
def test_a_table_model_explains_one_class_in_each_row(name):
    model, rows = fitted(name), FRAME[:60].append_column("other", [np.arange(60)])
    stored, scores = TableModel(model, CLASSIFICATION, FRAME.column_names), raw_scores(model, rows)
    default = scores if name == "binary" else scores.max(axis=1)
    first = -scores if name == "binary" else scores[:, 0]
    for classes, expected in ((None, default), (np.zeros(60), first)):
        baseline, values = stored.explain(rows, classes)
        np.testing.assert_allclose(baseline + values.sum(axis=1), expected, atol=1e-12)
    assert stored.explain(rows[:0]).values.shape == (0, 6)
    with pytest.raises(gg.InputError, match="can be explained, not KMeans"):
        TableModel(gg.KMeans(), CLUSTERING, ["red"]).explain(rows)
