"""The connector: 2 GB of Parquet, in many files, into one matrix."""

import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import gpugnok as gg
from bench.rows import Rows
from bench.setting import Setting, require
from bench.spec import CPU, Answer, Call, Case, Contender, Target, Workload
from gpugnok.arrays import Array, ceil_div
from gpugnok.fallback.runtime.pool import share_out

_ROWS, _WIDTH, _FILES = 16_000_000, 32, 64
_PANDAS = "pandas"


def _write(rows: Rows, folder: Path) -> None:
    """With Arrow's defaults, as pandas writes. The rows are never in memory whole."""
    step = ceil_div(rows.count, _FILES)

    def write(tops: Iterator[int]) -> None:
        for top in tops:
            values = np.empty((min(step, rows.count - top), rows.width), np.float32)
            rows.fill(values, np.random.default_rng([1, top]))
            table = pa.table({f"x{at}": column for at, column in enumerate(values.T)})
            pq.write_table(table, folder / f"{top:09}.parquet")

    share_out(range(0, rows.count, step), write, rows.setting.threads)


def _answer(matrix: Array) -> Answer:
    """Sums of the values' bits, by row and by column, so a value out of place shows."""
    words = matrix.view(np.uint32)
    return Answer({"rows": words.sum(1, np.uint32), "columns": words.sum(0, np.uint32)})


def _cases(setting: Setting) -> Iterator[Case]:
    rows = Rows(setting, setting.rows(_ROWS), _WIDTH)
    with tempfile.TemporaryDirectory(prefix="gpugnok-bench-") as folder:
        write = cache(lambda: _write(rows, Path(folder)))

        def ours() -> Call:
            write()
            return lambda: gg.read(folder).to_numpy()

        def peer() -> Call:
            pandas = require("pandas")
            write()
            return lambda: pandas.read_parquet(folder).to_numpy()

        contenders = [
            Contender(CPU, "ours", "host", ours),
            Contender(_PANDAS, "peer", "host", peer),
        ]
        title, exact = f"{_FILES} Parquet files to NumPy", {"rows": 0.0, "columns": 0.0}
        yield Case("parquet", title, rows, contenders, _answer, exact)


WORKLOAD = Workload(
    _cases,
    [Target("Parquet to NumPy, × pandas", "≥", 1.5, lambda r: r.speedup("parquet", CPU, _PANDAS))],
)
