"""A Dataset's shard map: how it is sized, grown and cut anew."""

import gc
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.base import clone

import gpugnok as gg
from gpugnok.engine.executors.allreduce import AllReduce
from gpugnok.engine.memory import residence
from gpugnok.engine.report import stragglers
from gpugnok.engine.shards import Owner
from gpugnok.kernels.emulator import device as emulator
from tests.support.every_model import MODELS, bits, fitted, labels_for, partitions, table
from tests.support.samples import on_device

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, Y, WEIGHTS = table(7000)
TWO = {"device": "emulated:2", "partitions": 2}
OLD, NEW = slice(4500), slice(4500, None)


def layout(data):
    return [(shard.start, shard.stop, shard.device) for shard in data.shard_map]


def version(model):
    return model.report_.to_dict()["shard_map_version"]


def test_each_shard_has_its_rows_source_fingerprint_and_owner(tmp_path):
    pq.write_table(
        pa.table({f"x{at}": column for at, column in enumerate(X[OLD].T)}), tmp_path / "a.parquet"
    )
    data = gg.Dataset(gg.read(tmp_path), partitions=2, device="cpu")
    before = data.shard_map
    after = data.append(X[NEW]).shard_map
    assert (before.version, after.version, version(gg.PCA().fit(data))) == (1, 2, 2)
    assert [shard.rows for shard in before] == [3072, 1428]
    assert [shard.rows for shard in after] == [3072, 1024, 2904]
    assert {shard.owner for shard in after} == {("local", "cpu")}
    file = f"Source of {str(tmp_path / 'a.parquet')!r}"
    assert [shard.source for shard in after] == [file, file, f"{file}, ndarray"]
    for shard in (*before, *after):
        assert shard.fingerprint == f"{zlib.crc32(X[shard.start : shard.stop].tobytes()):08x}"


@pytest.mark.parametrize("name", MODELS)
def test_appended_rows_give_the_model_of_the_whole_table(name):
    # A network's batches follow the cuts, and 4096 gives those of four partitions.
    y, cut = labels_for(name, Y), 4096 if name == "mlp" else 4500
    data = gg.Dataset(X[:cut], y[:cut], sample_weight=WEIGHTS[:cut], **TWO)
    data.append(X[cut:], y[cut:], sample_weight=WEIGHTS[cut:])
    assert [device[-1] for _, _, device in layout(data)] == list("0101")
    whole = fitted(name, X, Y, WEIGHTS, device="emulated", partitions=4)
    assert bits(fitted(name, data)) == bits(whole)


def test_append_uploads_only_the_new_rows(monkeypatch):
    data, uploaded, upload = gg.Dataset(X[OLD], **TWO), [], residence.upload_rows

    def counted(host, width, streams, runs, buffers):
        uploaded.extend((run.start, run.stop) for run in runs)
        upload(host, width, streams, runs, buffers)

    monkeypatch.setattr(residence, "upload_rows", counted)
    fitted("kmeans", data.append(X[NEW]))
    assert uploaded == [(4096, 6144), (6144, 7000)]  # a short last block joins the new rows


def test_appended_rows_stream(accelerator):
    gc.collect()
    with gg.config_context(memory_limit=200_000):
        data = gg.Dataset(X[OLD], Y[OLD], device=accelerator).append(X[NEW], Y[NEW])
        model = fitted("boosting", data)
    assert all(partitions(model, "streamed"))
    assert bits(model) == bits(fitted("boosting", X, Y, device=accelerator))


@pytest.mark.parametrize("name", ["kmeans", "logistic", "boosting"])
def test_a_warm_start_goes_on_with_the_grown_rows(name):
    y, models = labels_for(name, Y), []
    data = gg.Dataset(X[OLD], y[OLD], device="cpu")
    for rows in (lambda: (data,), lambda: (X[OLD], y[OLD])):
        models.append(MODELS[name](warm_start=True, device="cpu").fit(*rows()))
    data.append(X[NEW], y[NEW])
    more = {"n_estimators": 4} if name == "boosting" else {}
    grown, expected = (model.set_params(**more) for model in models)
    assert bits(grown.fit(data)) == bits(expected.fit(X, y))
    assert bits(grown) != bits(clone(grown).fit(data))
    assert (version(grown), grown.report_.to_dict()["rows"]) == (2, 7000)


def test_small_appends_of_any_kind(accelerator):
    data = gg.Dataset(X[:5], device=accelerator)
    data.append(X[5:9].tolist()).append(on_device(X[9:1030], accelerator), sample_weight=2)
    data.append(np.asfortranarray(X[1030:1031]))
    weights = np.r_[np.ones(9), np.full(1021, 2), 1]
    expected = fitted("kmeans", X[:1031].astype("float64"), None, weights, device=accelerator)
    assert (data.shape, data.shard_map.version) == ((1031, 8), 4)
    assert bits(fitted("kmeans", data)) == bits(expected)


@pytest.mark.parametrize(
    "model", [gg.LogisticRegression(), MODELS["forest"]()], ids=["indicators", "codes"]
)
def test_appended_frames_bind_by_name_and_by_value(model):
    colours = np.array(["red", "blue", "green", None], object)[
        np.minimum(np.arange(7000) // 1500, 3) ^ (Y > 0)
    ]
    labels = np.where(
        np.where(np.arange(7000) < 4500, 9, 2) < Y, "high", np.where(Y > 0, "up", "down")
    )
    whole = pa.table(
        {
            "x": X[:, 2],
            "colour": colours,
            "size": WEIGHTS.astype(int),
            "w": WEIGHTS + 1,
            "y": labels,
        }
    )
    options = {"label": "y", "sample_weight": "w", "categorical": ["size"], "device": "cpu"}
    data = gg.Dataset(whole[OLD], **options)
    clone(model).fit(data)
    data.append(whole[NEW].to_pandas().iloc[:, ::-1].assign(spare=0))
    found, expected = clone(model).fit(data), clone(model).fit(gg.Dataset(whole, **options))
    assert bits(found) == bits(expected)
    assert found.classes_.tolist() == ["down", "high", "up"]
    np.testing.assert_array_equal(found.predict(data), expected.predict(whole))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X[:5, :3], Y[:5]), "new rows have 3 features, and the earlier 8"),
        ((X[:5],), "new rows have no y"),
        ((X[:5], Y[:4]), "y has 4 rows, but X has 5"),
        ((X[:5], X[:5]), r"y has shape \(5, 8\)"),
        ((X[:5], list("abcde")), "y is text in some rows"),
        ((X[:0], Y[:0]), "0 sample"),
        ((np.full((2500, 8), np.inf, "f4"), Y[NEW]), "2,500 infinite values, first in row 4500"),
        ((pa.table({str(j): ["a"] for j in range(8)}), [1.0]), "holds text in the new rows"),
    ],
)
def test_a_refused_append_changes_nothing(arguments, message):
    data = gg.Dataset(X[OLD], Y[OLD], **TWO)
    with pytest.raises(gg.InputError, match=message):
        data.append(*arguments)
    assert (data.shape, data.shard_map.version) == ((4500, 8), 1)
    data.append(X[NEW], Y[NEW])
    assert bits(fitted("linear", data)) == bits(fitted("linear", X, Y, **TWO))


def test_a_dataset_is_not_rows_for_another():
    data = gg.Dataset(X, device="cpu")
    for call in (gg.Dataset, data.append):
        with pytest.raises(gg.InputError, match="X is a Dataset already"):
            call(data)


def test_shards_follow_free_memory_once_even_ones_do_not_fit():
    gc.collect()
    card = emulator.devices(2)[0]
    with gg.config_context(memory_limit=card.held_bytes + 400_000):
        held = card.allocate(100_000, np.uint8)
        assert [shard.rows for shard in gg.Dataset(X, **TWO).shard_map] == [4096, 2904]
        held = held, card.allocate(230_000, np.uint8)
        model = fitted("kmeans", X, **TWO)
    assert partitions(model, "rows") == [1024, 5976]
    assert bits(model) == bits(fitted("kmeans", X, **TWO))


def test_a_straggler_is_flagged_and_rebalancing_relieves_it(monkeypatch):
    def seconds(queue, first, last):
        return 0.3 if queue._device.index else 0.05

    monkeypatch.setattr(emulator.EmulatedQueue, "seconds_between", seconds)
    data = gg.Dataset(X, **TWO)
    before = fitted("kmeans", data)
    assert partitions(before, "straggler") == [False, True]
    assert "straggler" in str(before.report_)

    after = fitted("kmeans", data.rebalance())
    assert layout(data) == [(0, 6144, "emulated:0"), (6144, 7000, "emulated:1")]
    assert (version(before), version(after)) == (1, 2)
    assert bits(after) == bits(before)


def test_rebalancing_joins_appended_shards_and_frees_the_old_copies():
    gc.collect()
    held = sum(card.held_bytes for card in emulator.devices(2))
    data = gg.Dataset(X[OLD], **TWO).append(X[NEW]).rebalance()
    assert layout(data) == layout(gg.Dataset(X, **TWO))
    fitted("kmeans", data)
    assert sum(card.held_bytes for card in emulator.devices(2)) == held + X.nbytes


def test_the_bytes_that_the_manual_gives_for_an_all_reduce(monkeypatch):
    sizes, queue, d = [], AllReduce._queue, X.shape[1]

    def noted(self, accumulators, merge):
        sizes.append(accumulators[0].nbytes)
        queue(self, accumulators, merge)

    monkeypatch.setattr(AllReduce, "_queue", noted)
    parameters = (d + 1) * 4 + 5
    documented = {
        "kmeans": 544 + 16 * 3 * (d + 1),
        "pca": 8 + 8 * (d + 1) * (d + 2),
        "linear": 8 + 8 * (d + 2) * (d + 3),
        "logistic": 536 + 16 * (d + 1),
        "boosting": 24 * d * 17,
        "forest": 8 * (2 + 2) * d * 17,
        "mlp": 40 + 16 * parameters,
    }
    for name, nbytes in documented.items():
        sizes.clear()
        fitted(name, X, Y, **TWO)
        assert nbytes in sizes, name


@pytest.mark.parametrize(
    ("seconds", "slow"),
    [([9], []), ([1, 1.4], []), ([1, 1.6], [1]), ([0.01, 0.05], []), ([1, 3, 1, 1, 2], [1, 4])],
)
def test_what_counts_as_a_straggler(seconds, slow):
    owners = [Owner("local", str(at)) for at in range(len(seconds))]
    assert stragglers(dict(zip(owners, seconds, strict=True))) == {owners[at] for at in slow}
