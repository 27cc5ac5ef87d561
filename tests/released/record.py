"""Record a model of each type, a catalog, and what they answer: `python record.py NEW_FOLDER`.

Run it once for each format that is released. The folders that it has written never change, so
types that join a format later get their own, with no catalog: `python record.py 1-NAME TYPE...`.
Format 3 is that of a `TRANSFORM`: `python record.py 3`, whose catalog has such models too.
The folders in `_VARIANTS` hold what only some models of a type store, and are named alone too.
"""

import copy
import datetime as dt
import json
import sqlite3
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import gpugnok as gg

NUMBERS = ["a", "b", "c"]
QUERIES = [
    "SELECT model, status, version FROM training_runs() ORDER BY ALL",
    "SELECT groups(a, b), fare(a, town, day), late(gappy, town), net(a, town) FROM t LIMIT 9",
    "SELECT probability FROM predict('late', t) LIMIT 9",
    "SELECT pc1 FROM predict('axes', t) LIMIT 9",
    "SELECT metric, value, baseline FROM evaluate('late')",
    "SELECT feature, category, weight FROM weights('fare')",
    "SELECT rank, score FROM trials('late')",
    "SELECT town, day::TEXT, forecast, lower FROM forecast('sales', 2)",
    "ALTER MODEL groups RESTORE VERSION 1; SELECT groups(a, b) FROM t LIMIT 9",
]
_TRAINING = """
    CREATE MODEL groups TYPE 'kmeans' OPTIONS (k = 2) AS SELECT a, b FROM t;
    CREATE OR REPLACE MODEL groups TYPE 'kmeans' OPTIONS (k = 4) AS SELECT a, b FROM t;
    CREATE MODEL axes TYPE 'pca' OPTIONS (k = 1) AS SELECT a, gappy FROM t;
    CREATE MODEL fare TYPE 'linear_regression' AS SELECT a, town, day, y AS label FROM t;
    CREATE MODEL net TYPE 'mlp' OPTIONS (hidden_layer_sizes = [3], tol = 1)
      AS SELECT a, town, y AS label FROM t;
    CREATE MODEL late TYPE 'gradient_boosting'
      OPTIONS (n_estimators = GRID(1, 3), max_depth = 2, test_fraction = 0.2)
      AS SELECT gappy, town, y > 1 AS label FROM t;
    CREATE MODEL sales TYPE 'arima' OPTIONS (time = 'day', series = 'town', order = [1, 0, 0])
      AS SELECT town, day, y FROM t;
"""
_TRANSFORM_QUERIES = [
    "SELECT mood(a, town, day), mood_proba(a, town, day)['low'] FROM t LIMIT 9",
    "SELECT probability, contributions['a'] FROM explain_predict('mood', t) LIMIT 9",
    "SELECT probability FROM predict('mood', t, version := 1) LIMIT 9",
    "SELECT version, in_use, metrics['recall'] FROM model_versions('mood')",
    "FROM confusion_matrix('mood')",
    "SELECT true_positive_rate, false_positive_rate FROM roc_curve('mood') LIMIT 9",
    "SELECT feature, category, weight FROM weights('mood')",
]
_TRANSFORM_TRAINING = """
    CREATE VIEW labelled AS SELECT a, town, day, if(y > 1, 'high', 'low') AS label FROM t;
    CREATE MODEL mood TRANSFORM (a, town, year(day) AS year) TYPE 'decision_tree'
      OPTIONS (max_depth = 2) AS FROM labelled;
    CREATE OR REPLACE MODEL mood TRANSFORM (exp(a) AS a, lower(town) AS town, month(day) AS month)
      TYPE 'logistic_regression' OPTIONS (positive_class = 'high', test_fraction = 0.2)
      AS FROM labelled;
"""


def answer(model, rows):
    """What a stored object says about the rows, as plain data."""
    if isinstance(model, gg.Moments):
        return gg.LinearRegression().fit(model).coef_.tolist()
    if isinstance(model, gg.ARIMA) and model.regressor_names_:
        return _dated_answer(model, rows)
    if isinstance(model, gg.ARIMA):
        return [model.series_.tolist(), np.array(model.forecast_interval(3)).tolist()]
    methods = [m for m in ("predict", "predict_proba", "transform") if hasattr(model, m)]
    X = rows.slice(0, 9)
    if getattr(model, "_column_labels", None):
        X = _by_year(X).iloc[:, ::-1]
    return [_plain(getattr(model, method)(X)) for method in methods]


def _plain(values):
    """A class that JSON lacks is compared by its `repr`, which also shows its type."""
    return json.loads(json.dumps(values.tolist(), default=repr))


def _by_year(rows):
    """A frame whose labels are not text."""
    return rows.select(NUMBERS).to_pandas().set_axis([2021, 2022, 2023], axis=1)


def _dated_answer(model, rows):
    """The diagnostics, and dated forecasts before and after an update."""

    def forecasts(own):
        frame = own.forecast_frame(3, X=rows.select(NUMBERS).slice(0, 3 * len(own.series_)))
        return [frame.column_names, *plain(frame)]

    def plain(table):
        values = (column.to_pylist() for column in table.columns)
        return json.loads(json.dumps(list(values), default=str))

    new = {"X": rows.select(NUMBERS).slice(0, 1), "series": [model.series_[1]]}
    updated = copy.deepcopy(model).update([1.5], **new)
    p_values = model.ljung_box_p_[1:].tolist()  # the first series has no model
    return [plain(model.summary()), p_values, forecasts(model), forecasts(updated)]


def results(gate, rows, folder):
    gate.register("t", rows)
    queries = _TRANSFORM_QUERIES if folder.name == "3" else QUERIES
    return [[column.to_pylist() for column in gate.sql(query).columns] for query in queries]


def _rows():
    draw, count = np.random.default_rng(0), 600
    a, b, c = draw.normal(size=(3, count))
    town = np.array(["Aden", "Bern", "Köln"])[np.arange(count) % 3]
    day = [dt.date(2024, 1, 1) + dt.timedelta(row // 3) for row in range(count)]
    y = a + b * c + 2 * (town == "Bern") + draw.normal(0, 0.2, count)
    gappy = pa.array(a, mask=np.arange(count) % 7 == 0)
    columns = {"a": a, "b": b, "c": c, "gappy": gappy, "town": town, "day": day, "y": y}
    # Trees store a category of so many levels as several features.
    return pa.table({**columns, "code": [f"c{row % 270}" for row in range(count)]})


def _models(rows):
    y, numbers, mixed = rows["y"].to_numpy(), rows.select(NUMBERS), rows.select([1, 3, 4, 5, 7])
    labels = np.array(["low", "middle", "high"])[np.digitize(y, [0, 1.5])]
    trees = {"max_depth": 3, "random_state": 0}
    many, network = {"n_estimators": 2, **trees}, {"tol": 1, "random_state": 0}
    return [
        gg.KMeans(3, random_state=0).fit(numbers),
        gg.PCA(2, whiten=True).fit(numbers),
        gg.Moments.of(numbers, y),
        gg.LinearRegression(alpha=1).fit(numbers, y),
        gg.Ridge(2.0).fit(numbers, y),
        gg.Lasso(0.1).fit(numbers, y),
        gg.ElasticNet(0.1, positive=True).fit(numbers, np.column_stack([y, y * y])),
        gg.PoissonRegressor(alpha=0).fit(numbers, abs(y), offset=rows["c"].to_numpy() / 4),
        gg.GammaRegressor(alpha=0.1, l1_ratio=0.5).fit(numbers, abs(y)),
        gg.TweedieRegressor(power=1.5, alpha=0.01).fit(numbers, np.maximum(y, 0)),
        gg.LogisticRegression(class_weight={"low": 2}).fit(numbers, labels),
        gg.DecisionTreeClassifier(**trees).fit(mixed, labels),
        gg.DecisionTreeRegressor(**trees).fit(mixed, y),
        gg.RandomForestClassifier(**many).fit(mixed, y > 1),
        gg.RandomForestRegressor(**many).fit(mixed, y),
        gg.GradientBoostingClassifier(**many).fit(mixed, labels),
        gg.GradientBoostingRegressor(loss="poisson", **many).fit(mixed, abs(y)),
        gg.MLPClassifier((4,), **network).fit(numbers, labels),
        gg.MLPRegressor((4, 2), activation="tanh", **network).fit(numbers, y),
        _dated_arima(rows),
    ]


def _dated_arima(rows):
    """Regressors, a key of two columns, working days in a zone, and a series with a bad time."""
    steps = np.arange(len(rows)) // 3
    steps[0] = 1
    days = np.busday_offset("2024-02-01", steps).astype("M8[us]")
    time = pa.table({"day": pc.assume_timezone(days, "Europe/Berlin")})
    keys = rows.select(["town"]).append_column("shop", pa.array(np.arange(len(rows)) % 3))
    model = gg.ARIMA((1, 0, 0), seasonal_order=(0, 1, 1, 5))
    return model.fit(rows["y"], keys, X=rows.select(NUMBERS), time=time)


def _transformed_models(rows):
    """Models with a `TRANSFORM`, which only SQL trains."""
    features = (
        "exp(a) AS a, coalesce(gappy, b) AS b, lower(town) AS town, month(day) // 2 AS season"
    )
    with gg.connect(device="cpu") as gate:
        gate.register("t", rows)
        for kind in ("ridge", "decision_tree"):
            gate.sql(
                f"CREATE MODEL {kind} TRANSFORM ({features}) TYPE '{kind}' OPTIONS (label = 'y')"
                " AS FROM t LIMIT 300"
            )
            yield gate.model(kind)


def _frame_models(rows):
    """Encodings that are learnt in Python, labels that are not text, and training in batches."""
    y, mixed = rows["y"].to_numpy(), rows.select(["a", "town", "day"])
    stream = gg.MLPClassifier((3,), random_state=0)
    for part in (slice(0, 300), slice(300, 600)):
        stream.partial_fit(rows.select(NUMBERS)[part], y[part] > 1, classes=[False, True])
    return [
        gg.LinearRegression().fit(mixed, y),
        gg.MLPRegressor((3,), tol=1, random_state=0).fit(rows.select(["a", "town"]), y),
        gg.Ridge().fit(_by_year(rows), y),
        gg.KMeans(2, random_state=0).fit(_by_year(rows)),
        stream,
    ]


def _controlled_trees(rows):
    """The controls of growth, out-of-bag scores, a metric for early stopping, and an offset."""
    y, X = rows["y"].to_numpy(), rows.select(["a", "gappy", "town"])
    tree = {"max_leaf_nodes": 4, "monotonic_cst": {"a": 1}, "random_state": 0}
    boosting = {"n_estimators": 3, "interaction_cst": [["a", "town"]], "min_child_weight": 2.0}
    forest = gg.RandomForestClassifier(8, criterion="entropy", max_samples=0.2, oob_score=True)
    stopped = gg.GradientBoostingClassifier(early_stopping=True, scoring="roc_auc", cat_smooth=1.0)
    exposed = gg.Dataset(rows, features=X.column_names, offset="c")
    return [
        gg.DecisionTreeRegressor(min_impurity_decrease=0.01, **tree).fit(X, y),
        forest.set_params(**tree).fit(X, y > 1),
        stopped.set_params(**boosting, **tree).fit(X, y > 1),
        gg.GradientBoostingRegressor(loss="tweedie", power=1.2, **boosting, **tree).fit(
            exposed, np.maximum(y, 0)
        ),
    ]


def _boosted(loss, rows):
    model = gg.GradientBoostingRegressor(loss=loss, n_estimators=2, max_depth=2, huber_delta=0.5)
    return [model.fit(rows.select(NUMBERS), abs(rows["y"].to_numpy()))]


def _models_of_odd_classes(rows):
    """Periods, times of day, and intervals of numbers and of durations."""
    X, y = rows.select(NUMBERS), rows["y"].to_numpy()
    codes, tree = np.digitize(y, [0, 1.5]), {"max_depth": 2, "random_state": 0}
    months = pd.Series(pd.period_range("2024-01", periods=3, freq="M")[codes])
    times = pa.array([dt.time(8 + int(code), 30) for code in codes])
    waits = pd.Series(pd.interval_range(pd.Timedelta(0), periods=3, freq="h")[codes])
    return [
        gg.LogisticRegression().fit(X, pd.Series(pd.cut(y, [-20, 0, 1.5, 20]))),
        gg.DecisionTreeClassifier(**tree).fit(X, months),
        gg.GradientBoostingClassifier(n_estimators=2, learning_rate=1, **tree).fit(X, times),
        gg.RandomForestClassifier(2, **tree).fit(X, waits),
    ]


_VARIANTS = {
    "1-frames": _frame_models,
    "2-controls": _controlled_trees,
    "2-gamma": partial(_boosted, "gamma"),
    "2-huber": partial(_boosted, "huber"),
    "3-classes": _models_of_odd_classes,
}


def _record_catalog(folder, rows):
    database = folder / "catalog.duckdb"
    with gg.connect(database) as gate:
        gate.register("t", rows)
        gate.sql(_TRANSFORM_TRAINING if folder.name == "3" else _TRAINING)
        expected = results(gate, rows, folder)
        if folder.name != "3":
            gate.sql("ALTER MODEL groups RESTORE VERSION 2")
    database.unlink()  # it has no tables, and its format is DuckDB's own
    with closing(sqlite3.connect(f"{database}.models")) as catalog:
        catalog.execute("VACUUM")
    return expected


def record(folder, only):
    folder.mkdir()
    rows, expected = _rows(), {}
    scored = rows.slice(0, 9) if folder.name in _VARIANTS else rows
    pq.write_table(scored, folder / "rows.parquet")
    for model in {"3": _transformed_models, **_VARIANTS}.get(folder.name, _models)(rows):
        if not only or model._algorithm in only:
            model.save(folder / f"{model._algorithm}.safetensors")
            expected[model._algorithm] = answer(model, rows)
    if not only and folder.name not in _VARIANTS:
        expected["catalog"] = _record_catalog(folder, rows)
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in expected.items())
    (folder / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    gg.set_config(threads=1)
    record(Path(sys.argv[1]), sys.argv[2:])
