"""The controls of a tree's growth, as options and in a search."""

import json

import numpy as np
import pyarrow as pa
import pytest

import gpugnok as gg
from tests.support.sql_gate import connect, refusal
from tests.support.tree_samples import table, tree_bits

X, Y = table(900)
FEATURES = pa.table({"age": X[:, 0], "debt": X[:, 1], "town": [f"t{n:.0f}" for n in X[:, 2]]})
CREATE = "CREATE MODEL m TYPE '{}' OPTIONS (test_fraction = 0, n_estimators = 3, {}) AS FROM t"


@pytest.fixture
def gate():
    with connect(t=FEATURES.append_column("label", pa.array(Y > 1))) as gate:
        yield gate


@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [
        (
            "gradient_boosting",
            gg.GradientBoostingClassifier,
            {"interaction_cst": [["age", "town"]], "min_child_weight": 8},
        ),
        (
            "random_forest",
            gg.RandomForestClassifier,
            {"criterion": "entropy", "min_impurity_decrease": 0.002},
        ),
    ],
)
def test_options_give_the_model_that_python_does(gate, tmp_path, name, kind, settings):
    settings = {"max_leaf_nodes": 6, "monotonic_cst": {"age": 1, "debt": -1}, **settings}
    gate.sql(CREATE.format(name, ", ".join(f"{k} = {v!r}" for k, v in settings.items())))
    gate.sql(f"EXPORT MODEL m TO '{tmp_path}/m'")
    expected = kind(n_estimators=3, random_state=0, device="cpu", **settings).fit(FEATURES, Y > 1)
    assert tree_bits(gg.load(tmp_path / "m")) == tree_bits(expected)


def test_a_search_varies_them(gate):
    options = "max_leaf_nodes = GRID(2, 8), monotonic_cst = GRID({'age': 1}, {'age': -1})"
    gate.sql(CREATE.format("gradient_boosting", options))
    trials = gate.sql("FROM trials('m')").to_pydict()
    assert len(trials["score"]) == 4 and trials["score"][0] > trials["score"][1]
    assert trials["max_leaf_nodes"][0] == 8 and "-" not in str(trials["monotonic_cst"][0])


def test_a_monotone_category_is_refused(gate):
    statement = CREATE.format("gradient_boosting", "^monotonic_cst = {'town': 1}")
    assert "monotonic_cst constrains column 'town'" in str(refusal(gate, statement))


@pytest.mark.parametrize("positive", ["TRUE", "FALSE"])
@pytest.mark.parametrize("written", ["{{'AGE': {}}}", "[{}, 0, 0]", "GRID({{'age': {}}})"])
def test_a_direction_is_that_of_the_positive_class(gate, positive, written):
    direction = 1 if positive == "TRUE" else -1
    options = f"monotonic_cst = {written.format(direction)}, positive_class = {positive}"
    gate.sql(CREATE.format("gradient_boosting", f"{options}, interaction_cst = [['Age', 'debt']]"))
    sweep = "SELECT i / 10 AS age, 0 AS debt, 't1' AS town FROM range(-20, 20) r(i)"
    found = gate.sql(f"SELECT probability FROM predict('m', ({sweep})) ORDER BY age")
    steps = direction * np.diff(found["probability"])
    assert steps.min() >= 0 and steps.sum() > 0.05
    if "GRID" in written:
        trials = gate.sql("SELECT monotonic_cst FROM trials('m')")
        assert json.loads(trials[0][0].as_py()) == {"age": direction}
