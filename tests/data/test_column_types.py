"""Any ordinary type of pandas or Polars, as a feature or as a label; and how columns are bound."""

import datetime as dt
import enum
import pickle
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import cross_val_score

import gpugnok as gg

pl = pytest.importorskip("polars")

CODES = np.tile([0, 1, 2, 1], 5)
Colour = enum.Enum("Colour", "RED GREEN BLUE")
DAYS = pd.Series(pd.date_range("2024-01-01", periods=3))
SPANS = pd.Series(pd.to_timedelta([0, 1, 2], "D"))
TIMES = [dt.time(hour) for hour in (1, 2, 3)]
DECIMALS = [Decimal(n) for n in (1, 2, 3)]
#: Three values of each type, evenly spaced if they have an order.
LABELS = {
    "cut": pd.cut(pd.Series([1.0, 2.0, 3.0]), 3),
    "cut of dates": pd.cut(DAYS, 3),
    "cut of durations": pd.cut(SPANS, 3),
    "interval": pd.Series(pd.interval_range(0, 3)),
    "period": DAYS.dt.to_period("D"),
    "category of periods": DAYS.dt.to_period("D").astype("category"),
    "category of numbers": pd.Series([5, 6, 7], dtype="category"),
    "category of dates": DAYS.astype("category"),
    "datetime": DAYS,
    "zoned": DAYS.dt.tz_localize("Asia/Tokyo"),
    "date": DAYS.dt.date,
    "duration": SPANS,
    "time": pd.Series(TIMES),
    "decimal": pd.Series(DECIMALS),
    "sparse": pd.Series([0, 1, 2], dtype=pd.SparseDtype(int, 0)),
    "sparse with NaN": pd.Series([0, 1, 2], dtype=pd.SparseDtype(float)),
    "sparse text": pd.Series([*"abc"], dtype=pd.SparseDtype(object, "a")),
    **{kind: pd.Series([1, 2, 3], dtype=kind) for kind in ("UInt8", "Float32", "float16")},
    **{kind: pd.Series([*"abc"], dtype=kind) for kind in ("string[python]", "string[pyarrow]")},
    "int64[pyarrow]": pd.Series([1, 2, 3], dtype="int64[pyarrow]"),
    "pl.Enum": pl.Series([*"abc"], dtype=pl.Enum([*"cba"])),
    "pl.Categorical": pl.Series([*"abc"], dtype=pl.Categorical),
    "pl.Int128": pl.Series([1, 2, 3], dtype=pl.Int128),
    "pl.Decimal": pl.Series(DECIMALS),
    "pl.Date": pl.Series(DAYS.dt.date.tolist()),
    "pl.Duration": pl.from_pandas(SPANS),
    "pl.Time": pl.Series(TIMES),
    "pl.Object": pl.Series([*"abc"], dtype=pl.Object),
}
FEATURES = LABELS | {
    "mixed category": pd.Series([1, 2, "3 or more"], dtype="category"),
    "bytes": pd.Series([b"a", b"b", b"c"]),
    "uuid": pd.Series([uuid.UUID(int=n) for n in range(3)]),
    "enum": pd.Series([*Colour]),
    "huge integers": pd.Series([n * 2**70 for n in range(3)]),
    "pl.Binary": pl.Series([b"a", b"b", b"c"]),
}


def repeated(values):
    return values[CODES] if isinstance(values, pl.Series) else values.iloc[CODES]


@pytest.mark.parametrize("kind", FEATURES)
def test_any_type_is_a_feature(kind):
    X = repeated(FEATURES[kind]).to_frame("x")
    model = gg.LinearRegression().fit(X, CODES)
    np.testing.assert_allclose(model.predict(X), CODES, atol=1e-5)
    np.testing.assert_allclose(model.predict(X[2:3]), [2], atol=1e-5)
    if isinstance(X, pd.DataFrame):
        np.testing.assert_allclose(model.predict(X.to_dict("records")), CODES, atol=1e-5)


@pytest.mark.parametrize("kind", LABELS)
def test_any_type_is_a_class(kind, tmp_path):
    X, y = np.eye(3)[CODES], repeated(LABELS[kind])
    gg.LogisticRegression().fit(X, y).save(tmp_path / "model")
    model = gg.load(tmp_path / "model")
    assert len(model.classes_) == 3
    assert model.score(X, y) == 1
    assert model.score(X[:, ::-1], y) == 0.5
    if isinstance(y, pd.Series) and kind not in ("zoned", "date"):  # these come back as NumPy dates
        assert (y == model.predict(X)).all()


@pytest.mark.parametrize("kind", ["datetime", "date", "period", "duration", "pl.Duration"])
def test_a_regression_counts_its_target_in_days(kind):
    X, y = CODES[:, None], repeated(LABELS[kind])
    model = gg.LinearRegression().fit(X, y)
    assert model.coef_ == pytest.approx([1])
    assert model.score(X, y) == pytest.approx(1)


@pytest.mark.parametrize("model", [gg.Ridge(), gg.DecisionTreeRegressor()])
def test_a_categorical_type_is_never_taken_for_an_identifier(model):
    levels = np.random.default_rng(0).permutation(np.arange(3000) % 1500)
    X, y = pd.DataFrame({"shop": pd.Categorical([f"s{n}" for n in levels])}), levels % 2
    listed = gg.Dataset(X[:1500].astype(str), y[:1500], categorical=["shop"])
    fold = [(np.arange(1500), np.arange(1500, 3000))]
    with pytest.warns(UserWarning, match="training did not see"):
        found = cross_val_score(model, X, y, cv=fold, error_score="raise")
    with pytest.warns(UserWarning, match="training did not see"):
        assert found == [model.fit(listed).score(X[1500:], y[1500:])]
    with pytest.raises(gg.InputError, match="looks like an identifier"):
        model.fit(X[:1500].astype(str), y[:1500])


@pytest.mark.parametrize(
    "labels", [[2021, 2022, 2023], [0, 1, 2], ["a", 1, 2.5], [("a", 1), ("a", 2), ("b", 1)], DAYS]
)
@pytest.mark.parametrize("model", [gg.Ridge(), gg.PoissonRegressor()])
def test_labels_that_are_not_text_bind_columns(model, labels, tmp_path):
    X = pd.DataFrame(np.random.default_rng(0).uniform(size=(20, 3)), columns=labels)
    expected = model.fit(X, X.to_numpy() @ [1, 5, 20]).predict(X.to_numpy())
    model.save(tmp_path / "model")
    assert not hasattr(model, "feature_names_in_")
    turned = X.iloc[:, [2, 0, 1]]
    for each in (model, gg.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        for rows in (turned, gg.Dataset(turned), turned.set_axis([*map(str, turned)], axis=1)):
            np.testing.assert_array_equal(each.predict(rows), expected)
    np.testing.assert_array_equal(model.predict(pd.DataFrame(X.to_numpy())), expected)


def test_other_labels_bind_by_position_with_a_warning():
    X = pd.DataFrame(np.eye(3), columns=[2021, 2022, 2023])
    model = gg.Ridge().fit(X, [1, 2, 3]).partial_fit(X.iloc[:, ::-1], [1, 2, 3])
    assert model.coef_ == pytest.approx(gg.Ridge(alpha=0.5).fit(X, [1, 2, 3]).coef_)
    with pytest.warns(UserWarning, match="matched by position"):
        later = model.predict(X.set_axis([2022, 2023, 2024], axis=1))
    np.testing.assert_array_equal(later, model.predict(X.iloc[:, ::-1]))


@pytest.fixture
def mixed():
    X = pd.DataFrame({"n": np.arange(20.0), "city": np.array([*"abc"])[CODES]})
    return X.assign(day=DAYS.to_numpy()[np.arange(20) % 3] - pd.Timedelta(days=19723))


def test_records_are_bound_by_name(mixed):
    model = gg.Ridge().fit(mixed, CODES)
    records = [dict(reversed(row.items()), tags=[1, {}]) for row in mixed.to_dict("records")]
    np.testing.assert_array_equal(model.predict(records), model.predict(mixed))
    del records[1]["city"]
    gappy = mixed.assign(city=mixed.city.mask(mixed.index == 1))
    np.testing.assert_array_equal(model.predict(records), model.predict(gappy))
    with pytest.raises(gg.InputError, match="no column 'city'"):
        model.predict(records[1:2])
    with pytest.raises(gg.InputError, match="row 1 is a list"):
        model.predict([records[0], [1, 2, 3]])


@pytest.mark.parametrize("searched", [False, True])
def test_a_model_without_its_feature_names_takes_a_frame_s_values(mixed, searched):
    """SHAP's explainers for any model do this."""
    model = gg.LogisticRegression()
    model = gg.GridSearch(model, {"C": [1.0]}, cv=2) if searched else model
    expected = model.fit(mixed, CODES).predict_proba(mixed)
    model.feature_names_in_ = None
    np.testing.assert_array_equal(model.predict_proba(mixed.to_numpy()), expected)


def test_a_label_outside_every_interval_is_named():
    with pytest.raises(gg.InputError, match="y is missing in row 0"):
        gg.LogisticRegression().fit(CODES[:, None], pd.cut(CODES, [0, 1, 2]))


def test_records_may_hold_the_groups_and_the_target(mixed):
    rows = mixed.assign(y=mixed.n**2)
    found, expected = (
        gg.fit_many(gg.Ridge(), X, "y", groups="city") for X in (rows.to_dict("records"), rows)
    )
    assert [m.coef_.tolist() for m in found.values()] == [expected[g].coef_.tolist() for g in "abc"]


def test_regressors_are_bound_by_labels_that_are_not_text():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=[2021, 2022])
    model = gg.ARIMA((0, 0, 0)).fit(X[2021] + 9 * X[2022] + np.sin(X.index), X=X)
    np.testing.assert_array_equal(
        model.forecast(3, X=X[:3].iloc[:, ::-1]), model.forecast(3, X=X[:3])
    )
