"""A wheel holds all that the package needs, the kernels' sources included."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("duckdb")
pytest.importorskip("build")

CHECKOUT = Path(__file__).parents[2]
SCRIPT = """
CREATE TABLE weekly_traffic_features AS
  SELECT 100.0 * (range % 8) AS f0, 1.0 * (range % 8 // 4) AS f1, 1.0 * (range % 2) AS f2,
         1.0 * (range % 4 // 2) AS f3
  FROM range(8192);
CREATE OR REPLACE MODEL traffic_clusters(DOUBLE, DOUBLE, DOUBLE, DOUBLE)
  RETURNS INT
  TYPE 'kmeans'
  OPTIONS (k = 8, max_iters = 100, partitions = 4)
  AS SELECT f0, f1, f2, f3 FROM weekly_traffic_features;
SELECT count(*) AS size FROM weekly_traffic_features GROUP BY traffic_clusters(f0, f1, f2, f3);
"""
# Runs the installed command, then says where each of the package's modules came from.
LAUNCHER = """
import atexit, json, runpy, sys
atexit.register(lambda: print(json.dumps(
    [module.__file__ for name, module in sys.modules.items() if name.split(".")[0] == "gpugnok"]
)))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def python(*arguments, **where):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **where)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_an_installed_wheel_runs_the_statement(tmp_path):
    # Built from a copy, since a build leaves files beside its sources.
    sources, site = tmp_path / "sources", tmp_path / "site"
    no_caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(CHECKOUT / "gpugnok", sources / "gpugnok", ignore=no_caches)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, sources)
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, sources)
    shutil.rmtree(sources)
    (wheel,) = tmp_path.glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    assert list(site.glob("*.dist-info/licenses/LICENSE"))

    where = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    command = ["-c", LAUNCHER, site / "bin" / "gpugnok", "sql", "--format", "json", "-c", SCRIPT]
    for device, devices in [("cpu", "cpu"), ("emulated:2", "emulated:0, emulated:1")]:
        printed = python(*command, "--device", device, **where)
        run, *clusters, modules = map(json.loads, printed.splitlines())
        assert run["devices"] == devices
        assert clusters == [{"size": 1024}] * 8
        assert modules and all(Path(module).is_relative_to(site) for module in modules)
