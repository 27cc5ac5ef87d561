"""`MLPClassifier` and `MLPRegressor`: what they learn, and what they refuse."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn import neural_network
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.utils.estimator_checks import parametrize_with_checks

import gpugnok as gg
from tests.support.mlp_samples import (
    CLASSES,
    NUMBERS,
    UNFINISHED,
    X,
    assert_close,
    bits,
    classifier,
    regressor,
    vector,
)

pytestmark = UNFINISHED

KINDS = {"classes": (classifier, CLASSES), "numbers": (regressor, NUMBERS)}
both_kinds = pytest.mark.parametrize(("make", "y"), KINDS.values(), ids=KINDS)


def frame(values, names="abcde"):
    return pa.table(dict(zip(names, values.T, strict=True)))


@pytest.mark.host_only
@parametrize_with_checks([classifier(20, max_iter=60), regressor(20, max_iter=60)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("make", "y", "activation"),
    [
        (classifier, CLASSES, "relu"),
        (classifier, CLASSES == 1, "tanh"),
        (regressor, NUMBERS, "logistic"),
    ],
)
def test_steps_in_row_order_are_those_of_scikit_learn(make, y, activation):
    rows, y = X[:1200], y[:1200]
    y = (y - y.mean(0)) / y.std(0) if make is regressor else y
    ours = make(activation=activation, alpha=0.3, shuffle=False, warm_start=True).fit(rows, y)
    settings = ours.get_params()
    theirs = getattr(neural_network, type(ours).__name__)()
    theirs.set_params(**{name: settings[name] for name in settings.keys() & theirs.get_params()})
    theirs.fit(rows, y)
    theirs.coefs_, theirs.intercepts_ = pickle.loads(pickle.dumps((ours.coefs_, ours.intercepts_)))
    for model in (ours, theirs):
        model.fit(rows, y)
    # Our sums are rounded to 2⁻³⁸, and Adam divides by gradients as small as 1e-4.
    np.testing.assert_allclose(vector(ours), vector(theirs), atol=1e-7)
    method = "predict" if make is regressor else "predict_proba"
    np.testing.assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X), atol=1e-6)
    # We take the penalty once, as the epoch ends, and they at every step.
    assert ours.loss_ == pytest.approx(theirs.loss_, rel=1e-2)


def public_table(path, label):
    """One-hot and standardised, with the training rows sorted by label."""
    table = pq.read_table(path)
    y, test = (table[name].to_numpy() for name in (label, "is_test"))
    columns = []
    for column in table.drop_columns([label, "is_test"]).columns:
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            columns.append(column.to_numpy()[:, None])
        else:
            codes = column.combine_chunks().dictionary_encode().indices.fill_null(-1).to_numpy()
            columns.append(codes[:, None] == np.arange(codes.max() + 1))
    values = np.hstack(columns).astype(np.float32)
    spread = values[~test].std(0)
    values = (values - values[~test].mean(0)) / np.where(spread > 0, spread, 1)
    train = np.flatnonzero(~test)[np.argsort(y[~test], kind="stable")]
    return values[train], y[train], values[test], y[test]


@pytest.mark.host_only
@pytest.mark.parametrize(
    ("name", "label", "peer"), [("adult", "income", 0.910), ("letter", "letter", 0.938)]
)
def test_quality_is_scikit_learns_on_sorted_rows_however_they_are_split(
    name, label, peer, shared_file
):
    rows, y, test_rows, truth = public_table(shared_file(f"{name}.parquet"), label)
    for partitions in (1, 4):
        model = gg.MLPClassifier((64, 64), early_stopping=True, random_state=0, device="cpu")
        model.set_params(partitions=partitions).fit(rows, y)
        if name == "adult":
            assert roc_auc_score(truth, model.predict_proba(test_rows)[:, 1]) >= peer - 0.015
        else:
            assert model.score(test_rows, truth) >= peer - 0.015


def test_sorted_rows_in_partitions_that_lack_classes_learn_as_mixed_ones_do(device):
    order = np.argsort(CLASSES, kind="stable")
    mixed = classifier(max_iter=6).fit(X, CLASSES)
    split = classifier(max_iter=6, partitions=4, device=device).fit(X[order], CLASSES[order])
    unmixed = classifier(max_iter=6, shuffle=False).fit(X[order], CLASSES[order])
    losses = [log_loss(CLASSES, model.predict_proba(X)) for model in (mixed, split, unmixed)]
    assert losses[1] == pytest.approx(losses[0], rel=0.1) and losses[2] > 1.3 * losses[0]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_targets_units_do_not_matter(dtype):
    rows, y = X.astype(dtype), NUMBERS[:, 0]
    plain = regressor(max_iter=30).fit(rows, y)
    large = regressor(max_iter=30).fit(rows, 1e6 * y + 3e7)
    assert plain.score(rows, y) > 0.9 and plain.predict(rows).shape == y.shape
    assert plain.predict(rows).dtype == plain.coefs_[0].dtype == dtype
    assert large.score(rows, 1e6 * y + 3e7) == pytest.approx(plain.score(rows, y), abs=0.01)


def test_constant_columns_and_targets_give_finite_weights(device):
    rows, y = X[:500].copy(), NUMBERS[:500].copy()
    rows[:, 1], y[:, 1] = 3, 7.25
    model = regressor(device=device).fit(rows, y)
    assert np.isfinite(vector(model)).all() and (model.predict(X)[:, 1] == 7.25).all()


def test_weights_are_repeats_and_rows_of_no_weight_count_for_nothing(device):
    weights, rows, y = np.arange(300) % 3, X[:300].copy(), CLASSES[:300]
    whole = {"batch_size": 1000, "max_iter": 5, "alpha": 1.0}
    repeated = classifier(**whole).fit(rows.repeat(weights, 0), y.repeat(weights))
    rows[weights == 0] = 1.7e308
    assert_close(classifier(**whole, device=device).fit(rows, y, weights), repeated, 1e-7)
    stopped = classifier(early_stopping=True, device=device)
    assert bits(stopped.fit(rows, y, weights)) == bits(stopped.fit(X[:300], y, weights))


def test_class_weights_are_row_weights():
    weighted = classifier(class_weight={0: 5, 2: 0.5}).fit(X, CLASSES)
    assert_close(weighted, classifier().fit(X, CLASSES, np.array([5, 1, 0.5])[CLASSES]), 1e-7)


@pytest.mark.parametrize("labels", [[3, 7], [False, True], ["no", "yes"], ["x", "y", "zz"]])
def test_labels_come_back_as_they_came(labels, device):
    y = np.array(labels)[np.digitize(X[:600, 0], [-0.5, 0.5][: len(labels) - 1])]
    model = classifier(max_iter=40).fit(X[:600], y).set_params(device=device)
    found, chances = model.predict(X[:600]), model.predict_proba(X[:600])
    assert found.dtype == y.dtype and np.mean(found == y) > 0.95
    np.testing.assert_array_equal(found, model.classes_[chances.argmax(1)])
    np.testing.assert_allclose(np.exp(model.predict_log_proba(X[:600])), chances, atol=1e-14)


@both_kinds
@pytest.mark.parametrize("rate", [1e3, 1e30])
@pytest.mark.parametrize("warm", [False, True])
def test_divergence_is_an_error_that_names_the_learning_rate(make, y, rate, warm, device):
    model = make(device=device, warm_start=warm).fit(X[:900], y[:900])
    before = bits(model)
    with pytest.raises(gg.InputError, match=r"diverged in epoch 1.*learning_rate_init=1"):
        model.set_params(learning_rate_init=rate).fit(X[:900], y[:900])
    assert bits(model) == before


@both_kinds
def test_large_features_and_a_warm_start_far_from_its_rows_are_no_divergence(make, y):
    curve = make().fit(X * 1e6, y).loss_curve_
    assert curve[1] < curve[0]
    model = make(warm_start=True).fit(X, y)
    model.coefs_[-1] *= 1e4
    curve = model.fit(X, y[::-1]).loss_curve_
    assert curve[3] < curve[2] and curve[2] > 1e3


def test_a_fit_ends_once_the_loss_stops_falling_and_warns_otherwise(recwarn):
    model = classifier(max_iter=200, tol=0.01, n_iter_no_change=3).fit(X, CLASSES)
    curve, report = model.loss_curve_, model.report_.to_dict()
    assert report["converged"] and report["loss"] == curve and not recwarn
    assert model.n_iter_ == model.best_iteration_ == len(curve) < 200
    gains = [min(curve[:at]) - curve[at] for at in range(len(curve) - 4, len(curve))]
    assert gains[0] > 0.01 >= max(gains[1:])
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        classifier().fit(X, CLASSES)


@pytest.mark.parametrize("own_rows", [False, True])
def test_early_stopping_keeps_the_best_epoch(own_rows, device):
    """The labels are mostly noise, which the network goes on to learn."""
    y = np.where(np.arange(len(X)) % 2, CLASSES, CLASSES[::-1])
    given = {"X_val": X[100:400], "y_val": y[100:400]} if own_rows else {}
    model = classifier(max_iter=200, early_stopping=True, n_iter_no_change=4, tol=0, device=device)
    model.set_params(validation_fraction=0.3, learning_rate_init=0.03).fit(
        X[:100], y[:100], **given
    )
    curve, best, kept = model.validation_loss_curve_, model.best_iteration_, vector(model)
    assert 1 < best == np.argmin(curve) + 1 == model.n_iter_ - 4 == len(curve) - 4
    if own_rows:
        assert min(curve) == pytest.approx(log_loss(y[100:400], model.predict_proba(X[100:400])))
    model.set_params(max_iter=best).fit(X[:100], y[:100], **given)
    np.testing.assert_array_equal(vector(model), kept)


def test_held_out_rows_never_train():
    """Labels that can only be learnt by heart stay unknown on the rows held out."""
    y = np.random.default_rng(1).integers(2, size=120)
    model = classifier((64, 64), max_iter=150, early_stopping=True, n_iter_no_change=150)
    model.set_params(validation_fraction=0.25).fit(X[:120], y)
    assert model.loss_ < 0.02 and model.validation_loss_curve_[-1] > 1


def test_validation_rows_may_be_a_dataset_or_a_frame_with_weights_and_fewer_classes():
    names, weights = np.array(["x", "y", "z"])[CLASSES], np.arange(50.0)
    chosen, model = np.flatnonzero(CLASSES)[:50], classifier(early_stopping=True)
    rows, y = frame(X[chosen, ::-1], "edcba"), names[chosen]
    model.fit(frame(X), names, X_val=rows, y_val=y, sample_weight_val=weights)
    expected = log_loss(y, model.predict_proba(rows), sample_weight=weights, labels=model.classes_)
    assert min(model.validation_loss_curve_) == pytest.approx(expected)
    placed = gg.Dataset(rows, y, sample_weight=weights, device="cpu")
    assert bits(model) == bits(model.fit(frame(X), names, X_val=placed))


@pytest.mark.parametrize(
    ("settings", "given", "message"),
    [
        ({"early_stopping": False}, {"X_val": X, "y_val": CLASSES}, "set early_stopping=True"),
        ({}, {"X_val": X}, "must be given together"),
        ({}, {"y_val": CLASSES}, "need X_val"),
        ({}, {"X_val": X, "y_val": CLASSES + 1}, "class 3, which the training rows lack"),
        ({}, {"X_val": X[:, 1:], "y_val": CLASSES}, "4 features"),
        ({}, {"X_val": X * [1, np.nan, 1, 1, 1], "y_val": CLASSES}, "validation rows, column 1"),
        ({"validation_fraction": 1e-5}, {}, "of 3,300 rows holds out 0"),
    ],
)
def test_unusable_validation_rows_are_refused(settings, given, message):
    with pytest.raises(gg.InputError, match=message):
        classifier(**{"early_stopping": True, **settings}).fit(X, CLASSES, **given)


@pytest.mark.parametrize(("make", "y"), [(classifier, CLASSES), (regressor, 50 * NUMBERS + 9)])
def test_a_warm_start_goes_on_from_the_last_weights(make, y, device):
    model = make(warm_start=True, device=device).fit(X[:900], y[:900])
    first, before = list(model.loss_curve_), vector(model)
    model.set_params(learning_rate_init=1e-12).fit(X[900:1300], y[900:1300])
    np.testing.assert_allclose(vector(model), before, atol=1e-8)
    model.set_params(learning_rate_init=0.01).fit(X[:900], y[:900])
    assert model.loss_curve_[:2] == first and len(model.loss_curve_) == 6 and model.n_iter_ == 2
    assert model.loss_ < first[-1]


def test_a_warm_start_needs_the_same_network_and_classes():
    model = classifier(warm_start=True).fit(X, CLASSES)
    with pytest.raises(gg.InputError, match="same classes"):
        model.fit(X, CLASSES + 1)
    with pytest.raises(gg.InputError, match=r"same network.*\(5, 7, 6, 3\).*\(5, 4, 3\)"):
        model.set_params(hidden_layer_sizes=4).fit(X, CLASSES)


@both_kinds
def test_any_layout_gives_the_same_bits_and_stays_as_it_was(make, y, device):
    rows, y = X[:1100], y[:1100]
    frozen, doubled = rows.copy(), frame(np.vstack([rows, rows]))
    frozen.flags.writeable = False
    chunked = pa.concat_tables([doubled.slice(1100, 13), doubled.slice(13, 1087)])
    layouts = [np.asfortranarray(rows), np.repeat(rows, 2, axis=1)[:, ::2], frozen]
    expected = bits(make(device=device).fit(rows, y))
    for layout in (*layouts, chunked):
        assert bits(make(device=device).fit(layout, y)) == expected
    assert all(np.array_equal(layout, rows) for layout in layouts)
    assert bits(make().fit(gg.Dataset(rows, y, device=device))) == expected


def test_columns_bind_by_name_and_categories_by_value():
    kinds = np.array(["low", "middle", "high"])[CLASSES]
    table = pa.table({"noise": X[:, 4], "kind": kinds})
    model = classifier(max_iter=5).fit(gg.Dataset(table, CLASSES, device="cpu"))
    turned = pa.table({"kind": kinds[::-1], "note": kinds, "noise": X[::-1, 4]})
    np.testing.assert_array_equal(model.predict(turned), CLASSES[::-1])
    with pytest.warns(UserWarning, match="other"):
        chances = model.predict_proba(pa.table({"noise": [0.0], "kind": ["other"]}))
    assert np.isfinite(chances).all()


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinite")])
def test_a_value_that_is_not_finite_is_an_error_that_names_its_column(value, word, device):
    rows, y = X[:1100].copy(), CLASSES[:1100]
    model = classifier(device=device).fit(rows, y)
    before, rows[1050, 3] = bits(model), value
    for call in (lambda: model.fit(rows, y), lambda: model.predict(rows)):
        with pytest.raises(gg.InputError, match=f"column 3 has 1 {word}.*row 1050"):
            call()
    assert bits(model) == before


@both_kinds
def test_a_saved_or_pickled_model_is_the_same(make, y, accelerator, tmp_path):
    model = make(early_stopping=True, device=accelerator).fit(frame(X[:500]), y[:500])
    model.save(tmp_path / "model")
    expected = model.set_params(device="cpu").predict(frame(X))
    for copy in (gg.load(tmp_path / "model", "cpu"), pickle.loads(pickle.dumps(model))):
        assert bits(copy) == bits(model) and copy.get_params() == model.get_params()
        assert copy.report_.to_dict() == model.report_.to_dict()
        # What was fitted decides a prediction, whatever the parameters have become.
        copy.set_params(activation="tanh", hidden_layer_sizes=3)
        np.testing.assert_array_equal(copy.predict(frame(X[:, ::-1], "edcba")), expected)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("coefs_", lambda coefs: [coefs[0], coefs[1][1:], coefs[2]]),
        ("coefs_", lambda coefs: [coefs[0][1:], *coefs[1:]]),
        ("intercepts_", lambda intercepts: intercepts[:-1]),
        ("classes_", lambda classes: classes[:2]),
        ("_activation", str.upper),
    ],
)
def test_a_file_whose_arrays_do_not_fit_is_refused(name, spoil, tmp_path):
    model = classifier().fit(X, CLASSES)
    setattr(model, name, spoil(getattr(model, name)))
    model.save(tmp_path / "model")
    with pytest.raises(gg.InputError, match="not a valid model"):
        gg.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("hidden_layer_sizes", (4, 0)),
        ("hidden_layer_sizes", "64"),
        ("hidden_layer_sizes", (10**5, 10**5)),
        ("activation", "gelu"),
        ("alpha", -1),
        ("batch_size", 0),
        ("learning_rate_init", 0),
        ("learning_rate_init", np.inf),
        ("beta_2", 1),
        ("epsilon", 0),
        ("validation_fraction", 1),
        ("early_stopping", "yes"),
    ],
)
def test_a_bad_parameter_is_named(name, value):
    with pytest.raises(gg.InputError, match=name):
        classifier().set_params(**{name: value}).fit(X, CLASSES)
