"""Parquet sets that are several times `memory_limit`, on the host and on the device alike."""

import gc
import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpugnok as gg
from tests.support.every_model import WIDTH, bits, fitted, labels_for, partitions, table

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

FEATURES = [f"x{at}" for at in range(WIDTH)]


def write(folder, X, y, rows_a_file):
    folder.mkdir()
    whole = pa.table({**dict(zip(FEATURES, X.T, strict=True)), "y": y})
    for top in range(0, len(X), rows_a_file):
        part = whole[top : top + rows_a_file]
        pq.write_table(part, folder / f"{top:09}.parquet", use_dictionary=False, compression=None)
    return folder


@pytest.mark.parametrize("name", ["kmeans", "logistic", "boosting"])
def test_four_times_the_limit_gives_the_same_bits(name, device, tmp_path):
    X, y, _ = table(30_000)
    files = write(tmp_path / "rows", X, labels_for(name, y), 7000)
    (spool := tmp_path / "spool").mkdir()
    gc.collect()  # the limit counts what earlier tests left on the devices
    with gg.config_context(memory_limit=X.nbytes // 4, temp_directory=spool):
        model = fitted(name, gg.Dataset(gg.read(files), label="y", device=device))
    assert partitions(model, "streamed") == [device != "cpu"]
    assert list(spool.iterdir()) == []
    assert bits(model) == bits(fitted(name, X, y, device=device))


PEAKS = """
import json, re, sys
from pathlib import Path
import gpugnok as gg

def peak(model, folder):
    Path("/proc/self/clear_refs").write_text("5")
    model.fit(gg.Dataset(gg.read(folder), label="y", device="cpu"))
    return 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

gg.set_config(memory_limit=1 << 20, threads=1)
models = gg.KMeans(3, max_iter=2, random_state=0), gg.LogisticRegression()
for model in models:
    peak(model, sys.argv[1])  # loading and compiling
print(json.dumps([[peak(model, folder) for model in models] for folder in sys.argv[1:]]))
"""


@pytest.mark.host_only
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="only Linux resets a peak")
def test_peak_memory_stays_flat_at_ten_times_the_rows(tmp_path):
    X, y, _ = table(4_000_000)
    folders = [write(tmp_path / str(n), X[:n], y[:n] > 0, 100_000) for n in (400_000, len(X))]
    command = [sys.executable, "-c", PEAKS, *folders]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    for small, large in zip(*json.loads(done.stdout), strict=True):
        # The whole process's. Even one float32 for each added row would be twice this.
        assert large - small < 2 * 0.9 * len(X), done.stdout
