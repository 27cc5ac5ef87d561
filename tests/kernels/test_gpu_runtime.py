"""The code that only a GPU runs, through the real CuPy on the software driver."""

import gc
import sys
import threading
from contextlib import closing

import numpy as np
import pytest

import gpugnok as gg
from gpugnok.engine.executors import allreduce
from gpugnok.kernels.runtime import stream as streams
from gpugnok.kernels.runtime.device import Matrices
from gpugnok.kernels.runtime.stream import Stream, Traffic
from tests.support.samples import bits, blobs, first_device
from tests.support.software_driver import GIB, MIB, Card, cublas, isolated, plug_in

pytestmark = pytest.mark.host_only

X = blobs(3000, 3, 4)


def fit(device, rows=X, partitions="auto"):
    return gg.KMeans(4, init=X[:4], max_iter=3, partitions=partitions, device=device).fit(rows)


def places(model):
    return [partition["device"] for partition in model.report_.to_dict()["partitions"]]


def first_fault(call):
    with gg.config_context(on_fault="fallback"), pytest.warns(gg.FallbackWarning):
        model = call()
    return model, model.report_.to_dict()["faults"][0]


def placed(mib):
    """A Dataset that holds so much of the card. Its rows are all one row, on the host."""
    return gg.Dataset(np.broadcast_to(np.ones(256, "float32"), (mib * 1024, 256)), device="cuda")


@pytest.mark.parametrize("merging", ["nccl", "no library", "no communicator"])
@isolated
def test_three_cards_give_the_emulators_bits(merging):
    machine = plug_in(Card(), Card(architecture=75, processors=2), Card())
    if merging == "no library":
        sys.modules["cupy.cuda.nccl"] = None
    machine.nccl_status = 2 * (merging == "no communicator")
    model = fit("auto")
    assert places(model) == ["cuda:0", "cuda:1", "cuda:2"]
    assert bits(model) == bits(fit("emulated"))
    assert (machine.calls["ncclAllReduce"] > 0) == (merging == "nccl")
    assert not machine.calls["ncclCommAbort"]


@isolated
def test_cards_are_chosen_by_free_memory_under_cudas_numbers():
    plug_in(Card(3 * GIB), Card(2 * GIB), Card(GIB))
    assert places(fit("cuda", partitions=1)) == ["cuda:0"]
    assert places(fit("cuda:2,1", partitions=1)) == ["cuda:1"]
    assert places(fit("cuda:0,2", partitions=3)) == ["cuda:0", "cuda:0", "cuda:2"]
    with pytest.raises(gg.DeviceError, match="cuda:3 is absent"):
        fit("cuda:3")


@pytest.mark.parametrize(("first_free", "left_on"), [(GIB, 0), (0, 1)])
@isolated
def test_the_current_card_is_put_back_unless_it_is_full(first_free, left_on):
    machine = plug_in(Card(first_free), Card(2 * GIB))
    assert places(fit("auto", partitions=1)) == ["cuda:1"]
    assert machine.current == left_on


@isolated
def test_the_users_stream_stays_current():
    import cupy

    plug_in(Card(), Card())
    (own := cupy.cuda.Stream()).use()
    fit("cuda").predict(cupy.asarray(X))
    assert cupy.cuda.get_current_stream() is own
    with cupy.cuda.Stream(non_blocking=True) as inner:
        fit("cuda")
        assert cupy.cuda.get_current_stream() is inner


@isolated
def test_a_deleted_datasets_memory_goes_back_to_the_card():
    import cupy

    card = plug_in(Card(128 * MIB)).card
    dataset = placed(75)
    assert card.used >= 75 * MIB
    del dataset
    assert cupy.empty(75 * MIB, "uint8").nbytes <= card.used


@isolated
def test_a_small_dataset_does_not_pin_a_large_freed_block():
    card = plug_in(Card(100 * MIB)).card
    placed(50)
    held = placed(2), placed(60)
    assert 62 * MIB <= card.used < 70 * MIB, held  # neither streams


@isolated
def test_free_memory_is_the_smaller_of_nvmls_and_cudas():
    """As under MIG or MPS: before the first fit, and after it."""
    plug_in(Card(40 * MIB, withheld=8 * GIB))
    assert first_device("cuda").free_bytes() <= 40 * MIB
    fit("cuda")
    assert first_device("cuda").free_bytes() <= 40 * MIB


@isolated
def test_rows_past_the_processs_share_of_an_unused_card_stream():
    plug_in(Card(), Card(2 * MIB, withheld=8 * GIB))
    assert places(fit("cuda:1", np.tile(X, (30, 1)))) == ["cuda:1"]


@isolated
def test_an_upload_holds_its_pageable_source_until_the_copy_has_run():
    plug_in(Card()).reads_pageable_late = True
    with closing(Stream(first_device("cuda"), Traffic())) as stream:
        sent = [stream.send(np.full(100, number)) for number in range(20)]
        values = np.full(100, 20)
        sent.append(stream.send(values))
        values[:] = -1
        gc.collect()
        assert [set(stream.fetch(buffer)) for buffer in sent] == [{n} for n in range(21)]
    assert bits(fit("cuda")) == bits(fit("emulated"))


@isolated
def test_streams_that_multiply_at_once_share_no_cublas_workspace():
    plug_in(Card())
    left, right = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4)
    products = []
    for stream in [Stream(first_device("cuda"), Traffic()) for _ in range(2)]:
        parts = [
            Matrices(stream.send(values), values.shape, values.shape[1], 0)
            for values in (np.zeros((2, 4)), left, right)
        ]
        stream.multiply(*parts, 1)
        products.append((stream, parts[0].buffer))
    for stream, product in products:
        np.testing.assert_array_equal(stream.fetch(product).reshape(2, 4), left @ right)
    assert not cublas.overlaps


@isolated
def test_threads_fit_on_the_same_cards_at_once():
    plug_in(Card(), Card())
    found = []
    threads = [threading.Thread(target=lambda: found.append(fit("cuda"))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [places(model) for model in found] == [["cuda:0", "cuda:1"]] * 3
    assert list(map(bits, found)) == [bits(fit("emulated"))] * 3


@pytest.mark.parametrize(
    ("status", "kind", "retired"),
    [(2, "oom", False), (700, "bug", True), (701, "bug", False), (999, "lost", True)],
)
@isolated
def test_cuda_errors_become_faults(status, kind, retired):
    card = plug_in(Card(wait_status=status)).card
    assert first_fault(lambda: fit("cuda"))[1]["kind"] == kind
    card.wait_status = 0
    if retired:
        with pytest.raises(gg.DeviceError, match="cuda:0"):
            fit("cuda")
    else:
        assert places(fit("cuda")) == ["cuda:0"]


@isolated
def test_a_card_that_dies_in_mid_fit_leaves_the_work_to_the_cpu():
    from tests.support.software_driver import libcuda

    second, run = plug_in(Card(), Card()).cards[1], libcuda.run_launch
    expected = fit("cuda")
    last = second.launches + second.launches // 2

    def run_then_die(*launch):
        run(*launch)
        second.sticky_status = 700 * (second.launches >= last)

    libcuda.run_launch = run_then_die
    model, fault = first_fault(lambda: fit("cuda"))
    assert (fault["kind"], fault["device"]) == ("bug", "cuda:1")
    np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_, rtol=1e-12)
    np.testing.assert_array_equal(model.labels_, expected.labels_)
    assert places(fit("cuda")) == ["cuda:0"]


@isolated
def test_a_kernel_that_reads_past_an_allocation_is_a_fault():
    import cupy

    plug_in(Card())
    model, rows = fit("cuda"), cupy.asarray(X)
    too_long = cupy.ndarray((len(X) + 1000, 3), X.dtype, rows.data)
    with pytest.raises(gg.DeviceError, match="cudaErrorIllegalAddress"):
        model.predict(too_long)


@isolated
def test_a_refused_allocation_is_out_of_memory():
    plug_in(Card(20_000))
    with pytest.raises(gg.DeviceError, match="ran out of memory"):
        gg.KMeans(2000, init=X[:2000, :1], device="cuda").fit(X[:2000, :1])


@isolated
def test_an_all_reduce_that_hangs_is_given_up_at_its_deadline():
    machine = plug_in(Card(), Card(hanging=True))
    allreduce.DEADLINE = allreduce._CLOSING_DEADLINE = streams._CLOSING_DEADLINE = 0.05
    model, fault = first_fault(lambda: fit("cuda"))
    assert (fault["kind"], bits(model)) == ("lost", bits(fit("cpu")))
    assert machine.calls["ncclCommAbort"] == 2


@isolated
def test_memory_of_work_that_outlasts_its_stream_is_not_handed_on():
    machine = plug_in(Card())
    device, streams._CLOSING_DEADLINE = first_device("cuda"), 0.05
    with closing(Stream(device, Traffic(), batched=True)) as late:
        late.zeros(1000, np.uint64)
        machine.card.hanging = True
    machine.card.hanging = False
    with closing(Stream(device, Traffic())) as stream:
        sevens = stream.send(np.full(1000, 7, np.uint64))
        stream.wait()
        device.synchronize()
        assert (stream.fetch(sevens) == 7).all()
    assert not streams._unfinished


@isolated
def test_pooled_memory_makes_room_for_a_result():
    import cupy

    plug_in(Card(8 * MIB))
    rows = blobs(12_000, 8, 4).astype("float32")
    model = gg.KMeans(32, init=rows[:32], max_iter=1, device="cpu").fit(rows[:500])
    on_card = cupy.asarray(rows)
    gg.Dataset(np.ones((170_000, 8), "float32"), device="cuda")
    gc.collect()
    assert isinstance(model.set_params(device="cuda").transform(on_card), cupy.ndarray)
