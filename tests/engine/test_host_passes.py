"""How the CPU reads rows that are not row-major, shares out passes, and loads compiled kernels."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import gpugnok as gg
from gpugnok.data.inputs import as_table
from gpugnok.data.tables.host import HostTable
from gpugnok.engine.executors import host as host_executor
from gpugnok.engine.executors import host_reader

pytestmark = pytest.mark.host_only

X = np.random.default_rng(0).standard_normal((20_000, 8), np.float32)


def centres(rows, **settings):
    model = gg.KMeans(5, init=X[:5], max_iter=8, tol=0, device="cpu", **settings)
    return model.fit(rows).cluster_centers_


@pytest.fixture
def converted(monkeypatch):
    """The number of rows in each conversion."""
    counts, read_into = [], HostTable.read_into

    def counting(table, first, rows):
        counts.append(len(rows))
        read_into(table, first, rows)

    monkeypatch.setattr(HostTable, "read_into", counting)
    return counts


def test_a_small_frame_is_converted_once(converted):
    assert np.array_equal(centres(pd.DataFrame(np.asfortranarray(X))), centres(X))
    assert sum(converted) == len(X)


@pytest.mark.parametrize("partitions", [1, 3])
def test_a_larger_table_is_converted_in_pieces(converted, monkeypatch, partitions):
    monkeypatch.setattr(host_executor, "PIECE_BYTES", X[:2048].nbytes)
    monkeypatch.setattr(host_reader, "_MOST_KEPT_BYTES", X.nbytes - 1)
    assert np.array_equal(centres(np.asfortranarray(X), partitions=partitions), centres(X))
    assert sum(converted) == 11 * len(X) and max(converted) == 2048


def test_no_rows_are_kept_where_memory_is_short(converted):
    with gg.config_context(memory_limit=2 * X.nbytes):
        centres(np.asfortranarray(X))
    assert sum(converted) == 11 * len(X)


@pytest.mark.parametrize("order", "CF")
def test_a_frame_is_read_in_place_whatever_its_blocks(order):
    values = np.array(X[:100], order=order)
    frame = pd.DataFrame(values, columns=list("abcdefgh"), copy=False)
    forms = [frame, frame.iloc[::-2, 1::3], frame.assign(z=frame["a"]), frame.astype("Float32")]
    tables = [as_table(form) for form in forms] + [as_table(frame, list("hgfedcba"))]
    expected = [values, values[::-2, 1::3], values[:, [*range(8), 0]], values, values[:, ::-1]]
    for table, wanted in zip(tables, expected, strict=True):
        table.read_into(0, rows := np.empty(wanted.shape, table.dtype))
        assert rows.dtype == np.float32 and np.array_equal(rows, wanted)
    values[0, 0] = 77
    assert tables[0].column(0)[0] == 77 and tables[0].names == tuple("abcdefgh")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("width", [3, 16, 37])
def test_columns_are_turned_exactly_across_their_chunks(dtype, width):
    values = np.random.default_rng(1).standard_normal((3000, width)).astype(dtype)
    values[5::7, 1], values[::11, 2] = np.nan, -0.0
    columns = [np.split(column.copy(), [at % 2 * 100, 1777]) for at, column in enumerate(values.T)]
    for table in (HostTable(columns), HostTable(np.asfortranarray(values))):
        for first, count in ((0, 3000), (13, 2048), (2990, 10)):
            room = np.full((count + 1, width), 9, dtype)
            table.read_into(first, room[:-1])
            assert room[:-1].tobytes() == values[first : first + count].tobytes()
            assert (room[-1] == 9).all()


def test_only_slow_passes_get_threads_and_no_bit_changes(monkeypatch):
    used, share_out = [], host_executor.share_out

    def noting(chunks, work, threads):
        used.append(threads)
        return share_out(chunks, work, threads)

    monkeypatch.setattr(host_executor, "share_out", noting)
    gg.set_config(threads=3)
    monkeypatch.setattr(host_executor, "_LEAST_THREAD_SECONDS", 1e6)
    alone = centres(X)
    assert not used
    monkeypatch.setattr(host_executor, "_LEAST_THREAD_SECONDS", 1e-12)
    assert np.array_equal(centres(X), alone) and set(used) == {3}


def test_cached_cpu_kernels_load_without_numbas_compiler():
    script = (
        "import sys, numpy as np, gpugnok as gg\n"
        "print(gg.PCA(1, device='cpu').fit(np.eye(9, 2)).mean_[0] * 9,"
        " 'numba.np.linalg' in sys.modules)"
    )
    for _ in range(2):  # the first may have to compile
        printed = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert float(printed[0]) == pytest.approx(1) and printed[1] == "False"
