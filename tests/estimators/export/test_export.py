"""ONNX Runtime and Treelite reproduce the predictions, and what they cannot hold is refused."""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.exceptions import NotFittedError

import gpugnok as gg
from gpugnok.estimators.interface import first_rounds
from gpugnok.estimators.registry import estimator_classes
from gpugnok.estimators.shared.encoded import fit_encoded
from tests.estimators.export.runtimes import (
    assert_close,
    check,
    check_onnx,
    check_treelite,
    run_onnx,
    run_treelite,
    session,
    vector,
)

pytestmark = [
    pytest.mark.host_only,
    pytest.mark.filterwarnings("ignore:.*training did not see"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]

RELEASED = Path(__file__).parents[2] / "released"
KINDS = {name: kind for name, kind in estimator_classes().items() if name != "arima"}
TREES = [name for name, kind in KINDS.items() if hasattr(kind, "to_treelite")]


def small(name, **more):
    model = KINDS[name]()
    is_ensemble = hasattr(model, "n_estimators")
    wanted = {"n_estimators": 6} if is_ensemble else {"max_iter": 8, "alpha": 0.01}
    wanted |= {"n_clusters": 4, "hidden_layer_sizes": (5, 4), "random_state": 0}
    return model.set_params(**{k: v for k, v in wanted.items() if hasattr(model, k)} | more)


def target(name, signal, classes=3):
    if hasattr(KINDS[name], "predict_proba"):
        return np.argsort(np.argsort(signal)) * classes // len(signal) * 10 - 5
    return np.exp(signal / signal.std() / 2)


def frame(count, seed, towns=("Aden", "Bern", "Köln", 'it\'s "x"', "東京")):
    draw = np.random.default_rng(seed)
    skewed, gappy, far = draw.lognormal(size=count), *draw.normal(size=(2, count))
    town, size = draw.integers(len(towns), size=count), draw.choice([0, 3, 40, 700], count)
    ticks = draw.integers(-(10**14), 10**14, count)
    gaps = draw.random((4, count)) < 0.1
    signal = np.log(skewed) + town % 2 + gappy + 2 * gaps[1] + ticks / 1e14 + (size == 3) + far
    columns = {
        "skewed": skewed,
        "town": pa.array(np.array(towns)[town], mask=gaps[0]),
        "gappy": pa.array(gappy, mask=gaps[1]),
        "when": pa.array(ticks.astype("datetime64[us]"), mask=gaps[2]),
        "size": pa.array(size + seed * (town == 0), mask=gaps[3]),
        "far": far + 100,
    }
    return pa.table(columns), signal


def fit_on_frame(model, rows, y, dtype=None, **more):
    """As SQL fits: with missing values filled, and numbers scaled."""
    features, label = rows.column_names, "y" if model._task else None
    settings = {"sample_weight": None, "standardize": True, "dtype": dtype, "categorical": ["size"]}
    table = rows.append_column("y", [y])
    fit_encoded(model, table, features=features, label=label, **settings | more)
    return model


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", KINDS)
def test_every_model_of_a_matrix(name, dtype):
    X = np.random.default_rng(0).normal(size=(400, 4)).astype(dtype)
    model = small(name).fit(X[:300], target(name, X[:300, 0] + X[:300, 1], classes=2))
    check(model, X)
    check(model, X[:1])
    assert all(len(values) == 0 for values in run_onnx(model.to_onnx(), X[:0]).values())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", KINDS)
def test_every_model_of_a_frame_with_gaps_times_and_unseen_levels(name, dtype):
    rows, signal = frame(500, 0)
    model = fit_on_frame(small(name), rows, target(name, signal), dtype)
    check(model, rows)
    check(model, frame(300, 1, ("Aden", "Bern", "aden", "new", "東京"))[0])


@pytest.mark.parametrize("path", ["float32", "float64", "rounded"])
@pytest.mark.parametrize("name", TREES)
def test_rows_on_a_threshold_and_an_ulp_either_side(name, path):
    """A "rounded" model takes float64 and rounds it to float32, which moves the boundaries."""
    dtype, draw = np.float32 if path == "float32" else np.float64, np.random.default_rng(0)
    steps = np.cumsum(draw.integers(1, 4, 40))
    neighbours = (1 + steps * np.finfo(np.float64 if path == "float64" else np.float32).eps,)
    values = np.concatenate([*neighbours, draw.normal(size=40), [0, -1e30, 1e30, np.nan]])
    x, y = np.repeat(values, 20).astype(dtype), np.repeat(draw.normal(size=len(values)), 20)
    model = small(name, max_depth=None, min_samples_leaf=1)
    if path == "rounded":
        fit_on_frame(model, pa.table({"x": x}), target(name, y), "float32", categorical=[])
    else:
        model.fit(pa.table({"x": x}), target(name, y))

    known = np.unique(x[~np.isnan(x)].astype(np.float32 if path == "rounded" else dtype))
    middles = known[:-1].astype(float) / 2 + known[1:].astype(float) / 2
    near = middles.astype(np.float32)
    halves = [
        (near + np.nextafter(near, np.float32(end)).astype(float)) / 2 for end in (-1e38, 1e38)
    ]
    for kind in (np.float32, np.float64):
        points = np.concatenate([known, middles, near, *halves, [np.nan]]).astype(kind)
        around = [np.nextafter(points, kind(end)) for end in (-np.inf, np.inf)]
        check(model, pa.table({"x": np.concatenate([points, *around])}))


@pytest.mark.parametrize("name", ["decision_tree_regressor", "gradient_boosting_regressor"])
def test_instants_midway_between_those_of_training(name):
    start = np.datetime64("1969-12-31T12:00", "us")
    times = start + np.arange(100) * np.timedelta64(1234, "s")
    y = np.random.default_rng(0).normal(size=100)
    model = small(name, min_samples_leaf=1).fit(pa.table({"t": times.astype("M8[s]")}), y)
    middles = times + np.timedelta64(617, "s")
    check_onnx(model, pa.table({"t": np.concatenate([middles - 1, middles, middles + 1])}))


@pytest.mark.parametrize("levels", [2, 29, 70, 255, 256, 3000])
@pytest.mark.parametrize("name", ["random_forest_classifier", "gradient_boosting_regressor"])
def test_categories_of_any_size(name, levels):
    draw = np.random.default_rng(levels)
    codes = draw.permutation(np.arange(max(4 * levels, 1000)) % (levels + 1))
    x, texts = draw.normal(size=len(codes)), np.array([f"t{at}" for at in range(levels + 9)])
    rows = pa.table({"c": pa.array(texts[codes], mask=codes == levels), "x": x})
    y = target(name, draw.normal(size=levels + 1)[codes] + x / 3)
    model = small(name).fit(rows, y)
    assert model.feature_importances_[0] > 0
    check(model, rows)
    check(model, pa.table({"c": texts, "x": x[: len(texts)]}))


@pytest.mark.parametrize("name", [name for name in KINDS if hasattr(KINDS[name], "predict_proba")])
def test_many_classes_with_text_labels(name):
    X = np.random.default_rng(0).normal(size=(1200, 3))
    labels = np.char.add("é", target(name, X[:, 0] + X[:, 1], classes=40).astype(str))
    check(small(name).fit(X, labels), X + 0.1)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float32, object])
def test_labels_keep_their_type(dtype):
    X = np.arange(20.0)[:, None]
    y = (X[:, 0] > 9).astype(int).astype(dtype)
    model = gg.DecisionTreeClassifier().fit(X, y)
    found = run_onnx(model.to_onnx(), X)["label"]
    assert found.tolist() == y.tolist()
    assert found.dtype == (np.int64 if dtype is object else dtype)


@pytest.mark.parametrize("loss", gg.GradientBoostingRegressor._losses)
def test_every_loss_of_boosting(loss):
    X = np.random.default_rng(0).normal(size=(300, 2))
    model = small("gradient_boosting_regressor", loss=loss, quantile=0.8)
    check(model.fit(X, np.exp(X[:, 0])), X)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *(("mlp_regressor", {"activation": own}) for own in ("tanh", "logistic", "identity")),
        ("linear_regression", {"fit_intercept": False}),
        ("logistic_regression", {"C": np.inf}),
        ("tweedie_regression", {"power": 1.5}),
        ("pca", {"whiten": True, "n_components": 3}),
    ],
)
def test_settings_that_change_the_graph(name, settings):
    rows, signal = frame(400, 0)
    check(fit_on_frame(small(name, **settings), rows, target(name, signal)), rows)


@pytest.mark.parametrize("targets", [1, 3])
@pytest.mark.parametrize("name", ["linear_regression", "ridge", "mlp_regressor"])
def test_targets_keep_their_shape(name, targets):
    X = np.random.default_rng(0).normal(size=(100, 3))
    check(small(name).fit(X, X[:, :targets] ** 2), X)


def test_trees_that_never_split_one_class_and_a_column_of_nulls():
    X = np.arange(60.0)[:, None]
    check(gg.DecisionTreeRegressor().fit(X, np.full(60, 0.1)), X)
    check(gg.RandomForestClassifier(3).fit(X, ["only"] * 60), X)
    mixed = gg.RandomForestClassifier(12, random_state=0).fit(X, X[:, 0] == 7)
    assert 0 < np.count_nonzero(mixed._trees.depths) < 12
    check(mixed, X)
    rows = pa.table({"empty": pa.nulls(60, pa.string()), "x": X[:, 0]})
    check(gg.DecisionTreeRegressor().fit(rows, X[:, 0]), rows)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_forests_tied_classes_fall_the_same_way(dtype):
    rows, _ = frame(600, 0)
    y = np.random.default_rng(0).integers(3, size=600)
    model = fit_on_frame(small("random_forest_classifier", min_samples_leaf=2), rows, y, dtype)
    new, _ = frame(5000, 1)
    shares = np.sort(model.predict_proba(new))
    assert np.count_nonzero(shares[:, -1] - shares[:, -2] < 1e-6) > 20
    check_onnx(model, new)


def test_boosting_that_kept_no_round():
    X = np.arange(90.0)[:, None]
    model = small("gradient_boosting_classifier").fit(X, X[:, 0] // 40)
    check(first_rounds(model, 0), X)


def test_a_matrix_of_text_and_a_level_that_is_empty():
    X = np.array([["", "x"], ["a", "x"], ["None", "y"], ["a", "y"]] * 10, object)
    model = gg.DecisionTreeRegressor(categorical_features=[0, 1]).fit(X, [1.0, 2, 4, 8] * 10)
    X[:2, 0] = "new"
    check_onnx(model, X)


def test_onnxs_own_evaluator_agrees():
    """So the graph rests on the standard, and not on one runtime's habits."""
    rows, signal = frame(300, 0)
    for name in ("random_forest_classifier", "gradient_boosting_classifier", "kmeans"):
        model = fit_on_frame(small(name), rows, target(name, signal))
        exported, few = model.to_onnx(), rows.slice(0, 40)
        feed = {own.name: vector(few[own.name], own.type) for own in session(exported).get_inputs()}
        labels, _ = (
            pytest.importorskip("onnx.reference").ReferenceEvaluator(exported).run(None, feed)
        )
        assert labels.tolist() == model.predict(few).tolist()


def test_a_matrix_with_categories_takes_their_own_numbers():
    draw = np.random.default_rng(0)
    X = np.c_[draw.normal(size=400), draw.choice([0, 5, 9, 100_000, np.nan], 400)]
    y = X[:, 0] + 3 * (X[:, 1] == 5) - 3 * (X[:, 1] == 0)
    model = gg.DecisionTreeRegressor(categorical_features=[1]).fit(X, y)
    X[:8, 1] = [1, -1, 1e12, -0.0, 6, 99_999, -5, 8]
    check(model, X)


@pytest.mark.parametrize("levels", [[2**60, 2**60 + 1, -1], [0.1, -2.5, 7.0], [True, False, True]])
def test_levels_that_are_numbers(levels):
    rows = pa.table({"c": levels * 10})
    model = gg.DecisionTreeRegressor(categorical_features=["c"]).fit(rows, [1.0, 2.0, 4.0] * 10)
    check_onnx(model, rows)
    if levels[0] is True:
        assert_close(run_treelite(model.to_treelite(), rows)[:, 0], model.predict(rows))
    else:
        with pytest.raises(gg.InputError, match=r"column 'c' has the level .* whole numbers"):
            model.to_treelite()


def test_a_category_of_dates_is_passed_as_days():
    days = np.array([19_000, 19_007, 19_014] * 10)
    dates = pa.table({"week": days.astype("datetime64[D]")})
    model = gg.DecisionTreeRegressor(categorical_features=["week"]).fit(dates, days % 5)
    exported = model.to_onnx()
    assert "days" in exported.graph.input[0].doc_string
    assert_close(run_onnx(exported, pa.table({"week": days}))["prediction"], model.predict(dates))
    check_treelite(model, dates)


def test_columns_may_have_the_names_of_the_graphs_own_values():
    X = np.random.default_rng(0).normal(size=(50, 4))
    rows = pa.table(list(X.T), ["label", "constant_1", "Unsqueeze_0", "a b'ü"])
    model = gg.LogisticRegression().fit(rows, X[:, 0] > X[:, 1])
    found = run_onnx(model.to_onnx(), rows)
    assert list(found) == ["label_", "probabilities"]
    assert_close(found["probabilities"], model.predict_proba(rows))


@pytest.mark.parametrize("name", [name for name, kind in KINDS.items() if kind._takes_offset])
def test_offsets(name):
    x, offset = np.random.default_rng(0).normal(size=(2, 200))
    y, rows = target(name, x + offset, classes=2), pa.table({"x": x, "offset": offset})
    method = "predict_proba" if hasattr(KINDS[name], "predict_proba") else "predict"
    given = small(name).fit(rows.select(["x"]), y, offset=offset)
    *_, found = run_onnx(given.to_onnx(offset=True), rows).values()
    assert_close(found, getattr(given, method)(rows.select(["x"]), offset=offset))

    rows = rows.rename_columns(["x", "exposure"])
    stored = small(name).fit(gg.Dataset(rows.append_column("y", [y]), label="y", offset="exposure"))
    check_onnx(stored, rows)
    if hasattr(stored, "to_treelite"):
        with pytest.raises(gg.InputError, match="offset in column 'exposure'"):
            stored.to_treelite()


@pytest.mark.parametrize("kind", ["logistic_regression", "gradient_boosting", "random_forest"])
def test_a_model_from_sql(kind):
    pytest.importorskip("duckdb")
    rows, signal = frame(400, 0)
    with gg.connect() as gate:
        gate.register("t", rows.append_column("y", [np.where(signal > 1, "high", "low")]))
        gate.sql(f"CREATE MODEL m TYPE '{kind}' OPTIONS (label = 'y') AS SELECT * FROM t")
        check(gate.model("m"), frame(200, 1, ("Aden", "new"))[0])


@pytest.mark.parametrize(
    "file",
    sorted(file for file in RELEASED.glob("*/*.safetensors") if file.stem in KINDS),
    ids=lambda file: f"{file.parent.name}-{file.stem}",
)
def test_a_released_model(file):
    model, rows = gg.load(file), pq.read_table(file.parent / "rows.parquet")
    if file.parent.name == "3":
        with pytest.raises(gg.InputError, match="TRANSFORM"):
            model.to_onnx()
    elif not hasattr(model, "feature_names_in_"):
        check(model, np.column_stack(rows.select(["a", "b", "c"]).columns))
    elif model._offset_column:
        check_onnx(model, rows)
    else:
        check(model, rows)


@pytest.mark.parametrize(
    ("name", "bad"),
    [("logistic_regression", np.nan), ("kmeans", np.inf), ("decision_tree_regressor", -np.inf)],
)
def test_the_graph_refuses_the_rows_that_predict_refuses(name, bad):
    X = np.random.default_rng(0).normal(size=(50, 2))
    model = small(name).fit(X, target(name, X[:, 0]))
    X[7, 1] = bad
    with pytest.raises(gg.InputError):
        model.predict(X)
    with pytest.raises(Exception, match=r"a value is .*infinite"):
        session(model.to_onnx()).run(None, {"X": X})


def test_what_onnx_cannot_hold_is_refused(monkeypatch):
    x = np.arange(30.0)
    tree, codes = gg.DecisionTreeClassifier, x % 2
    mixed = np.array([[float(at), "ab"[at % 2]] for at in range(30)], object)
    huge = pa.table({"c": np.array([1, 2**63] * 15, np.uint64)})
    refused = {
        "ARIMA has no ONNX form": gg.ARIMA((0, 0, 0)).fit(np.sin(x)),
        "fit it on a frame": tree(categorical_features=[1]).fit(mixed, codes),
        "beyond ONNX's int64": tree(categorical_features=["c"]).fit(huge, codes),
        "name is empty": tree().fit(pa.table({"": x}), codes),
    }
    for reason, model in refused.items():
        with pytest.raises(gg.InputError, match=reason):
            model.to_onnx()
    model = tree().fit(x[:, None], codes)
    with pytest.raises(gg.InputError, match="takes no offset"):
        model.to_onnx(offset=True)
    monkeypatch.setattr("gpugnok.estimators.export.onnx_graph._MOST_BYTES", 500)
    with pytest.raises(gg.InputError, match="too large for an ONNX file"):
        model.to_onnx()


@pytest.mark.parametrize("package", ["onnx", "treelite"])
def test_an_export_needs_a_fit_and_its_package(package, monkeypatch):
    model = gg.DecisionTreeRegressor()
    with pytest.raises(NotFittedError):
        getattr(model, f"to_{package}")()
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError, match=f"pip install {package}$"):
        getattr(model.fit([[0.0], [1.0]], [0.0, 1.0]), f"to_{package}")()
