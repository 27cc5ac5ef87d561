"""An epoch's gradient against finite differences, and the rows that its steps take."""

from itertools import pairwise

import numba
import numpy as np
import pytest
from scipy.special import expit, logsumexp

from gpugnok.algos.mlp.training import random_start
from gpugnok.arrays import BLOCK_ROWS
from gpugnok.data.tables.host import HostTable
from gpugnok.doctor.checks.mlp import compare
from gpugnok.doctor.parity import Shape
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.placement import Placement
from gpugnok.fallback.mlp import batching
from gpugnok.kernels.mlp.network import fused_kernel
from gpugnok.ops.base import Known
from gpugnok.ops.mlp.batching import MiniBatches, ValidationSplit
from gpugnok.ops.mlp.network import Adam, Epoch, Network, NetworkLoss, first_state
from tests.support.mlp_samples import through_blas

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "logistic": expit,
    "identity": lambda x: x,
}


def one_epoch(device, values, targets, weights, network, loss, start, adam, alpha=0.0, **order):
    placement = Placement.plan(HostTable(values), weights, order.pop("partitions", 1), device)
    order = {"steps": 1, "key": 1, "holdout": ValidationSplit(), **order}
    weight = float(len(values))
    with Partitions(placement.with_targets(HostTable(targets))) as rows:
        batches = MiniBatches(rows.cuts, row_bytes=values[0].nbytes, **order)
        epoch = Epoch(network, values.dtype, loss, batches, adam, 0, weight, alpha, 4.0)
        return rows.chain(epoch, rows.apply(Known(first_state(start)))).fetch()


def plain_loss(network, parameters, values, targets, weights, loss, alpha):
    layers = network.layers(parameters)
    for at, layer in enumerate(layers):
        values = (ACTIVATIONS[network.activation](values) if at else values) @ layer[:-1] + layer[
            -1
        ]
    if loss.classes:
        labels = targets[:, 0].astype(int)
        scores = np.column_stack([0 * values, values]) if loss.classes == 2 else values
        each = loss.terms[labels] * (logsumexp(scores, 1) - scores[np.arange(len(labels)), labels])
    else:
        shift, factors = loss.terms.reshape(2, -1)
        each = np.square(values - (targets - shift) * factors).sum(1) / 2
    penalty = alpha / 2 * sum(np.square(layer[:-1]).sum() for layer in layers)
    return (weights @ each + penalty) / len(values)


@pytest.mark.parametrize("path", ["cpu_kernel", "fused", "blas"])
@pytest.mark.parametrize(
    ("sizes", "activation", "classes"),
    [
        ((5, 7, 6, 3), "relu", 3),
        ((3, 17, 1, 4, 1), "tanh", 2),
        ((1, 9, 2), "logistic", 0),
        ((4, 3, 1), "identity", 0),
        ((9, 5), "relu", 5),
    ],
    ids=str,
)
def test_gradients_match_finite_differences(
    sizes, activation, classes, path, accelerator, monkeypatch
):
    if path == "blas":
        through_blas(monkeypatch)
    generator, network, count = np.random.default_rng(1), Network(sizes, activation), 131
    values, weights = generator.normal(size=(count, sizes[0])), np.arange(count) % 4 / 2
    targets = generator.normal(size=(count, sizes[-1]))
    targets = generator.integers(classes, size=(count, 1)).astype(float) if classes else targets
    loss = NetworkLoss(classes, generator.uniform(0.5, 2, classes or 2 * sizes[-1]))
    start, problem = random_start(network, 0), (values, targets, weights)

    # With no momentum, and both the rate and ε at 1, Adam moves by g / (|g| + 1).
    device = "cpu" if path == "cpu_kernel" else accelerator
    trained = one_epoch(device, *problem, network, loss, start, Adam(1.0, 0.0, 0.0, 1.0), 3.0)
    move = start - trained.parameters

    def at(parameters, alpha=3.0):
        return plain_loss(network, parameters, *problem, loss, alpha)

    expected = [(at(start + h) - at(start - h)) / 2e-6 for h in 1e-6 * np.eye(network.size)]
    # A difference of losses near 1 is good to 1e-16 / 1e-6.
    np.testing.assert_allclose(move / (1 - np.abs(move)), expected, atol=3e-9, rtol=0)
    total = weights @ loss.terms[targets[:, 0].astype(int)] if classes else weights.sum()
    assert trained.loss == pytest.approx(at(start, 0) * count / total, rel=1e-9)


@pytest.mark.parametrize(
    ("shape", "hidden", "activation", "fused"),
    [
        (Shape(1100, 32, 2, "float32", False), (64, 64), "relu", True),
        (Shape(131, 33, 26, "float32", True), (31, 1, 33), "logistic", True),
        (Shape(67, 7, 0, "float32", True), (129, 131), "tanh", False),
    ],
    ids=str,
)
def test_kernels_agree_with_their_cpu_kernels(shape, hidden, activation, fused, accelerator):
    network = Network((shape.width, *hidden, 1), activation)
    assert bool(fused_kernel("mlp_gradient", network, np.dtype(shape.dtype), False)) == fused
    assert [v for v in compare(accelerator, shape, hidden, activation) if v[1]] == []


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr("gpugnok.ops.mlp.batching._WINDOW_BYTES", 1)
    monkeypatch.setattr("gpugnok.ops.mlp.batching._LEAST_WINDOW_BLOCKS", 2)


@pytest.mark.parametrize("path", ["cpu_kernel", "fused", "blas"])
@pytest.mark.parametrize(("partitions", "steps", "held"), [(1, 1, 0), (1, 7, 0), (3, 5, 999)])
def test_an_epoch_takes_every_row_once_but_those_held_out(
    partitions, steps, held, path, accelerator, small_windows, monkeypatch
):
    """The outputs stay 0, so the loss is the mean of the rows' own, and each has another."""
    if path == "blas":
        through_blas(monkeypatch)
        monkeypatch.setattr("gpugnok.kernels.mlp.wide_layers._MOST_SLICE_ROWS", 300)
    count, network = 5 * BLOCK_ROWS + 77, Network((1, 9, 2), "logistic")
    targets, holdout = (
        np.random.default_rng(0).normal(size=(count, 2)),
        ValidationSplit(count, 5, held),
    )
    trained = one_epoch(
        "cpu" if path == "cpu_kernel" else accelerator,
        *(np.zeros((count, 1)), targets, None, network, NetworkLoss(0, np.array([0.0, 0, 1, 1]))),
        *(np.zeros(network.size), Adam(0.0, 0.0, 0.0, 1.0)),
        partitions=partitions,
        steps=steps,
        holdout=holdout,
    )
    kept = ~batching.held_rows(0, count, *holdout)
    assert kept.sum() == count - held
    assert trained.loss == pytest.approx(np.square(targets[kept]).sum(1).mean() / 2, rel=1e-9)


@pytest.mark.host_only
def test_every_window_of_a_long_table_spans_each_partition():
    """Or a step on sorted rows would see few classes."""
    cuts = (0, 3000 * BLOCK_ROWS, 4000 * BLOCK_ROWS + 5)
    windows = list(MiniBatches(cuts, 20_000, 128, 1, ValidationSplit()).windows(0, cuts[-1]))
    assert len(windows) == 8 and [s for w in windows for s in w.steps] == list(range(20_000))
    for window in windows:
        counts = np.bincount(window.blocks // 500)[:8]
        assert counts.min() >= 59 and counts.max() <= 66
    again = next(MiniBatches(cuts, 20_000, 128, 2, ValidationSplit()).windows(0, cuts[-1]))
    assert len(np.intersect1d(again.blocks, windows[0].blocks)) < len(again.blocks) / 4


@numba.njit
def moved(place, count, key):
    return batching.permute(place, count, batching.bits_for(count), key)


@pytest.mark.host_only
@pytest.mark.parametrize("count", [1, 2, 3, 1000, 1025, 4096])
def test_the_shuffle_is_a_permutation_that_scatters_neighbours(count):
    orders = [[moved(place, count, key) for place in range(count)] for key in (0, 1, 3)]
    assert all(sorted(order) == orders[0] == list(range(count)) for order in orders)
    if count >= 1000:
        # Between independent orders a correlation has a deviation of 0.03 at most.
        pairs = [*pairwise(orders), (orders[1][1:], orders[1][:-1])]
        assert all(abs(np.corrcoef(*pair)[0, 1]) < 0.12 for pair in pairs)
