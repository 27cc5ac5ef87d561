"""What the hot kernels ask of memory stays in budget, and the counts behind that are right."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import gpugnok as gg
from gpugnok.algos.tree import quantization
from gpugnok.fixedpoint import Scale
from gpugnok.kernels.emulator.device import EmulatedDevice
from gpugnok.kernels.emulator.requests import RequestTotals, counting
from gpugnok.kernels.kmeans import lloyd as kmeans
from gpugnok.kernels.runtime.kernel import specialise
from gpugnok.kernels.runtime.launching import DevicePass, DeviceRows
from gpugnok.kernels.runtime.stream import Stream, Traffic
from gpugnok.ops.kmeans.lloyd import SUMS_OFFSET
from tests.support.hot_passes import gradient, gram, lloyd, run_emulated, scores

pytestmark = pytest.mark.host_only

PLANTED = Path(__file__).parents[1] / "support" / "planted"
FLOAT = np.dtype("float32")
ROWS = 4096

#: How far a kernel may exceed its least sectors and wavefronts. It leaves room for the end of a
#: block of rows, but not for a conflict in a loop over rows.
SLACK = 1.1


class Budget(NamedTuple):
    """The most for one row. A read of 32 float32 columns is 4 sectors."""

    sectors: float
    wavefronts: float
    global_atomics: float = 0
    shared_atomics: float = 0


# A pass, its width, and its budget.
BUDGETS = {
    "kmeans, k=8": (lloyd(8), 32, Budget(4.5, 9.5, 0.1, 0.5)),
    # Tensor cores take the centres from the L1 cache, not from shared memory: 32 sectors a row.
    "kmeans, k=256": (lloyd(256), 32, Budget(44, 3, 0.99, 17)),
    "gram": (gram(0), 32, Budget(4.1, 8)),
    "gram with a target": (gram(1), 32, Budget(4.2, 8)),
    "gram, 4 columns": (gram(1), 4, Budget(0.7, 1.5)),
    "logistic, 2 classes": (gradient(2), 32, Budget(4.3, 4.5, 0, 0.1)),
    "logistic, 10 classes": (gradient(10), 32, Budget(4.3, 9, 0, 0.5)),
    # The rows, the results, and the coefficients once for each tile of 128 rows.
    "scores, 1 output": (scores(2), 32, Budget(4.8, 6.5)),
    "scores, 10 outputs": (scores(10), 32, Budget(6.2, 7.5)),
}


def excesses(row, budget):
    limits = [
        *budget._asdict().items(),
        ("sectors", SLACK * row.least_sectors),
        ("wavefronts", SLACK * row.least_wavefronts),
    ]
    return {name for name, limit in limits if getattr(row, name) > limit}


def count_pass(build, width, rows):
    with counting() as counts:
        run_emulated(build, rows, width)
    return counts


@pytest.mark.parametrize("name", BUDGETS)
def test_hot_kernels_keep_to_their_budgets(name):
    build, width, budget = BUDGETS[name]
    # The difference between two lengths leaves out what a thread block does only once.
    short, long = (count_pass(build, width, rows) for rows in (ROWS, 2 * ROWS))
    row = RequestTotals(*(np.subtract(long.totals(), short.totals()) / ROWS).tolist())
    assert row.sectors >= width * FLOAT.itemsize / 32
    assert not excesses(row, budget), f"{row}\n{long.table(2 * ROWS)}"


def test_many_clusters_are_summed_with_under_one_global_atomic_a_row():
    """A thread block adds its sums to the device's once a span, so this takes a whole span."""
    rows, stream = 32 * 1024, Stream(EmulatedDevice(0), Traffic())
    generator = np.random.default_rng(0)
    values = stream.send(generator.normal(size=rows * 32).astype(FLOAT))
    labels = stream.send(generator.integers(0, 256, rows, np.int32))
    scale = Scale.for_terms(np.full(33, 16.0), 50_000_000)
    accumulators = stream.zeros(SUMS_OFFSET + 2 * 256 * 33, np.uint64)
    on = DevicePass(stream, DeviceRows(values, None, 0, rows, 32, rows), {}, accumulators)
    with counting() as counts:
        centres = stream.zeros(257 * 32 + 256, FLOAT)
        kmeans._sum_by_label(on, labels, centres, 256, scale, stream.send(scale.factors))
        assert scale.decode(stream.fetch(accumulators)[SUMS_OFFSET:])[:, -1].sum() == rows
    assert 0 < counts.totals("kmeans_sum").global_atomics < rows


@pytest.fixture
def stream():
    return Stream(EmulatedDevice(0), Traffic())


@pytest.mark.parametrize(
    ("flaw", "caught", "report"),
    [
        ("NONE", set(), "row_sums"),
        ("BANK_CONFLICT", {"wavefronts"}, "+31.00 wavefronts in 4-byte loads at row_sums.cu:21"),
        ("SCATTERED_LOAD", {"sectors"}, "+28.00 sectors in 4-byte loads at row_sums.cu:17"),
    ],
)
def test_a_planted_slow_access_is_caught_and_located(stream, flaw, caught, report):
    kernel = specialise(PLANTED / "row_sums.cu", FLOAT, threads=32, shared_bytes=4224, FLAW=flaw)
    values, sums = np.arange(64 * 32, dtype=FLOAT), stream.zeros(64, FLOAT)
    with counting() as counts:
        stream.launch(kernel, 2, stream.send(values), sums)
        np.testing.assert_array_equal(stream.fetch(sums), values.reshape(64, 32).sum(axis=1))
    row = RequestTotals(*np.divide(counts.totals("row_sums"), 64))
    # With no cap on the counts, a flaw can show only against their least.
    assert excesses(row, Budget(np.inf, np.inf)) == caught
    assert report in counts.table(64)


def launch_pattern(stream, access, length, at):
    shape = {"ACCESS": access, "LENGTH": length, "AT": at}
    kernel = specialise(
        PLANTED / "access_pattern.cu", FLOAT, threads=32, shared_bytes=4096, **shape
    )
    stream.launch(kernel, 1, stream.zeros(1024, FLOAT), stream.zeros(1024, np.dtype("uint32")))
    stream.wait()


@pytest.mark.parametrize(
    ("access", "length", "at", "expected"),
    [
        ("GLOBAL_LOAD", 1, "lane+1", {"sectors": 5, "least_sectors": 4}),
        ("GLOBAL_LOAD", 4, "lane*2", {"sectors": 32, "least_sectors": 16}),
        ("SHARED_LOAD", 1, "7", {"wavefronts": 1, "least_wavefronts": 1}),
        ("SHARED_LOAD", 1, "lane*2", {"wavefronts": 2, "least_wavefronts": 1}),
        ("SHARED_LOAD", 2, "lane", {"wavefronts": 2, "least_wavefronts": 2}),
        # Quarters of a warp are served apart, even where they ask for the same bytes.
        ("SHARED_LOAD", 4, "lane%8", {"wavefronts": 4, "least_wavefronts": 4}),
        ("SHARED_LOAD", 4, "lane/2", {"wavefronts": 2, "least_wavefronts": 2}),
        ("SHARED_STORE", 4, "lane%8*8+lane/8", {"wavefronts": 32, "least_wavefronts": 4}),
        ("COPY", 4, "lane", {"sectors": 16, "wavefronts": 4}),
        ("GLOBAL_ATOMIC", 1, "lane/4", {"global_atomics": 32, "global_collisions": 24}),
        ("SHARED_ATOMIC", 1, "lane%2", {"shared_atomics": 32, "shared_collisions": 30}),
    ],
)
def test_one_request_is_counted_as_a_card_serves_it(stream, access, length, at, expected):
    with counting() as counts:
        launch_pattern(stream, access, length, at)
    assert {name: getattr(counts.totals(), name) for name in expected} == expected


def test_only_launches_inside_are_counted(stream):
    with counting() as counts:
        launch_pattern(stream, "COPY", 4, "lane")
    launch_pattern(stream, "COPY", 4, "lane")
    assert len(counts.launches) == 1
    with pytest.raises(LookupError, match="no launch of gram"):
        counts.totals("gram")


def count_tree(estimator, rows, monkeypatch):
    """One tree of depth 6 on 32 columns, with the narrow pairs that a large table gets."""
    monkeypatch.setattr(quantization, "NARROW_ROWS", 0)
    generator = np.random.default_rng(0)
    X = generator.normal(size=(rows, 32)).astype(FLOAT)
    y = X[:, :8] @ np.linspace(1, 0.3, 8) + X[:, 8] * X[:, 9] + generator.normal(size=rows) > 0
    # Few bins keep every node's rows in a list, as on a large table.
    model = estimator(n_estimators=1, max_depth=6, max_bins=4, random_state=0, device="emulated")
    with counting() as counts:
        model.fit(X, y)
    return counts


@pytest.mark.parametrize(
    ("estimator", "atomics"), [(gg.GradientBoostingClassifier, 2), (gg.RandomForestClassifier, 1)]
)
def test_trees_keep_to_their_budgets(estimator, atomics, monkeypatch):
    short, long = (count_tree(estimator, rows, monkeypatch) for rows in (ROWS, 2 * ROWS))
    histograms, routing = (
        RequestTotals(*(np.subtract(long.totals(name), short.totals(name)) / ROWS).tolist())
        for name in ("build_histograms", "route_rows")
    )
    report = f"{histograms}\n{routing}\n{long.table(2 * ROWS)}"
    # The root takes every row, and later levels those that were listed, with an atomic each.
    assert 1 < routing.shared_atomics <= 5 / 2, report
    cells = 32 * (1 + routing.shared_atomics)
    # A count carries once in 256 additions, and so may a narrow hessian.
    assert cells / 2 < histograms.shared_atomics <= (atomics + 2 / 256) * cells, report
    assert histograms.wavefronts <= (SLACK if atomics == 2 else 2) * histograms.least_wavefronts
    assert histograms.global_atomics < 1, report
    if estimator is gg.GradientBoostingClassifier:  # a forest's pass also copies small nodes' rows
        assert 32 * routing.sectors / 5 <= 16, report
