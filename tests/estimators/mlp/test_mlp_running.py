"""Multi-layer perceptrons on devices: the same bits, counted budgets, and faults."""

import threading
import tracemalloc

import numpy as np
import pytest

import gpugnok as gg
from gpugnok.engine.progress import Callback, with_callback
from gpugnok.ops.mlp.network import Adam
from tests.support.mlp_samples import (
    CLASSES,
    UNFINISHED,
    X,
    assert_close,
    bits,
    classifier,
    through_blas,
)
from tests.support.samples import from_device, on_device, traffic

pytestmark = UNFINISHED


@pytest.fixture(params=["fused", "blas"])
def path(request, monkeypatch):
    if request.param == "blas":
        through_blas(monkeypatch)
    return request.param


def test_the_same_seed_and_partitions_give_the_same_bits_on_any_devices(path):
    """Of nine partitions, five have no rows."""
    model = classifier(early_stopping=True, batch_size=700)
    one, three, nine = (
        bits(model.set_params(device=f"emulated:{devices}", partitions=partitions).fit(X, CLASSES))
        for devices, partitions in [(1, 4), (3, 4), (2, 9)]
    )
    assert one == three == nine
    assert one != bits(model.set_params(random_state=1).fit(X, CLASSES))


def test_a_device_repeats_itself_and_agrees_with_the_cpu(path, accelerator):
    settings = {"early_stopping": True, "batch_size": 700, "partitions": 3}
    first, second = (classifier(**settings, device=accelerator).fit(X, CLASSES) for _ in range(2))
    assert bits(first) == bits(second)
    # Sums are rounded to 2⁻³⁸, and Adam divides by gradients as small as 1e-4.
    assert_close(first, classifier(**settings).fit(X, CLASSES), 1e-7)


@pytest.mark.host_only
def test_threads_do_not_change_the_bits():
    """The network is large enough for both its gradient and its update to be shared out."""
    found = []
    for threads in (1, 2, 3):
        gg.set_config(threads=threads)
        model = classifier((500, 450), batch_size=400, partitions=2, max_iter=1)
        found.append(bits(model.fit(X[:1200].astype(np.float32), CLASSES[:1200])))
    assert found[0] == found[1] == found[2]


def test_partitions_with_no_rows_change_nothing(device):
    one, five = (classifier(partitions=n, device=device) for n in (1, 5))
    assert bits(one.fit(X[:900], CLASSES[:900])) == bits(five.fit(X[:900], CLASSES[:900]))


def test_rows_on_a_device_give_the_same_bits_and_results_there(accelerator):
    rows, y = X[:900], CLASSES[:900]
    there = on_device(rows, accelerator)
    model = classifier(device="auto").fit(there, on_device(y, accelerator))
    assert bits(model) == bits(classifier(device=accelerator).fit(rows, y))
    for method in (model.set_params(device=accelerator).predict, model.predict_proba):
        np.testing.assert_array_equal(from_device(method(there)), method(rows))


def an_epoch_adds(rows, device, partitions, batch_size, **settings):
    placed = gg.Dataset(X[:rows], CLASSES[:rows], device=device, partitions=partitions)
    fits = [
        classifier(max_iter=n, batch_size=batch_size, **settings).fit(placed) for n in (1, 1, 2)
    ]
    return {name: count - traffic(fits[1])[name] for name, count in traffic(fits[2]).items()}


@pytest.mark.parametrize("partitions", [1, 3])
def test_a_step_on_one_device_is_two_launches_and_an_epoch_one_wait(partitions, accelerator):
    device = "cuda:0" if accelerator == "cuda" else "emulated:1"
    few, many = (an_epoch_adds(rows, device, partitions, 300) for rows in (2100, 3300))
    assert (few["launches"], many["launches"]) == (2 * 7, 2 * 11)
    assert (many["passes"], many["syncs"], many["allreduce_bytes"]) == (1, 1, 0)
    # The weights and their two moments come back. Only the order of the blocks goes out.
    assert few["bytes_from_device"] == many["bytes_from_device"] < 3 * 8 * 111 + 100
    assert many["bytes_to_device"] < 500
    assert an_epoch_adds(3300, device, partitions, 300, early_stopping=True)["syncs"] == 2


def test_a_step_on_several_devices_is_three_launches_each_and_one_all_reduce():
    added = an_epoch_adds(3300, "emulated:2", 2, 300)
    assert added["launches"] <= 3 * 2 * 11 and added["syncs"] <= 2 * 2
    assert added["allreduce_bytes"] == 11 * 2 * 8 * (1 + 2 * (111 + 2))


@pytest.mark.host_only
def test_shuffling_never_copies_the_table():
    rows, y = np.tile(X.astype(np.float32), (20, 8)), np.tile(CLASSES, 20)
    model = classifier(max_iter=1).fit(rows[:99], y[:99])
    tracemalloc.start()
    try:
        model.fit(rows, y)
        assert tracemalloc.get_traced_memory()[1] < rows.nbytes / 4
    finally:
        tracemalloc.stop()


def test_a_cancelled_fit_stops_within_a_step(device, monkeypatch):
    cancel, steps, rate = threading.Event(), [], Adam.rate

    def cancelling(adam, done):
        steps.append(done)
        if done == 2:
            cancel.set()
        return rate(adam, done)

    monkeypatch.setattr(Adam, "rate", cancelling)
    with with_callback(Callback(lambda _: None, cancel)), pytest.raises(gg.TrainingCancelled):
        classifier(device=device).fit(X, CLASSES)
    assert steps == [0, 1, 2]


def with_fault(kind, after, call):
    with (
        gg.config_context(on_fault="fallback"),
        gg.testing.inject_fault(kind, after),
        pytest.warns(gg.FallbackWarning) as caught,
    ):
        result = call()
    assert [warning.category for warning in caught].count(gg.FallbackWarning) == 1
    return result


@pytest.mark.parametrize(
    ("kind", "several", "own_rows"),
    [("oom", False, False), ("lost", True, False), ("lost", False, True)],
)
def test_a_fault_at_any_launch_changes_only_rounding(kind, several, own_rows, path, accelerator):
    rows, y, device = X[:1100], CLASSES[:1100], "emulated:2" if several else accelerator
    given = {"X_val": X[-50:], "y_val": CLASSES[-50:]} if own_rows else {}

    def fit():
        model = classifier(early_stopping=True, batch_size=600, partitions=2, device=device)
        return model.fit(rows, y, **given)

    expected = fit()
    launches, epochs = traffic(expected)["launches"], set()
    # A step through BLAS has many launches, and their number is prime to seven.
    for after in {*range(0, launches, 7 if path == "blas" else 1), launches - 1}:
        model = with_fault(kind, after, fit)
        (fault,) = model.report_.to_dict()["faults"]
        assert fault["kind"] == kind
        assert_close(model, expected, 1e-7)
        epochs.add(fault["iteration"])
    assert epochs == {0, 1}
    with gg.testing.inject_fault(kind, launches):
        assert not fit().report_.to_dict()["faults"]
    for after in range(2):
        found = with_fault(kind, after, lambda: expected.predict_proba(rows))
        np.testing.assert_allclose(found, expected.predict_proba(rows), atol=1e-14)


def test_the_cpu_takes_over_from_the_last_epoch(accelerator, monkeypatch):
    model, steps, rate = classifier(max_iter=4, batch_size=300, device=accelerator), [], Adam.rate
    launches = traffic(model.fit(X[:900], CLASSES[:900]))["launches"]
    monkeypatch.setattr(Adam, "rate", lambda adam, done: steps.append(done) or rate(adam, done))
    with_fault("oom", launches - 1, lambda: model.fit(X[:900], CLASSES[:900]))
    assert steps == [*range(12), 9, 10, 11]
