"""PCA: fitting and transforming."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import gpugnok as gg
from bench import linear_fits as fits
from bench import real_tables
from bench.peers import linear as peers
from bench.rows import tapering_cloud
from bench.setting import Setting, require
from bench.spec import (
    CPU,
    CUML,
    FLASHLIB,
    INTELEX,
    PLAIN_CUPY,
    SKLEARN,
    Answer,
    Call,
    Case,
    Contender,
    Workload,
    over_fastest_peer,
)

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


def _table_case(name: str, table: real_tables.Table) -> Case:
    def prepare(module: str, **more: str) -> Call:
        kind, X = require(module).PCA, table.X
        return lambda: kind(**_KEPT, **more).fit(X)

    def answer(fitted: Any) -> Answer:
        traffic = fitted.report_.to_dict()["traffic"] if hasattr(fitted, "report_") else None
        return Answer({"variances": fitted.explained_variance_}, None, traffic)

    contenders = [
        Contender(CPU, "ours", "host", partial(prepare, "gpugnok", device="cpu")),
        Contender(SKLEARN, "peer", "host", partial(prepare, "sklearn.decomposition")),
        Contender(INTELEX, "peer", "host", partial(prepare, "sklearnex.decomposition")),
    ]
    # The peers sum in float32 about zero, which costs them digits where a column is far from it.
    return Case(
        name, f"{MODEL.title}; {table.title}", table, contenders, answer, {"variances": 5e-3}
    )


def _cases(setting: Setting) -> Iterator[Case | tuple[Case, ...]]:
    yield _table_case("flights", real_tables.flights(setting, "one-hot"))
    job = MODEL.job(setting, setting.rows(fits.HOST_ROWS))
    yield MODEL.host_case("fit", job)
    yield MODEL.scoring_case("transform", job)
    del job
    yield MODEL.device_case("gpu", setting, fits.DEVICE_ROWS)
    yield MODEL.growth_cases(setting, SKLEARN)


WORKLOAD = Workload(
    _cases,
    [
        over_fastest_peer("PCA, flights one-hot", "flights", 2.5),
        fits.speed_target("CPU", "fit", SKLEARN, 1),
        *fits.host_targets("fit"),
        *fits.device_targets("GPU", "gpu", MODEL, reads=1.5, passes=1),
    ],
)
