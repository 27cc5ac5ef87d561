"""What the tests of clusters share."""

import warnings
from contextlib import contextmanager
from functools import cache

from scipy import sparse

import gpugnok as gg
from tests.support.every_model import bits, fitted, table

X, Y, WEIGHTS = table(7000)
SPARSE = sparse.csr_array(X * (X > 0.5))
DEADLINE = "distributed.comm.timeouts.connect"
# Dask's watch over itself keeps even idle processes busy.
QUIET = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.worker.memory.monitor-interval": "5s",
    "distributed.scheduler.work-stealing-interval": "5s",
    "distributed.scheduler.active-memory-manager.start": False,
}


def environment(settings):
    """Dask's nanny limits the libraries' threads in the same way. Idle ones spin."""
    return {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} | {
        "DASK_" + name.upper().replace(".", "__").replace("-", "_"): str(value)
        for name, value in (QUIET | settings).items()
    }


def on(cluster, **settings):
    return gg.config_context(cluster=cluster.address, **settings)


@contextmanager
def one_fallback(match):
    with warnings.catch_warnings(record=True) as caught, gg.config_context(on_fault="fallback"):
        warnings.simplefilter("always")
        yield
    (message,) = [str(w.message) for w in caught if w.category is gg.FallbackWarning]
    assert match in message


@cache
def local_bits(name, device, is_sparse=False):
    return bits(fitted(name, SPARSE if is_sparse else X, Y, WEIGHTS, device=device, partitions=6))
