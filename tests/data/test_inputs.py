"""Every kind of input gives the same model, or an error that names the cause."""

import pickle
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse

import gpugnok as gg
from tests.support.samples import (
    ForeignArray,
    bits,
    blobs,
    first_device,
    from_device,
    on_device,
    traffic,
)

NAMES = ["a", "b c", "ü", "d"]
X = np.round(blobs(2500, 4, 4) * 4)  # whole numbers, so that every type holds them exactly


def fit(rows, device="cpu", **options):
    return gg.KMeans(4, random_state=0, max_iter=3, device=device).fit(rows, **options)


def arrow(values=X, names=NAMES):
    return pa.table(dict(zip(names, values.T, strict=True)))


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


def unaligned(values):
    copy = np.empty(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    copy[:] = values
    return copy


def ragged_chunks():
    cuts = [[], [0, 1, 1], [700, 2499], range(100, 2500, 100)]
    columns = [pa.chunked_array(np.split(x, at)) for x, at in zip(X.T, cuts, strict=True)]
    return pa.table(columns, names=NAMES)


def with_types(*types):
    return arrow().cast(pa.schema(list(zip(NAMES, types, strict=True))))


def library(name):
    return pytest.importorskip(name)


HOST_INPUTS = {
    "Fortran order": lambda: np.asfortranarray(X),
    "strided": lambda: X.repeat(2, 0).repeat(3, 1)[::2, ::3],
    "reversed": lambda: np.asfortranarray(X[::-1, ::-1])[::-1, ::-1],
    "read-only": lambda: read_only(X),
    "unaligned": lambda: unaligned(X),
    "big-endian": lambda: X.astype(">f8"),
    "int16": lambda: X.astype("int16"),
    "float16": lambda: X.astype("float16"),
    "objects": lambda: X.astype(object),
    "lists": X.tolist,
    "masked": lambda: np.ma.masked_array(X),
    "Arrow": arrow,
    "Arrow batch": lambda: arrow().to_batches()[0],
    "Arrow reader": lambda: arrow().to_reader(300),
    "sliced Arrow": lambda: arrow(np.vstack([X[:7] + 1, X, X[:3]])).slice(7, len(X)),
    "chunked Arrow": ragged_chunks,
    "mixed Arrow": lambda: with_types(pa.int32(), pa.float32(), pa.decimal128(9, 2), pa.int32()),
    "pandas": lambda: library("pandas").DataFrame(X, columns=NAMES),
    "pandas, unnamed": lambda: library("pandas").DataFrame(X, copy=False),
    "pandas, nullable": lambda: library("pandas").DataFrame(X, columns=NAMES).convert_dtypes(),
    "pandas, decimals": lambda: library("pandas").DataFrame(X, columns=NAMES).map(Decimal),
    "Polars": lambda: library("polars").from_arrow(ragged_chunks(), rechunk=False),
    "torch": lambda: library("torch").tensor(X, requires_grad=True),
    "torch, bfloat16": lambda: library("torch").tensor(X).bfloat16(),
}


@pytest.mark.parametrize("make", HOST_INPUTS.values(), ids=HOST_INPUTS)
def test_host_input_gives_the_same_bits(make, device):
    expected, model = fit(X, device), fit(make(), device)
    assert bits(model) == bits(expected)
    np.testing.assert_array_equal(model.predict(make()), expected.labels_)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("width", [1, 8, 16, 17, 50])
def test_columns_of_any_number_are_turned_into_the_same_rows(width, dtype):
    values = blobs(1301, width, 4, dtype)
    before, columns = values.copy(), np.asfortranarray(values)
    assert bits(fit(columns)) == bits(fit(values))
    np.testing.assert_array_equal(values, before)
    np.testing.assert_array_equal(columns, before)
    assert values.flags.writeable


def test_booleans_are_numbers():
    flags = blobs(2500, 4, 4) > 0
    assert bits(fit(arrow(flags))) == bits(fit(flags)) == bits(fit(flags.astype(float)))


class DeviceFrame:
    """What gpugnok uses of a cuDF frame, over device buffers."""

    def __init__(self, columns):
        self._columns, self.columns = columns, list(columns)

    def __getitem__(self, name):
        return self._columns[name]

    def to_cupy(self):
        raise AssertionError("the frame was copied")


def device_view(view_of, dtype="float64"):
    def make(device):
        base = np.zeros((2 * len(X) + 2, 8), dtype)
        view_of(base)[:] = X
        return ForeignArray(base, view_of(base), first_device(device))

    return make


def device_frame(device, names=NAMES):
    columns = dict(zip(NAMES, zip(X.T, ["f8", "i2", "f4", "i2"], strict=True), strict=True))
    return DeviceFrame({n: on_device(columns[n][0].astype(columns[n][1]), device) for n in names})


def real(name, convert):
    def make(device):
        if device != "cuda":
            pytest.skip(f"{name} needs a GPU")
        return convert(library(name))

    return make


DEVICE_INPUTS = {
    "row-major": lambda device: on_device(X, device),
    "off 16 bytes": device_view(lambda base: base.ravel()[1 : 1 + X.size].reshape(X.shape)),
    "Fortran order": device_view(lambda base: base.ravel()[: X.size].reshape(4, -1).T),
    "strided, backwards": device_view(lambda base: base[-3:0:-2, ::-2]),
    "int32": device_view(lambda base: base[: len(X), :4], "int32"),
    "frame": device_frame,
    "CuPy": real("cupy", lambda cupy: cupy.asarray(X)),
    "CuPy, Fortran order": real("cupy", lambda cupy: cupy.asfortranarray(cupy.asarray(X))),
    "torch": real("torch", lambda torch: torch.tensor(X, device="cuda", requires_grad=True)),
    "cuDF": real("cudf", lambda cudf: cudf.DataFrame(dict(zip(NAMES, X.T, strict=True)))),
}


@pytest.mark.parametrize("make", DEVICE_INPUTS.values(), ids=DEVICE_INPUTS)
def test_device_input_gives_the_same_bits_and_stays_there(make, accelerator):
    rows, expected = make(accelerator), fit(X, accelerator)
    model = fit(rows, "auto")
    assert bits(model) == bits(expected)
    assert traffic(model)["bytes_to_device"] < X.nbytes / 10
    np.testing.assert_array_equal(from_device(model.predict(rows)), expected.labels_)
    np.testing.assert_array_equal(from_device(model.fit_predict(rows)), expected.labels_)
    np.testing.assert_array_equal(from_device(model.transform(rows)), expected.transform(X))


def test_device_rows_spread_to_other_devices_without_the_host():
    model = gg.KMeans(4, init=X[:4], max_iter=2, partitions=3, device="emulated:3")
    expected = bits(model.fit(X))
    assert bits(model.fit(on_device(X, "emulated"))) == expected
    assert traffic(model)["bytes_to_device"] < X.nbytes / 10
    assert len({partition["device"] for partition in model.report_.to_dict()["partitions"]}) == 3


def test_device_rows_and_weights_may_be_sent_to_the_cpu(accelerator):
    weights = np.arange(len(X)) % 3
    rows = device_frame(accelerator)
    model = fit(rows, "cpu", sample_weight=on_device(weights, accelerator))
    assert bits(model) == bits(fit(X, sample_weight=weights))
    np.testing.assert_array_equal(from_device(model.predict(rows)), model.labels_)


def test_rows_still_being_written_are_waited_for():
    from gpugnok.kernels.runtime.stream import Stream, Traffic

    producer = Stream(first_device("emulated"), Traffic())
    rows = producer.device.export(producer.send(X), X.shape)
    assert bits(fit(rows, "auto")) == bits(fit(X, "emulated"))


def test_frames_bind_by_name_and_may_have_more_columns(device, accelerator):
    model = fit(arrow(), device)
    assert list(model.feature_names_in_) == NAMES
    shuffled = arrow().select(NAMES[::-1]).append_column("text", pa.array(["x"] * len(X)))
    np.testing.assert_array_equal(model.predict(shuffled), model.labels_)
    np.testing.assert_array_equal(model.predict(X), model.labels_)
    labels = model.predict(device_frame(accelerator, NAMES[::-1]))
    np.testing.assert_array_equal(from_device(labels), model.labels_)
    with pytest.raises(gg.InputError, match="no column 'b c'; it has 'd', 'ü', 'a', 'text'"):
        model.predict(shuffled.drop_columns("b c"))
    assert not hasattr(model.fit(X), "feature_names_in_")


def test_labels_of_mixed_types_are_no_names_but_do_not_hide_a_models_own():
    pandas = pytest.importorskip("pandas")
    mixed = pandas.DataFrame(X, columns=["a", 1, ("b", 2), 0.5])
    model = fit(mixed)
    assert not hasattr(model, "feature_names_in_") and bits(model) == bits(fit(X))
    np.testing.assert_array_equal(model.predict(mixed), model.labels_)

    model, more = fit(arrow()), pandas.DataFrame(X[:, ::-1], columns=NAMES[::-1])
    more.insert(0, 7, -1.0)
    np.testing.assert_array_equal(model.predict(more), model.labels_)
    with pytest.raises(gg.InputError, match="no column 'b c', 'ü', 'd'"):
        model.predict(mixed)


@pytest.mark.parametrize(("value", "kind"), [(np.nan, "NaN or missing"), (-np.inf, "infinite")])
def test_a_value_that_is_not_finite_is_found(value, kind, device, accelerator):
    bad, model = X.copy(), fit(arrow(), device)
    bad[[1042, 2000, 2499], 2] = value
    message = f"has 3 {kind} values, first in row 1042"
    for use in (lambda rows: fit(rows, device), model.predict, model.transform, model.score):
        with pytest.raises(gg.InputError, match=f"column 'ü' {message}"):
            use(arrow(bad))
        with pytest.raises(gg.InputError, match=f"column 2 {message}"):
            use(on_device(bad, accelerator))
    with pytest.raises(gg.InputError, match=message):
        fit(bad, device, sample_weight=np.isfinite(bad[:, 2]))


def replaced(values):
    return pa.table({"a": [1.0, 2.0], "x": values})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: replaced([1, None]), "column 'x' has 1 NaN or missing value, first in row 1"),
        (lambda: replaced(pa.chunked_array([[True], [None]], pa.bool_())), "'x' has 1 NaN"),
        (lambda: replaced([[1], [2]]), "column 'x' has type list"),
        (lambda: library("pandas").DataFrame({"x": [1, "b"]}), "column 'x' has type object"),
        (lambda: library("polars").from_arrow(arrow()).lazy(), "collect its rows first"),
        (lambda: pa.table([[1], [2]], names=["x", "x"]), "more than one column 'x'"),
        (lambda: arrow().slice(0, 0), "0 sample"),
        (lambda: pa.table({}), "no feature columns"),
        (lambda: np.ma.masked_equal([[1, 2], [3, 4]], 4), "column 1 has 1 NaN or missing"),
        (lambda: X[:, 0], r"shape is \(2500,\). Reshape your data"),
        (lambda: X.astype(str), "holds text"),
        (lambda: scipy.sparse.csr_array(X * 1j), "Complex data not supported"),
        (lambda: "rows.csv", "must be an array or a frame, not str"),
        (lambda: on_device(X.astype("float16"), "emulated"), "cast it to float32"),
        (lambda: on_device(X[:, 0], "emulated"), "Reshape your data"),
    ],
)
def test_bad_rows_are_refused_with_the_cause(make, message):
    with pytest.raises(gg.InputError, match=message):
        gg.KMeans(1).fit(make())


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 1], r"shape \(2,\), but there are 3 rows"),
        ([1, -2, 1], "is -2 in row 1"),
        ([1, 1, np.nan], "is NaN or missing in row 2"),
        ([1, 1e60, 1], "finite in float32"),
        ([0, 0, 0], "all weights are zero"),
    ],
)
def test_bad_weights_are_refused_with_the_cause(weights, message):
    with pytest.raises(gg.InputError, match=message):
        gg.KMeans(1).fit(np.eye(3, dtype="float32"), sample_weight=weights)


def test_a_dataset_is_uploaded_once_and_its_placement_wins(accelerator):
    weights = np.arange(len(X)) % 3
    table = arrow().append_column("w", pa.array(weights)).append_column("y", pa.array(["y"] * 2500))
    data = gg.Dataset(table, label="y", sample_weight="w", partitions=3, device=accelerator)
    model = fit(data, "cpu")
    assert bits(model) == bits(fit(X, accelerator, sample_weight=weights))
    assert list(model.feature_names_in_) == NAMES
    assert traffic(model)["bytes_to_device"] < X.nbytes / 10
    placed = [(shard.rows, shard.device) for shard in data.shard_map]
    assert [(p["rows"], p["device"]) for p in model.report_.to_dict()["partitions"]] == placed
    np.testing.assert_array_equal(model.predict(data), model.labels_)
    assert model.score(data) == -model.inertia_

    reordered = gg.Dataset(table, features=NAMES[::-1], device=accelerator)
    np.testing.assert_array_equal(model.predict(reordered), model.labels_)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "z"}, "no label column 'z'"),
        ({"features": ["a", "z"]}, "no column 'z'"),
        ({"features": "a"}, "a list of names"),
        ({"features": ["a", "a"]}, "'a' twice"),
        ({"features": ["a", "d"], "label": "d"}, "not a feature"),
        ({"sample_weight": "a"}, "weight column 'a' is -"),
        ({"y": [1, 2]}, "y has 2 rows"),
    ],
)
def test_a_dataset_checks_its_columns(options, message):
    with pytest.raises(gg.InputError, match=message):
        gg.Dataset(arrow(), **options)


def test_a_dataset_refuses_what_it_cannot_honour():
    values = X.copy()
    data = gg.Dataset(values, device="cpu")
    with pytest.raises(gg.InputError, match="carries its own weights"):
        fit(data, sample_weight=np.ones(len(X)))
    with pytest.raises(TypeError, match="pickle its rows"):
        pickle.dumps(data)
    values += 1e9
    with pytest.raises(gg.InputError, match="rows changed after they were placed"):
        gg.KMeans(4, init=X[:4]).fit(data)
