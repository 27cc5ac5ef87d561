"""Tensor cores never change a label: the rows in doubt go to the float32 kernel."""

import numpy as np
import pytest

from gpugnok.doctor.parity import place, run_ops
from gpugnok.kernels.kmeans import screening
from gpugnok.kernels.runtime.stream import Stream
from gpugnok.ops.kmeans import lloyd as ops

FLOAT = np.dtype("float32")


def gaussian(generator, n, width, k):
    return generator.normal(size=(n, width)), generator.normal(size=(k, width))


def borders(generator, n, width, k):
    """Rows between two centres, from exactly half-way to clearly on one side."""
    centres = generator.normal(size=(k, width))
    first, second = centres[generator.integers(0, k, (2, n))]
    share = 0.5 + generator.choice([-1, 1], (n, 1)) * 10.0 ** generator.uniform(-9, -2, (n, 1))
    return share * first + (1 - share) * second, centres


def one_hot(generator, n, width, k):
    """Exact ties, and repeated centres."""
    rows = np.eye(width)[generator.integers(0, width, (2, n))].sum(axis=0)
    return rows, rows[:k]


def skewed(generator, n, width, k):
    rows = generator.lognormal(0, 2, (n, width)) * 10.0 ** generator.integers(-3, 4, width)
    rows[0] = 1e12
    return rows, rows[:k]


def scaled(factor):
    return lambda *shape: tuple(factor * part for part in gaussian(*shape))


def labels_on(device, rows, centres):
    nearest = ops.Nearest(ops.Centres.of(centres, FLOAT))
    ((_, labels, _),) = run_ops([nearest], place(rows.astype(FLOAT), None, 2, device))
    return labels


@pytest.mark.parametrize(
    ("make", "width", "k"),
    [
        (gaussian, 32, 257),
        (borders, 32, 257),
        (borders, 9, 33),
        (borders, 130, 70),
        (one_hot, 32, 64),
        (skewed, 32, 64),
        pytest.param(scaled(1e-20), 32, 64, id="tiny"),
        pytest.param(scaled(1e17), 32, 64, id="huge"),
    ],
)
def test_labels_are_the_cpus(make, width, k, accelerator):
    n = 700 if accelerator == "emulated" else 300_000
    rows, centres = make(np.random.default_rng(width), n, width, k)
    assert screening.screens(ops.Centres.of(centres, FLOAT))
    found, expected = (labels_on(device, rows, centres) for device in (accelerator, "cpu"))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.host_only
def test_few_rows_need_the_recheck_even_beside_an_outlier(monkeypatch):
    rows, centres = gaussian(np.random.default_rng(0), 700, 32, 64)
    centres[0] = 1e9
    undecided, launch = [], Stream.launch

    def spy(stream, kernel, blocks, *arguments):
        if kernel.name == "kmeans_recheck":
            undecided.append(np.mean(stream.fetch(arguments[-1]) < 0))
        launch(stream, kernel, blocks, *arguments)

    monkeypatch.setattr(Stream, "launch", spy)
    labels_on("emulated", rows, centres)
    assert len(undecided) == 1 and undecided[0] < 0.02
