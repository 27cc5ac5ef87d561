"""What linear regression, logistic regression and PCA all promise."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

import gpugnok as gg
from tests.support.linear_samples import (
    assert_alike,
    classification,
    fitted_bits,
    gap,
    uneven_weights,
)
from tests.support.samples import from_device, on_device, traffic, with_fault

X, CLASSES = classification(3, 3300)
KINDS = {
    "linear": (gg.LinearRegression, {}, X[:, 0] + CLASSES),
    "refined linear": (gg.LinearRegression, {}, X[:, 0] + 1e-6 * CLASSES),
    "ridge": (gg.Ridge, {"alpha": 30.0}, X[:, 0] + CLASSES),
    "lasso": (gg.Lasso, {"alpha": 0.05}, X[:, 0] + CLASSES),
    "elastic net": (gg.ElasticNet, {"alpha": 0.05, "positive": True}, X[:, 0] + CLASSES),
    "binary": (gg.LogisticRegression, {"tol": 1e-9}, CLASSES == 1),
    "multinomial": (gg.LogisticRegression, {"tol": 1e-9}, CLASSES),
    "poisson": (gg.PoissonRegressor, {"alpha": 0.01, "l1_ratio": 0.5, "tol": 1e-9}, CLASSES * 1.0),
    "pca": (gg.PCA, {"n_components": 3, "whiten": True}, CLASSES),
}


class Job:
    def __init__(self, kind, settings, y):
        self.kind, self.settings, self.y = kind, settings, y

    def model(self, device, partitions=1):
        return self.kind(**self.settings, device=device, partitions=partitions)

    def fit(self, device, rows=X, partitions=1, weights=None):
        return self.model(device, partitions).fit(rows, self.y[: len(rows)], weights)


@pytest.fixture(params=KINDS)
def job(request):
    return Job(*KINDS[request.param])


def apply(model, rows):
    method = next(m for m in ("predict_proba", "predict", "transform") if hasattr(model, m))
    return getattr(model, method)(rows)


def frame(values, names="abcde"):
    return pa.table(dict(zip(names, values.T, strict=True)))


@pytest.mark.host_only
@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
@parametrize_with_checks(
    # PCA's default count follows the number of rows, which repeats change and weights do not.
    [
        gg.LinearRegression(device="cpu"),
        gg.Ridge(device="cpu"),
        gg.Lasso(device="cpu"),
        gg.ElasticNet(device="cpu"),
        gg.LogisticRegression(device="cpu"),
        gg.PoissonRegressor(device="cpu"),
        gg.GammaRegressor(l1_ratio=0.1, device="cpu"),
        gg.TweedieRegressor(device="cpu"),
        gg.PCA(2, device="cpu"),
    ]
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_any_split_gives_the_same_bits(job, device):
    """The rows are sorted by target, so partitions lack classes; of nine, five have no rows."""
    order = np.argsort(job.y, kind="stable")
    rows, y, weights = X[order], job.y[order], uneven_weights(len(X))
    several = "emulated:3" if device == "emulated" else device
    found = []
    for where, partitions, threads in [(device, 1, 1), (several, 3, 2), (several, 9, 3)]:
        gg.set_config(threads=threads)
        model = job.model(where, partitions).fit(rows, y, weights)
        found.append((fitted_bits(model), model.report_.to_dict()["loss"], apply(model, X).data))
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("kind", [gg.LinearRegression, gg.LogisticRegression])
def test_the_blas_path_gives_the_same_bits_at_any_split(kind, monkeypatch):
    for module in ("gram", "logistic"):
        monkeypatch.setattr(f"gpugnok.kernels.linear.{module}.fused_kernel", lambda *shape: None)
    one, three = (kind(device=f"emulated:{n}", partitions=n).fit(X, CLASSES) for n in (1, 3))
    assert fitted_bits(one) == fitted_bits(three)


def test_any_layout_gives_the_same_bits_and_stays_as_it_was(job, device):
    rows = X[:1100]
    frozen, doubled = rows.copy(), frame(np.vstack([rows, rows]))
    frozen.flags.writeable = False
    chunked = pa.concat_tables([doubled.slice(1100, 13), doubled.slice(13, 1087)])
    layouts = [np.asfortranarray(rows), np.repeat(rows, 2, axis=1)[:, ::2], frozen]
    expected = fitted_bits(job.fit(device, rows))
    for layout in (*layouts, chunked):
        assert fitted_bits(job.fit(device, layout)) == expected
    assert all(np.array_equal(layout, rows) for layout in layouts)
    placed = gg.Dataset(rows, job.y[:1100], device=device)
    assert fitted_bits(job.model("auto").fit(placed)) == expected


def test_rows_on_a_device_give_the_same_bits_and_results_there(job, accelerator):
    rows = on_device(X, accelerator)
    model = job.model("auto").fit(rows, on_device(job.y, accelerator))
    assert fitted_bits(model) == fitted_bits(job.fit(accelerator))
    found = from_device(apply(model, rows))
    # The same device scores the host's rows, as back ends may round an exponential differently.
    np.testing.assert_array_equal(found, apply(model.set_params(device=accelerator), X))


def test_columns_bind_by_name(job):
    model = job.fit("cpu", frame(X))
    turned = frame(X[:, ::-1], "edcba").append_column("note", pa.array(["x"] * len(X)))
    np.testing.assert_array_equal(apply(model, turned), apply(model, frame(X)))
    with pytest.raises(gg.InputError, match="'c'"):
        apply(model, turned.drop_columns("c"))


def test_weights_are_repeats_and_rows_of_no_weight_count_for_nothing(job, device):
    weights, rows = np.arange(1200) % 3, X[:1200].copy()
    repeated = job.model("cpu").fit(rows.repeat(weights, 0), job.y[:1200].repeat(weights))
    rows[weights == 0] = 1e300
    model = job.fit(device, rows, weights=weights)
    assert gap(apply(model, X), apply(repeated, X)) < 1e-8


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinite")])
def test_a_value_that_is_not_finite_is_an_error_that_names_its_column(job, value, word, device):
    rows, model = X[:1100].copy(), job.fit(device, X[:1100])
    before, rows[1050, 3] = fitted_bits(model), value
    for call in (lambda: model.fit(rows, job.y[:1100]), lambda: apply(model, rows)):
        with pytest.raises(gg.InputError, match=f"column 3 has 1 {word}.*row 1050"):
            call()
    assert fitted_bits(model) == before


def test_a_saved_or_pickled_model_is_the_same(job, accelerator, tmp_path):
    model = job.fit(accelerator, frame(X))
    model.save(tmp_path / "model")
    expected = apply(model.set_params(device="cpu"), frame(X))
    for copy in (gg.load(tmp_path / "model", "cpu"), pickle.loads(pickle.dumps(model))):
        assert fitted_bits(copy) == fitted_bits(model) and copy.get_params() == model.get_params()
        assert copy.report_.to_dict() == model.report_.to_dict()
        np.testing.assert_array_equal(apply(copy, frame(X[:, ::-1], "edcba")), expected)


@pytest.mark.parametrize("names", [["x", "y", "zz"], np.array(["x", "y", "zz"], object)])
def test_text_labels_and_their_weights_survive_a_file(names, tmp_path):
    model = gg.LogisticRegression(C=np.inf, class_weight={"zz": 2}).fit(X, np.array(names)[CLASSES])
    model.save(tmp_path / "model")
    loaded = gg.load(tmp_path / "model")
    assert loaded.get_params() == model.get_params()
    assert loaded.predict(X).tolist() == model.predict(X).tolist()


def test_a_file_whose_arrays_do_not_fit_is_refused(job, tmp_path):
    model = job.fit("cpu")
    name = "components_" if job.kind is gg.PCA else "coef_"
    setattr(model, name, getattr(model, name)[..., 1:])
    model.save(tmp_path / "model")
    with pytest.raises(gg.InputError, match=f"not a valid model.*{name}"):
        gg.load(tmp_path / "model")


@pytest.mark.parametrize(("kind", "several"), [("oom", False), ("lost", True)])
def test_a_fault_at_any_launch_changes_only_rounding(job, kind, several, accelerator):
    device, rows = "emulated:2" if several else accelerator, X[:1100]
    expected = job.fit(device, rows, 2)
    launches = traffic(expected)["launches"]
    # Three is prime to the launches of an iteration, so each kind of launch has its turn.
    for after in {*range(0, launches, 3 if launches > 30 else 1), launches - 1}:
        model = with_fault(kind, after, lambda: job.fit(device, rows, 2))
        assert [fault["kind"] for fault in model.report_.to_dict()["faults"]] == [kind]
        assert_alike(model, expected, 1e-8)
    with gg.testing.inject_fault(kind, launches):
        assert not job.fit(device, rows, 2).report_.to_dict()["faults"]
    for after in range(1 + hasattr(expected, "classes_")):
        found = with_fault(kind, after, lambda: apply(expected, rows))
        assert gap(found, apply(expected, rows)) < 1e-14


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (gg.LinearRegression, "alpha", -1),
        (gg.LinearRegression, "fit_intercept", "no"),
        (gg.LinearRegression, "n_jobs", 0),
        (gg.Ridge, "alpha", [1, -1]),
        (gg.Ridge, "solver", "newton"),
        (gg.Lasso, "alpha", np.inf),
        (gg.Lasso, "max_iter", 0),
        (gg.ElasticNet, "l1_ratio", 1.5),
        (gg.LogisticRegression, "C", 0),
        (gg.LogisticRegression, "max_iter", 0),
        (gg.LogisticRegression, "tol", np.nan),
        (gg.LogisticRegression, "l1_ratio", 2),
        (gg.LogisticRegression, "solver", "liblinear"),
        (gg.GammaRegressor, "alpha", -1),
        (gg.TweedieRegressor, "power", 0.5),
        (gg.TweedieRegressor, "link", "logit"),
        (gg.PCA, "whiten", None),
    ],
)
def test_a_bad_parameter_is_named(kind, name, value):
    with pytest.raises(gg.InputError, match=f"^{name} must"):
        kind(**{name: value}).fit(X, CLASSES)
