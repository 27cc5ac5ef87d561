"""The host's share of an iteration on a GPU, timed with no card: see `bench/host_replay.py`.

With GPUGNOK_BASELINE set to a checkout of commit c8748e7, that is timed beside this one.
"""

import json
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import gpugnok as gg
from bench import host_replay
from bench.results import Results
from bench.rows import Rows
from bench.setting import NotRun, Setting
from bench.spec import Answer, Call, Case, Clocked, Contender, Target, Workload
from gpugnok.kernels.emulator import compiler

OURS, BASELINE = "gpugnok GPU, host's share", "baseline checkout"


class _Unit(NamedTuple):
    title: str
    #: How many times less than the baseline's its time must be.
    gain: float
    tolerance: float = 1e-4


_UNITS = {
    "kmeans": _Unit("a KMeans iteration, k = 8", 4),
    "logistic": _Unit("a logistic iteration", 4),
    # Another rounding of the gradients may turn a near tie between splits.
    "boosting": _Unit("a boosted tree of depth 6", 10, 0.05),
}


class _Replayed(Clocked):
    result: Any
    waits: float


def _replay(process: "subprocess.Popen[str]", case: str) -> _Replayed:
    assert process.stdin is not None
    assert process.stdout is not None
    print(case, file=process.stdin, flush=True)
    if not (line := process.stdout.readline()):
        raise RuntimeError(f"the replay ended with status {process.wait()}")
    reply = json.loads(line)
    replayed = _Replayed(reply["seconds"])
    replayed.result, replayed.waits = reply["result"], reply["waits"]
    return replayed


def _cases(setting: Setting) -> Iterator[Case]:
    @cache
    def replayer(checkout: str) -> "subprocess.Popen[str]":
        command = [sys.executable, "-P", host_replay.__file__]
        environment, pipe = {**os.environ, "PYTHONPATH": checkout}, subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True)
        return processes.enter_context(process)

    def prepare(checkout: str | None, case: str) -> Call:
        if checkout is None:
            raise NotRun("GPUGNOK_BASELINE is not set")
        if not Path(checkout, "gpugnok").is_dir():
            raise NotRun(f"{checkout} is no checkout of gpugnok")
        try:
            compiler.command()
        except gg.DeviceError as error:
            raise NotRun(str(error)) from None
        return partial(_replay, replayer(checkout), case)

    rows = Rows(setting, host_replay.ROWS, host_replay.WIDTH)
    here, baseline = str(Path(gg.__file__).parents[1]), os.environ.get("GPUGNOK_BASELINE")
    with ExitStack() as processes:
        for case, unit in _UNITS.items():
            if setting.emulated and case == "boosting":
                continue  # it is slow to record, and an emulated run shows no speed
            contenders = [
                Contender(OURS, "ours", "host", partial(prepare, here, case)),
                Contender(BASELINE, "peer", "host", partial(prepare, baseline, case)),
            ]
            yield Case(case, unit.title, rows, contenders, _answer, {"result": unit.tolerance})


def _answer(replayed: _Replayed) -> Answer:
    return Answer({"result": replayed.result}, traffic={"syncs": math.ceil(replayed.waits)})


def _gain(case: str, results: Results) -> float:
    return results.speedup(case, OURS, BASELINE)


def _waits(results: Results) -> float:
    traffic = results.entry("boosting", OURS).traffic
    assert traffic is not None
    return traffic["syncs"]


WORKLOAD = Workload(
    _cases,
    [
        *(
            Target(f"{title}: the baseline's host time over ours", "≥", gain, partial(_gain, case))
            for case, (title, gain, _) in _UNITS.items()
        ),
        Target("waits a boosted tree", "≤", 1, _waits),
    ],
)
