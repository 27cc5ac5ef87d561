"""PCA: fitting and transforming."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import gpugnok as gg
from bench import linear_fits as fits
from bench.peers import linear as peers
from bench.rows import tapering_cloud
from bench.setting import Setting
from bench.spec import CUML, FLASHLIB, PLAIN_CUPY, SKLEARN, Case, Workload

_KEPT: dict[str, Any] = {"n_components": 8}


def _read(fitted: Any) -> dict[str, Any]:
    """Libraries differ in the components' signs."""
    lines = fitted.components_
    signs = np.sign(lines[np.arange(len(lines)), np.abs(lines).argmax(axis=1)])
    return {"variances": fitted.explained_variance_, "components": lines * signs[:, None]}


MODEL = fits.Model(
    "fit, 8 components",
    partial(gg.PCA, 8),
    {
        SKLEARN: partial(peers.sklearn, "decomposition.PCA", **_KEPT),
        PLAIN_CUPY: partial(peers.in_cupy, peers.plain_pca, **_KEPT),
        CUML: partial(peers.cuml, "PCA", ("explained_variance_", "components_"), **_KEPT),
        FLASHLIB: partial(peers.flashlib_pca, **_KEPT),
    },
    _read,
    # The peers sum in float32. At 2 M rows, leaving out half would move both by about 1e-3.
    {"variances": 2e-4, "components": 2e-4},
    tapering_cloud,
)


def _cases(setting: Setting) -> Iterator[Case | tuple[Case, ...]]:
    job = MODEL.job(setting, setting.rows(fits.HOST_ROWS))
    yield MODEL.host_case("fit", job)
    yield MODEL.scoring_case("transform", job)
    del job
    yield MODEL.device_case("gpu", setting, fits.DEVICE_ROWS)
    yield MODEL.growth_cases(setting, SKLEARN)


WORKLOAD = Workload(
    _cases,
    [
        fits.speed_target("CPU", "fit", SKLEARN, 1),
        *fits.host_targets("fit"),
        *fits.device_targets("GPU", "gpu", MODEL, reads=1.5, passes=1),
    ],
)
