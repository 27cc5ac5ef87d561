"""The hardware and the libraries behind a run's figures."""

import os
import platform
import re
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_info

import gpugnok as gg
from bench.setting import Setting
from gpugnok.kernels.runtime import nvml

# Several come under names that end in a CUDA version or a kind of build.
_LIBRARIES = re.compile(
    r"(numpy|numba|scipy|scikit.learn|faiss|cupy|cuml|flashlib|torch|triton"
    r"|statsmodels|statsforecast|xgboost|lightgbm|glum|scikit.learn.intelex)([-_](cu|gpu|cpu).*)?",
    re.IGNORECASE,
)


def describe(setting: Setting) -> dict[str, Any]:
    """Only loaded libraries have thread pools, so ask after the contenders have run."""
    driver = nvml.query_driver()
    with setting.applied():
        pools = threadpool_info()
    return {
        "cpu": _processor(),
        "threads": setting.threads,
        "platform": platform.platform(),
        "driver": None if isinstance(driver, str) else asdict(driver),
        "devices": [device.name for device in setting.devices],
        "versions": _versions(),
        "thread_pools": [
            {
                "library": Path(pool["filepath"]).name,
                "api": pool["internal_api"],
                "version": pool["version"],
                "kernel": pool.get("architecture"),
                "threads": pool["num_threads"],
            }
            for pool in pools
        ],
        "environment": {n: v for n, v in sorted(os.environ.items()) if n.startswith("OPENBLAS_")},
    }


def cautions(setting: Setting) -> list[str]:
    """What a reader of the figures must know."""
    found = []
    if setting.emulated:
        found.append("Emulated devices prove the logic on tiny shapes. No figure here is a speed.")
    elif setting.quick:
        found.append("A quick run has a twentieth of the rows, so no target is judged.")
    if kernel := os.environ.get("OPENBLAS_CORETYPE"):
        found.append(
            f"OPENBLAS_CORETYPE={kernel} overrides OpenBLAS's choice of kernel, which can slow "
            "the peers. Unset it before quoting a ratio."
        )
    return found


@cache
def _versions() -> dict[str, str]:
    named = ((str(found.name), found) for found in distributions())
    libraries = {name: found.version for name, found in named if _LIBRARIES.fullmatch(name)}
    own = {"python": platform.python_version(), "gpugnok": gg.__version__}
    return own | dict(sorted(libraries.items()))


def _processor() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()
