"""`fit_many`: a linear model for each of 2,000 small groups, whose rows come mixed."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from sklearn.linear_model import LinearRegression

import gpugnok as gg
from bench import linear_fits as fits
from bench.rows import Rows
from bench.setting import Setting
from bench.spec import CPU, SKLEARN, TRANSFER, Answer, Call, Case, Contender, Workload
from gpugnok.arrays import Array

_GROUPS, _GROUP_ROWS, _WIDTH = 2000, 100, 8


def _loop(X: Array, y: Any, groups: Array) -> dict[int, Any]:
    """One sort finds every group's rows; a mask for each would be many times slower."""
    members = np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])
    return {group: LinearRegression().fit(X[at], y[at]) for group, at in enumerate(members)}


def _answer(models: Mapping[int, Any]) -> Answer:
    return Answer({"coefficients": [np.append(m.coef_, m.intercept_) for m in models.values()]})


def _cases(setting: Setting) -> Iterator[Case]:
    rows = Rows(setting, setting.rows(_GROUPS * _GROUP_ROWS), _WIDTH, fits.round_cloud)
    job, count = fits.Job(rows, fits.noisy_score), rows.count // _GROUP_ROWS
    groups = np.random.default_rng(0).permutation(rows.count) % count

    def ours(**placement: Any) -> Call:
        estimator = gg.LinearRegression(**placement)
        return partial(gg.fit_many, estimator, rows.host, job.y, groups=groups)

    contenders = [
        Contender(CPU, "ours", "host", partial(ours, device="cpu")),
        Contender(SKLEARN, "peer", "host", lambda: partial(_loop, rows.host, job.y, groups)),
        Contender(TRANSFER, "ours", "device", partial(ours, **setting.placement)),
    ]
    # scikit-learn solves in float32.
    yield Case("linear", f"{count:,} groups", rows, contenders, _answer, {"coefficients": 1e-5})


WORKLOAD = Workload(_cases, [fits.speed_target("CPU", "linear", SKLEARN, 20)])
