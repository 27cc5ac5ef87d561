"""What an estimator declares about itself, and what the rest of the package derives from it."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from sklearn.base import clone

import gpugnok as gg
from gpugnok.estimators import registry
from gpugnok.estimators.shared.base import Estimator


def test_the_registry_has_every_exported_estimator_and_no_other():
    exported = [getattr(gg, name) for name in gg.__all__]
    estimators = {kind for kind in exported if isinstance(kind, type) and Estimator in kind.__mro__}
    assert set(registry.estimator_classes().values()) == estimators


def test_classes_that_share_a_sql_type_agree_on_it_and_differ_in_task():
    for kind in registry.estimator_classes().values():
        if sql := registry.sql_type(kind()):
            for name in sql.names:
                shared = registry.model_types()[name]
                assert shared.classes[sql.task] is kind
                assert (shared.standardize, shared.spellings) == (sql.standardize, sql.spellings)


def test_importing_the_registry_does_not_import_scikit_learn():
    code = "import sys, gpugnok.estimators.registry; sys.exit('sklearn' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


class OwnKMeans(gg.KMeans):
    def __init__(self, n_clusters=3):
        super().__init__(n_clusters)


@pytest.mark.parametrize(
    ("model", "name", "default"),
    [
        (gg.KMeans(2, tol=0.5), "tol", 1e-4),
        (gg.GridSearch(None, {}, refit=False, max_models=2), "refit", True),
        (OwnKMeans(5), "n_clusters", 3),
        (OwnKMeans(5), "max_iter", 300),
    ],
)
def test_a_pickle_that_predates_a_parameter_gets_its_default(model, name, default):
    older = clone(model)
    delattr(older, name)
    assert vars(pickle.loads(pickle.dumps(older))) == vars(model) | {name: default}


def test_a_model_file_that_predates_a_parameter_gets_its_default(tmp_path, monkeypatch):
    model = gg.KMeans(2, tol=0.5, device="cpu").fit(np.arange(8.0).reshape(4, 2))
    known = {name: value for name, value in model.get_params().items() if name != "tol"}
    monkeypatch.setattr(model, "get_params", lambda deep: known)
    model.save(tmp_path / "older")
    assert gg.load(tmp_path / "older", "cpu").get_params() == known | {"tol": 1e-4, "device": "cpu"}
