"""Offsets past 2³¹ cells. The tables are zeros that the system never really allocates."""

import numpy as np
import pytest

import gpugnok as gg
from gpugnok.algos.tree.binning import Binning
from gpugnok.algos.tree.grower import EVERY_ROW, Grower
from gpugnok.data.encoding.schema import Encoding
from gpugnok.data.inputs import as_table
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.placement import Placement
from gpugnok.fixedpoint import Scale
from gpugnok.kernels.emulator import device as emulator
from gpugnok.kernels.emulator import execution
from gpugnok.kernels.runtime.device import Buffer
from gpugnok.kernels.runtime.stream import Stream, Traffic
from gpugnok.ops.base import Known
from gpugnok.ops.common.columns import ColumnRanges, ColumnSpread, Ranges
from gpugnok.ops.common.metrics import ClassTallies
from gpugnok.ops.common.sampling import TakeRows
from gpugnok.ops.kmeans import lloyd as kmeans
from gpugnok.ops.mlp.batching import MiniBatches, ValidationSplit
from gpugnok.ops.mlp.network import Adam, Epoch, Network, NetworkLoss, first_state
from gpugnok.ops.tree import gradients
from gpugnok.ops.tree.binning import BINS
from gpugnok.ops.tree.ensemble import LEAF_RULE, AddTrees, ScaleSums, Trees
from gpugnok.ops.tree.growth import COUNT, GRADIENT, HESSIAN, Growth, SplitParameters
from tests.support.mlp_samples import through_blas

FLOAT = np.dtype("float32")


def huge_table(width):
    """Zeros, then from cell 2³¹ on, 32 rows of fives."""
    try:
        values = np.zeros((2**31 // width + 32, width), FLOAT)
    except MemoryError:
        pytest.skip("this system will not reserve 8 GiB of address space")
    values[-32:] = 5
    return values


def test_a_whole_fit(device):
    if device == "emulated":
        pytest.skip("it would take minutes; the tests below give the emulator the table's end")
    values = huge_table(64)
    start = np.outer([1, 4], np.ones(values.shape[1]))
    model = gg.KMeans(2, init=start, max_iter=1, device=device).fit(values)
    np.testing.assert_array_equal(model.cluster_centers_, np.outer([0, 5], start[0]))
    assert np.flatnonzero(model.labels_).tolist() == list(range(len(values) - 32, len(values)))


@pytest.mark.host_only
def test_converting_columns_reaches_the_end():
    rows = np.empty((2, 64), FLOAT)
    table = as_table(huge_table(64)).encoded(Encoding.identity(64, FLOAT))
    table.read_into(table.count - 33, rows)
    np.testing.assert_array_equal(rows, np.outer([0, 5], np.ones(64)))


@pytest.fixture
def last_block_only(monkeypatch):
    """An emulated device with a thread block for every piece of work, which runs only the last 16.

    That many thread blocks of kmeans_sum share the last rows of a table of 512 columns.
    """
    card, execute = emulator.EmulatedDevice(0), execution.execute
    monkeypatch.setattr(emulator, "CAPACITY_BYTES", 1 << 40)
    monkeypatch.setattr(emulator, "_devices", [card])
    monkeypatch.setattr(emulator, "device_holding", lambda address: card)
    monkeypatch.setattr(card, "resident_blocks", lambda kernel: 2**29)
    monkeypatch.setattr(
        execution, "execute", lambda k, blocks, *a: execute(k, blocks, *a, max(blocks - 16, 0))
    )

    def allocate(nbytes):
        memory = np.zeros(nbytes, np.uint8)
        return memory.ctypes.data, memory

    monkeypatch.setattr(card, "_allocate", allocate)
    return card


def as_device_array(card, values):
    buffer = Buffer(card, values.ctypes.data, values.size, values.dtype, values)
    return card.export(buffer, values.shape)


@pytest.mark.host_only
@pytest.mark.parametrize("width", [32, 512])  # the one-pass kernel, and the two general ones
def test_kernels_reach_the_end(last_block_only, width):
    values = huge_table(width)
    n, table = len(values), as_table(as_device_array(last_block_only, values))
    centres = kmeans.Centres.of(np.outer([0, 4], np.ones(width)), FLOAT)
    ranges = Ranges(np.zeros(width), np.full(width, 5.0), np.ones(width, bool))
    with Partitions(Placement.plan(table, None, 1, "auto")) as rows:
        assert (rows.reduce(ColumnRanges(width)).fetch().high == 5).all()
        spread = rows.reduce(ColumnSpread.within(ranges, n, 1)).fetch()
        np.testing.assert_allclose(spread.mean * spread.weight, 32 * 5)
        scale = Scale.for_terms(np.full(width + 1, 5), n)
        sums = rows.reduce(kmeans.AssignAndSum(centres, scale)).fetch()
        assert (sums.weights[1], *sums.residuals[1]) == (32,) * (width + 1)
        assert rows.reduce(kmeans.Nearest(centres)).fetch() == 32 * width
        assert (rows.reduce(TakeRows(np.array([n - 1]), width)).fetch().values == 5).all()


@pytest.mark.host_only
def test_packing_and_distances_write_to_the_end(last_block_only):
    def last_value(buffer):
        stream = Stream(last_block_only, Traffic())
        last_block_only.synchronize()
        return stream.fetch(buffer.part(buffer.size - 1, buffer.size))[0]

    values = huge_table(64)
    shifted = as_device_array(last_block_only, values.reshape(-1)[1:-63].reshape(-1, 64))
    stream = Stream(last_block_only, Traffic())
    assert last_value(as_table(shifted).at_home(stream)) == 5

    column = np.full((2**21 + 32, 1), 3, FLOAT)
    op = kmeans.Distances(kmeans.Centres.of(np.arange(1024.0)[:, None], FLOAT))
    with Partitions(
        Placement.plan(as_table(as_device_array(last_block_only, column)), None, 1, "auto")
    ) as rows:
        rows.map(op)
        assert last_value(rows.deliver(op.output).buffer) == 1020


@pytest.mark.host_only
def test_the_trees_kernels_reach_the_end(last_block_only):
    """The rows, their bins and their sums all pass 2³¹ cells. A stump parts the fives, which are of
    the last class, from the zeros."""
    values, width, last = huge_table(64), 64, 63
    labels, cuts = np.zeros((len(values), 1), FLOAT), np.full((width, BINS), np.inf)
    labels[-32:], cuts[:, 0] = last, 2.5
    nodes = np.array([[last, 2, 1, 0], [0, LEAF_RULE, 1, 0], [0, LEAF_RULE, 2, 1]], np.int32)
    leaves = np.zeros((2, width), FLOAT)
    leaves[1, last] = np.log(last)  # which gives that class a chance of a half
    starts, depths = np.array([[0, 0], [3, 2]]), np.array([1], np.int32)
    stump = Trees(nodes, Trees.none().masks, leaves, starts, depths)
    binning = Binning(cuts, np.zeros(width, bool), np.arange(width))
    table, targets = (as_table(as_device_array(last_block_only, own)) for own in (values, labels))

    with Partitions(Placement.plan(table, None, 1, "auto").with_targets(targets)) as rows:

        def of_the_fives(objective, output, classes):
            units = gradients.Quantization(1024.0, 1024.0, 2.0**20, 2.0**20)
            rows.reduce(gradients.ComputeGradients(objective, None, units)).fetch()
            growth = Growth(layout, rows.count, *objective.pairs.shape, classes, EVERY_ROW)
            grower = Grower(binning, growth, SplitParameters(2, 2, 1, width, False), 0)
            grown = grower.grow(rows, grower.seeds(0, [output]), grower.parameters).fetch()
            return grown.nodes["sums"][grown.extents["first_node"][0] + 2]

        layout = binning.apply_for_training(rows, None)
        rows.map(AddTrees(stump, width, width, fresh=True))
        rows.map(scaling := ScaleSums(np.zeros(width)))
        assert rows.reduce(ClassTallies(scaling.output, True, 1.0)).fetch().right[last] == 32

        softmax = gradients.TreeObjective(gradients.LossKind.SOFTMAX, np.zeros(width))
        loss = rows.reduce(gradients.ComputeGradients(softmax)).fetch().loss
        assert np.log(2) < loss < np.log(width)
        assert of_the_fives(softmax, last, 0).tolist() == [32, 32 * 256, 32 * 512]
        classes = gradients.TreeObjective(gradients.LossKind.CLASSES, np.zeros(width))
        found = of_the_fives(classes, 0, width)
        assert found[[COUNT, HESSIAN, GRADIENT + last]].tolist() == [32, 32 * 1024, 32 * 1024]


class LastStep(MiniBatches):
    def windows(self, first_row, count):
        *_, last = super().windows(first_row, count)
        yield last._replace(steps=last.steps[-1:])


@pytest.mark.host_only
@pytest.mark.parametrize("path", ["cpu_kernel", "fused", "blas"])
def test_a_networks_step_reaches_the_end(last_block_only, path, monkeypatch):
    if path == "blas":
        through_blas(monkeypatch)
    values, network = huge_table(256), Network((256, 1), "relu")
    table = as_table(values if path == "cpu_kernel" else as_device_array(last_block_only, values))
    placement = Placement.plan(table, None, 1, "cpu" if path == "cpu_kernel" else "auto")
    with Partitions(placement.with_targets(as_table(np.zeros((table.count, 1), FLOAT)))) as rows:
        batches = LastStep(rows.cuts, rows.count // 32, values[0].nbytes, None, ValidationSplit())
        loss, adam = NetworkLoss(0, np.array([0.0, 1.0])), Adam(1.0, 0.0, 0.0, 1.0)
        start = rows.apply(Known(first_state(np.full(network.size, 1 / 256, FLOAT))))
        epoch = Epoch(network, FLOAT, loss, batches, adam, 0, 32.0, 0.0, 5.0)
        assert rows.chain(epoch, start).fetch().loss == pytest.approx((5 + 1 / 256) ** 2 / 2)
