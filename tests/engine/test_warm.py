"""`gpugnok warm`."""

from functools import wraps

import gpugnok as gg
from gpugnok import cli
from gpugnok.doctor import warming
from gpugnok.estimators.registry import estimator_classes


def test_a_wrong_device_is_refused(capsys):
    assert cli.run(["warm", "--device", "tpu"]) == 1
    assert "'tpu'" in capsys.readouterr().err


def test_each_family_is_reported(capsys, monkeypatch):
    monkeypatch.setattr(warming, "FAMILIES", {"KMeans": warming.FAMILIES["KMeans"]})
    assert cli.run(["warm", "--device", "cpu"]) == 0
    assert capsys.readouterr().out == "compiled KMeans\n"


def test_every_model_is_fitted(monkeypatch):
    fitted = set()
    for kind in (models := set(estimator_classes().values()) - {gg.Moments}):

        def fit(self, *args, own=kind.fit, **given):
            fitted.add(type(self))
            return own(self, *args, **given)

        monkeypatch.setattr(kind, "fit", wraps(kind.fit)(fit))
    monkeypatch.setattr(warming, "_DTYPES", ("float32",))
    for name in warming.FAMILIES:
        warming.warm_family(name, "cpu")
    assert fitted == models
