"""From few rows to many: where the device starts to win, once the transfer is counted.

KMeans reads its rows many times for one upload. Least squares reads them once, which is the
hardest case for a device.
"""

from collections.abc import Iterator
from dataclasses import replace

from bench.rows import DTYPE, Rows
from bench.setting import Setting
from bench.spec import CPU, TRANSFER, Case, Workload
from bench.workloads import kmeans, linear

# With fewer rows, or more iterations, KMeans would settle before its last.
_COUNTS = (3_000, 10_000, 30_000, 100_000, 300_000, 1_000_000, 3_000_000, 10_000_000)
_WIDTH, _CLUSTERS, _ITERATIONS = 32, 8, 10


def _counts(setting: Setting) -> list[int]:
    """Without a device one size is enough to say so."""
    most = min(setting.rows(_COUNTS[-1]), setting.rows_that_fit(_WIDTH * DTYPE.itemsize) or 0)
    return [count for count in _COUNTS if count <= most] or [_COUNTS[0]]


def _cases(setting: Setting) -> Iterator[Case]:
    counts, both = _counts(setting), [CPU, TRANSFER]
    for count in counts:
        rows = Rows(setting, count, _WIDTH)
        case = kmeans.fit_case(f"kmeans-{count}", rows, _CLUSTERS, _ITERATIONS, both)
        job = f"KMeans, k = {_CLUSTERS}, {case.iterations} iterations"
        yield replace(case, needs_device=True, sweep=job)
    for count in counts:
        case = linear.MODEL.case(f"linear-{count}", linear.MODEL.job(setting, count, _WIDTH), both)
        yield replace(case, needs_device=True, sweep="linear regression")


WORKLOAD = Workload(_cases)
