"""A user's whole script on a `LocalCluster`, from its start to the process's end."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.clusters import environment

pytest.importorskip("distributed")

pytestmark = pytest.mark.host_only

SCRIPT = """
import gc, sys, threading
import psutil
from distributed import Client, LocalCluster

if __name__ == "__main__":
    import gpugnok as gg
    from tests.support.every_model import fitted, table

    X, y, _ = table(3000)
    private = {"host": "127.0.0.1", "processes": True, "dashboard_address": None}
    private["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # for its health checks
    with LocalCluster(n_workers=2, threads_per_worker=1, **private) as cluster:
        with Client(cluster) as client:
            kept = []
            for given in (client, cluster.scheduler_address):
                gg.set_config(cluster=given, on_fault="raise")
                kept.append(gg.Dataset(X, y, device="cpu", replicas=2))
                report = fitted("boosting", kept[-1]).report_.to_dict()
                print(len(report["network"]["worker_bytes"]))
            workers = [psutil.Process(nanny.pid) for nanny in cluster.workers.values()]
    del kept[0]  # one Dataset goes after its cluster, and the other with the interpreter
    gc.collect()
    print(sum(worker.is_running() for worker in workers))
    print(sum(thread.name.startswith("gpugnok-") for thread in threading.enumerate()))
"""


def test_closing_a_cluster_after_a_fit_is_silent_and_leaves_nothing(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    (scratch := tmp_path / "scratch").mkdir()
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = environment({"temporary-directory": scratch, "distributed.admin.tick.limit": "5m"})
    settings |= {"PYTHONPATH": os.pathsep.join(paths), "TMPDIR": str(scratch)}
    done = subprocess.run(
        [sys.executable, script],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode, done.stdout.split(), done.stderr) == (0, ["2", "2", "0", "0"], "")
    assert {path.name for path in scratch.rglob("*") if path.is_file()} <= {
        "global.lock",
        "purge.lock",
    }
