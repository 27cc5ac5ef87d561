"""Running the kernel checks side by side, so that a cold cache is filled on every core."""

import multiprocessing
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool

from gpugnok.config import config_context
from gpugnok.doctor.parity import Verdict, every_check


def parallel_checks(device: str, jobs: int) -> Iterator[Verdict]:
    """Every check's verdicts, as each check ends.

    Each has a new process, as a fault would leave the device unusable for the next.
    """
    families = [family for family, _ in every_check()]
    spawn = multiprocessing.get_context("spawn")  # a forked child cannot use CUDA
    with ProcessPoolExecutor(jobs, spawn, max_tasks_per_child=1) as pool:
        running = {pool.submit(_verdicts, at, device): name for at, name in enumerate(families)}
        for done in as_completed(running):
            try:
                yield from done.result()
            except BrokenProcessPool:
                yield running[done], "this check's process, or another's, was killed"


def _verdicts(index: int, device: str) -> list[Verdict]:
    family, check = every_check()[index]
    verdicts = []
    try:
        with config_context(threads=2):
            for verdict in check(device):
                verdicts.append(verdict)
    except Exception:
        verdicts.append((family, traceback.format_exc()))
    return verdicts
