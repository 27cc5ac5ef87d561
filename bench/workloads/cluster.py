"""Dask workers on this machine: what a round costs, and KMeans beside dask-ml."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import numpy as np

import gpugnok as gg
from bench.loopback import LoopbackCluster
from bench.results import Results
from bench.rows import Rows
from bench.setting import NotRun, Setting, require
from bench.spec import CPU, Answer, Call, Case, Contender, Target, Workload
from gpugnok.arrays import ceil_div

_WORKERS, _WIDTH, _K = 2, 32, 8
_CLUSTER, _DASK_ML = f"gpugnok CPU, {_WORKERS} workers", "dask-ml"
# Long enough that neither the fit's start nor its end weighs on a round, and too short to settle.
_ROUND_ROWS, _ROUNDS = 20_000, 30
_FIT_ROWS, _FIT_ITERATIONS = 2_000_000, 20

Start = Callable[[], LoopbackCluster]


def _fit(X: Any, init: Any, iterations: int, **placement: Any) -> gg.KMeans:
    return gg.KMeans(_K, init=init, max_iter=iterations, tol=0, **placement).fit(X)


def _answer(model: Any) -> Answer:
    traffic = model.report_.to_dict()["traffic"] if isinstance(model, gg.KMeans) else None
    return Answer({"centres": model.cluster_centers_}, int(model.n_iter_), traffic)


def _round_case(setting: Setting, start: Start) -> Case:
    """On so few rows that an iteration is little but its round trip."""
    rows = Rows(setting, _ROUND_ROWS, _WIDTH)

    def placed(on_workers: bool) -> Call:
        with gg.config_context(cluster=start().client if on_workers else None):
            data = gg.Dataset(rows.host, device="cpu")
        return partial(_fit, data, rows.host[:_K], _ROUNDS)

    contenders = [
        Contender(CPU, "ours", "host", partial(placed, False)),
        Contender(_CLUSTER, "ours", "host", partial(placed, True)),
    ]
    title = f"KMeans rounds, k = {_K}, resident"
    return Case("round", title, rows, contenders, _answer, {"centres": 0.0}, _ROUNDS)


def _fit_case(setting: Setting, start: Start) -> Case:
    """Both take the same Dask array, which the workers already hold."""
    rows = Rows(setting, setting.rows(_FIT_ROWS), _WIDTH)

    @cache
    def persisted() -> Any:
        client, arrays = start().client, require("dask.array")
        chunks = np.array_split(rows.host, _WORKERS * _threads(setting))
        futures = zip(client.scatter(chunks), chunks, strict=True)
        return arrays.concatenate([arrays.from_delayed(f, c.shape, c.dtype) for f, c in futures])

    def ours() -> Call:
        X = persisted()

        def fit() -> gg.KMeans:
            with gg.config_context(threads=_threads(setting)):
                return _fit(X, rows.host[:_K], _FIT_ITERATIONS, device="cpu")

        return fit

    def peer() -> Call:
        X, kind, dask = persisted(), require("dask_ml.cluster").KMeans, require("dask")

        def fit() -> Any:
            with dask.config.set(scheduler=start().client):
                return kind(_K, init=rows.host[:_K], max_iter=_FIT_ITERATIONS, tol=0).fit(X)

        return fit

    contenders = [
        Contender(_CLUSTER, "ours", "host", ours),
        Contender(_DASK_ML, "peer", "host", peer),
    ]
    title = f"KMeans on a Dask array, k = {_K}"
    # The bound of the kmeans workload, which explains it.
    return Case("kmeans", title, rows, contenders, _answer, {"centres": 3e-3}, _FIT_ITERATIONS)


def _threads(setting: Setting) -> int:
    return ceil_div(setting.threads, _WORKERS)


def _cases(setting: Setting) -> Iterator[Case]:
    with ExitStack() as stack:

        @cache
        def start() -> LoopbackCluster:
            if setting.emulated:
                raise NotRun("an emulated run shows no speed")
            require("distributed")
            cluster = stack.enter_context(LoopbackCluster(_threads(setting)))
            cluster.scale(_WORKERS)
            return cluster

        yield _round_case(setting, start)
        yield _fit_case(setting, start)


def _round_milliseconds(results: Results) -> float:
    remote, local = (results.figure("round", name, "iteration_seconds") for name in (_CLUSTER, CPU))
    return 1000 * (remote - local)


WORKLOAD = Workload(
    _cases,
    [
        Target("a cluster's round, ms over a local one", "≤", 20, _round_milliseconds),
        Target(
            "KMeans on workers, × dask-ml",
            ">",
            1,
            lambda r: r.speedup("kmeans", _CLUSTER, _DASK_ML),
        ),
    ],
)
