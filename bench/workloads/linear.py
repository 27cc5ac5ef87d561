"""Least squares: fitting narrow and wide tables, and predicting."""

from collections.abc import Iterator
from functools import partial

import gpugnok as gg
from bench import linear_fits as fits
from bench.peers import linear as peers
from bench.setting import Setting
from bench.spec import CPU, CUML, FLASHLIB, PLAIN_CUPY, RESIDENT, SKLEARN, Case, Workload

RIDGE = "scikit-learn Ridge"

MODEL = fits.Model(
    "fit",
    gg.LinearRegression,
    {
        SKLEARN: partial(peers.sklearn, "linear_model.LinearRegression"),
        RIDGE: partial(peers.sklearn, "linear_model.Ridge", alpha=0),
        PLAIN_CUPY: partial(peers.in_cupy, peers.plain_linear),
        CUML: partial(peers.cuml, "LinearRegression", ("coef_", "intercept_")),
        FLASHLIB: peers.flashlib_linear,
    },
    lambda fitted: {"coefficients": fitted.coef_, "intercept": fitted.intercept_},
    # The peers sum in float32. At 2 M rows, leaving out half would move the coefficients by 4e-3.
    {"coefficients": 5e-4, "intercept": 5e-4},
    label=fits.noisy_score,
)


def _cases(setting: Setting) -> Iterator[Case | tuple[Case, ...]]:
    job = MODEL.job(setting, setting.rows(fits.HOST_ROWS))
    yield MODEL.host_case("fit", job)
    yield MODEL.scoring_case("predict", job)
    del job
    yield MODEL.device_case("gpu", setting, fits.DEVICE_ROWS)
    yield MODEL.growth_cases(setting, RIDGE)
    small = setting.quick or setting.emulated
    wide = MODEL.job(setting, setting.rows(50_000), 100 if small else 2000)
    yield MODEL.case("wide", wide, [CPU, RIDGE, RESIDENT, PLAIN_CUPY, CUML])


WORKLOAD = Workload(
    _cases,
    [
        fits.speed_target("CPU", "fit", SKLEARN, 8),
        fits.speed_target("CPU", "fit", RIDGE, 1.2),
        *fits.host_targets("fit"),
        *fits.device_targets("GPU", "gpu", MODEL, reads=1.5, passes=1),
    ],
)
