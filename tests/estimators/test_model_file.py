"""Saving, loading and refusing model files; and the encoding that they carry."""

import json
import os
import pickle
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy
from sklearn import cluster
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpugnok as gg
from gpugnok.estimators.loading import from_bytes
from gpugnok.estimators.shared.encoded import fit_encoded
from gpugnok.estimators.storage import model_file
from tests.support.samples import bits, blobs, from_device, on_device

X = blobs(400, 3, 4, "float32")
NAMES = ["a'; --", "ü\n", "<b>"]


def frame(values):
    return pa.table(
        {n: pa.array(x, from_pandas=True) for n, x in zip(NAMES, values.T, strict=True)}
    )


@pytest.fixture
def path(tmp_path):
    gg.KMeans(4, random_state=0).fit(X).save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize(
    "settings",
    [{"random_state": np.int64(5)}, {"init": X[:4].tolist()}, {"init": np.asfortranarray(X[:4])}],
)
def test_a_saved_model_comes_back_whole(settings, path, device):
    model = gg.KMeans(4, tol=1e-3, partitions=2, device=device, **settings).fit(frame(X))
    model.save(path)
    for copy in (gg.load(path), pickle.loads(pickle.dumps(model))):
        assert bits(copy) == bits(model)
        assert copy.report_.to_dict() == model.report_.to_dict()
        assert (copy.n_iter_, list(copy.feature_names_in_)) == (model.n_iter_, NAMES)
        np.testing.assert_equal({**copy.get_params(), "device": device}, model.get_params())
        np.testing.assert_array_equal(copy.predict(frame(X).select(NAMES[::-1])), model.labels_)
    assert (gg.load(path).device, gg.load(str(path), device="cpu").device) == ("auto", "cpu")
    assert "fitted.cluster_centers_" in safetensors.numpy.load_file(path)


def test_a_generator_is_not_stored(path):
    gg.KMeans(4, random_state=np.random.RandomState(0)).fit(X).save(path)
    assert gg.load(path).random_state is None


def test_a_failed_save_leaves_the_earlier_file(path, monkeypatch):
    before = path.read_bytes()
    with pytest.raises(NotFittedError):
        gg.KMeans().save(path)

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space left.*model\.safetensors"):
        gg.KMeans(2).fit(X).save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


@pytest.mark.skipif(os.name != "posix", reason="modes are POSIX's")
def test_a_new_file_follows_the_umask_and_a_replaced_one_keeps_its_mode(path):
    model, umask = gg.load(path), os.umask(0o027)
    path.unlink()
    try:
        model.save(path)
        assert path.stat().st_mode & 0o777 == 0o640
        for mode in (0o600, 0o664):
            path.chmod(mode)
            model.save(path)
            assert path.stat().st_mode & 0o777 == mode
    finally:
        os.umask(umask)


def test_any_cut_or_changed_byte_is_refused(path):
    data = path.read_bytes()
    for length in (0, 7, 8, 100, len(data) - 1):
        with pytest.raises(gg.InputError, match="not a gpugnok model, or is cut short"):
            from_bytes(data[:length])
    for at in range(0, len(data), 3):
        with pytest.raises(gg.InputError):
            from_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


def test_foreign_and_newer_files_are_refused(path, monkeypatch):
    with pytest.raises(gg.InputError, match="not a gpugnok model"):
        from_bytes(pickle.dumps(gg.load(path)))
    with pytest.raises(gg.InputError, match="a safetensors file, but not a gpugnok model"):
        from_bytes(safetensors.numpy.save({"x": X}))
    model = gg.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(model_file, "FORMAT_VERSION", 9)
        model.save(path)
    with pytest.raises(gg.InputError, match=r"model\.safetensors' has format version 9.*upgrade"):
        gg.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d, t: d.update(algorithm="os.system"), "unknown type 'os.system'"),
        (lambda d, t: d["parameters"].update(shell="x"), "not a valid model"),
        (lambda d, t: d["fitted"].update(n_features_in_=900), "must have shape"),
        (lambda d, t: d.update(feature_names=["one"]), "not a valid model"),
        (lambda d, t: t.pop("fitted.cluster_centers_"), "not a valid model"),
    ],
)
def test_a_file_that_contradicts_itself_is_refused(path, change, message):
    contents = model_file.parse(path.read_bytes(), "it")
    change(contents.description, contents.tensors)
    text = json.dumps(contents.description)
    header = {"format": model_file.FORMAT, "format_version": "1", "model": text}
    header["sha256"] = model_file._checksum(text, contents.tensors)
    with pytest.raises(gg.InputError, match=message):
        from_bytes(safetensors.numpy.save(contents.tensors, header))


def test_an_encoding_matches_scikit_learn_and_travels_with_the_model(path, device, accelerator):
    values = blobs(1500, 3, 4) * [1, 1e3, 1e-3] + [0, 5e4, 1]
    start = values[:4].copy()
    values[np.random.default_rng(0).random(values.shape) < 0.05] = np.nan
    model = gg.KMeans(4, init=start, device=device)
    options = {"features": NAMES, "sample_weight": None, "standardize": True, "dtype": None}
    assert fit_encoded(model, frame(values), **options) == np.isnan(values).sum()

    prepare = make_pipeline(SimpleImputer(), StandardScaler()).fit(values)
    expected = cluster.KMeans(4, init=prepare.transform(start)).fit(prepare.transform(values))
    centres = prepare[-1].inverse_transform(expected.cluster_centers_)
    np.testing.assert_allclose(model.cluster_centers_, centres, rtol=1e-11)

    model.save(path)
    loaded = gg.load(path)
    np.testing.assert_array_equal(loaded.predict(frame(values)), expected.labels_)
    np.testing.assert_array_equal(loaded.predict(values), expected.labels_)
    labels = from_device(loaded.predict(on_device(values, accelerator)))
    np.testing.assert_array_equal(labels, expected.labels_)
    assert bits(loaded.fit(X)) == bits(gg.KMeans(4, init=start).fit(X))  # a new fit starts plain


@dataclass
class Inner:
    count: int
    arrays: list


@pytest.mark.parametrize(
    "value",
    [
        (64, 64),
        [64, (0, 1, 1), (), []],
        [X, X[:, 0], (X.astype("int8"),)],
        {"a": (1, 2), 3: X, (1, 2): None},
        np.array(2.5, "float32"),
        np.empty((0, 3), "int32"),
        np.array([True, False]),
        np.array(["a\0b", "東京", "\ud800"]),
        np.array(["a\0", "$tensor", ""], object),
        np.array([["a"], ["b"]], "T"),
        np.array([], str),
        np.array([True, 2**70, None, date(2024, 2, 1), datetime(2024, 2, 1), Decimal("1.10")]),
        np.array(["2024-02-01", "NaT"], "M8[D]"),
        float("inf"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_nested_state_comes_back_as_what_it_was(value):
    data = model_file.encode("any", None, None, fitted={"it": value, "inner": Inner(1, [value])})
    restored = model_file.parse(data, "it").section("fitted")
    for copy in (restored["it"], Inner(**restored["inner"]).arrays[0]):
        assert repr(copy) == repr(value)
        np.testing.assert_equal(copy, value)
