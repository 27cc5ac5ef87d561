"""A decision tree, a random forest and boosting, on a label that takes trees to learn.

Libraries bin and draw differently, so their trees differ. What must agree is the loss on new rows.
The cases on real tables are in `bench/tree_tables.py`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.metrics import mean_pinball_loss

import gpugnok as gg
from bench import floors, tree_tables
from bench import linear_fits as fits
from bench.peers import trees as peers
from bench.peers.trees import LIGHTGBM, XGBOOST, Fitted
from bench.results import Results
from bench.rows import DTYPE, Rows, to_host
from bench.setting import Setting
from bench.spec import (
    CPU,
    CUML,
    DEVICE_ARRAY,
    FOUR_PARTITIONS,
    PLAIN_CUPY,
    RESIDENT,
    SKLEARN,
    TRANSFER,
    Answer,
    Call,
    Case,
    Contender,
    Target,
    Workload,
)
from gpugnok.arrays import Array

XGBOOST_GPU = "XGBoost GPU"

_ON_DEVICE = (XGBOOST_GPU, CUML, PLAIN_CUPY)
_NEW_ROWS, _QUANTILE, _DEVICE_DEPTH = 50_000, 0.8, 8
# A best-first tree has so many leaves for each level of its depth, which a small run lowers.
_LEAVES_A_LEVEL = 2
_PLAIN_ROWS, _OUTLIER = 2_000_000, 1e12
# The shape of the Higgs table, on which GPU boosting is usually quoted.
_HIGGS_ROWS, _HIGGS_WIDTH, _HIGGS_TREES = 11_000_000, 28, 500


def _signal(X: Array, generator: np.random.Generator) -> Array:
    bends = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + np.abs(X[:, 3])
    return bends + fits.scores(X, 1)[:, 0] + generator.standard_normal(len(X), DTYPE) / 2


def label(X: Array, generator: np.random.Generator) -> Array:
    return (_signal(X, generator) > 0.8).astype(np.int8)


def _with_outlier(X: Array, generator: np.random.Generator) -> Array:
    """So far out that its gradient is clipped, and a second pass gives its leaf the rest."""
    y = _signal(X, generator)
    y[0] = _OUTLIER
    return y


def _boosting(trees: int, depth: int, quantile: float | None = None, **placement: Any) -> Any:
    settings = {"min_samples_leaf": 1, "l2_regularization": peers.PENALTY, **placement}
    if quantile is None:
        return gg.GradientBoostingClassifier(n_estimators=trees, max_depth=depth, **settings)
    return gg.GradientBoostingRegressor(
        loss="quantile", quantile=quantile, n_estimators=trees, max_depth=depth, **settings
    )


@dataclass(frozen=True)
class Model:
    title: str
    #: Each takes the number of trees and their depth.
    ours: Callable[..., Any]
    peers: Mapping[str, Callable[[fits.Job, int, int], Call]]
    trees: int
    depth: int
    #: How far a peer's loss may be from ours, as a share of it.
    tolerance: float = 0.01
    label: fits.Label = label

    def case(self, name: str, job: fits.Job, names: Sequence[str], untimed: Sequence[str]) -> Case:
        rows, setting = job.rows, job.rows.setting
        shape = trees, depth = setting.iterations(self.trees), setting.iterations(self.depth)

        def ours(*data: Any, **placement: Any) -> Call:
            return lambda: _fitted(self.ours(*shape, random_state=0, **placement).fit(*data))

        def on_host(**placement: Any) -> Call:
            return ours(rows.host, job.y, **placement)

        def resident() -> Call:
            self.ours(1, 1).fit(job.dataset)  # the first fit places the targets
            return ours(job.dataset)

        everyone = [
            Contender(CPU, "ours", "host", partial(on_host, device="cpu")),
            Contender(
                FOUR_PARTITIONS, "ours", "host", partial(on_host, device="cpu", partitions=4)
            ),
            Contender(TRANSFER, "ours", "device", lambda: on_host(**setting.placement)),
            Contender(RESIDENT, "ours", "device", resident),
            *(
                Contender(
                    n, "peer", "device" if n in _ON_DEVICE else "host", partial(f, job, *shape)
                )
                for n, f in self.peers.items()
            ),
            floors.device_read(rows),
        ]
        chosen = [replace(c, timed=c.name not in untimed) for c in everyone if c.name in names]
        title = f"{self.title} of depth {depth}"
        # On few rows, which split wins is more a matter of chance.
        tolerance = self.tolerance * (5 if setting.quick or setting.emulated else 1)
        answer = partial(self._answer, rows.width)
        return Case(name, title, rows, chosen, answer, {"loss": tolerance}, trees)

    def _answer(self, width: int, fitted: Fitted) -> Answer:
        generator = np.random.default_rng(7)
        X = generator.standard_normal((_NEW_ROWS, width), DTYPE)
        y, found = self.label(X, generator), to_host(fitted.predict(X))
        if self.label is label:
            return Answer({"loss": np.mean((found - y) ** 2)}, fitted.trees, fitted.traffic)
        loss = mean_pinball_loss(y, found, alpha=_QUANTILE)
        return Answer({"loss": loss}, fitted.trees, fitted.traffic)

    def job(self, setting: Setting, count: int, width: int = fits.WIDTH) -> fits.Job:
        return fits.Job(Rows(setting, count, width, fits.round_cloud), self.label)

    def host_case(self, name: str, job: fits.Job, *more: str) -> Case:
        on_host = [peer for peer in self.peers if peer not in _ON_DEVICE]
        return self.case(name, job, [CPU, *on_host, TRANSFER, *more], ())


def _fitted(model: Any) -> Fitted:
    """New rows are evaluated on the CPU, wherever the model was trained."""
    report = model.set_params(device="cpu", partitions=1).report_.to_dict()
    chances = hasattr(model, "classes_")
    predict = (lambda X: model.predict_proba(X)[:, 1]) if chances else model.predict
    return Fitted(predict, report["iterations"], report["traffic"])


_TREE = Model(
    "a tree",
    lambda _, depth, **more: gg.DecisionTreeClassifier(max_depth=depth, **more),
    {SKLEARN: peers.sklearn_tree},
    *(1, 10, 0.03),
)
_FOREST = Model(
    "a forest",
    lambda trees, depth, **more: gg.RandomForestClassifier(trees, max_depth=depth, **more),
    {SKLEARN: peers.sklearn_forest, CUML: peers.cuml_forest},
    *(20, 12, 0.03),
)
_BOOSTING = Model(
    "boosted trees",
    _boosting,
    {
        XGBOOST: peers.xgboost,
        LIGHTGBM: peers.lightgbm,
        SKLEARN: peers.sklearn_boosting,
        XGBOOST_GPU: partial(peers.xgboost, device="cuda"),
        PLAIN_CUPY: peers.cupy_boosting,
    },
    *(100, 6, 0.02),
)
_BEST_FIRST = Model(
    "monotone best-first trees",
    lambda trees, depth, **more: _boosting(
        trees, depth, max_leaf_nodes=_LEAVES_A_LEVEL * depth, monotonic_cst={4: 1}, **more
    ),
    {},
    *(10, 16, 0.02),
)
_QUANTILES = Model(
    "quantile trees",
    partial(_boosting, quantile=_QUANTILE),
    {SKLEARN: partial(peers.sklearn_boosting, quantile=_QUANTILE)},
    *(20, 6, 0.02, _signal),
)
_WATCHED = Model(
    "Huber trees with a watched R²",
    lambda trees, depth, **more: gg.GradientBoostingRegressor(
        loss="huber", n_estimators=trees, max_depth=depth, early_stopping=True, scoring="r2", **more
    ),
    {},
    *(20, 6, 0.02, _signal),
)
_OUTLYING = Model(
    "a regression forest with an outlier",
    lambda trees, depth, **more: gg.RandomForestRegressor(trees, max_depth=depth, **more),
    {},
    *(4, 8, 0.02, _signal),
)


def _explanation_case(job: fits.Job) -> Case:
    """One model, explained on the CPU and on the device."""
    rows, setting = job.rows, job.rows.setting
    shape = setting.iterations(_BOOSTING.trees), setting.iterations(_BOOSTING.depth)

    def ours(**placement: Any) -> Call:
        model = _boosting(*shape, device="cpu").fit(rows.host, job.y).set_params(**placement)
        return lambda: model.explain(rows.host).values

    contenders = [
        Contender(CPU, "ours", "host", ours),
        Contender(TRANSFER, "ours", "device", lambda: ours(**setting.placement)),
    ]
    title = "SHAP values, {} trees of depth {}".format(*shape)
    return Case("explain", title, rows, contenders, lambda v: Answer({"SHAP": v}), {"SHAP": 1e-6})


def _prediction_case(job: fits.Job) -> Case:
    """Each library's own model of the same size, fitted to a part of the rows."""
    rows, setting = job.rows, job.rows.setting
    shape = setting.iterations(_BOOSTING.trees), setting.iterations(_BOOSTING.depth)
    few = fits.Job(replace(rows, count=min(rows.count, 200_000)), label)

    def ours(X: Any, **placement: Any) -> Call:
        model = _boosting(*shape, device="cpu").fit(few.rows.host, few.y)
        return partial(model.set_params(**placement).predict_proba, X)

    def peer(name: str) -> Call:
        return partial(_BOOSTING.peers[name](few, *shape)().predict, rows.host)

    def answer(found: Any) -> Answer:
        chances = to_host(found).reshape(rows.count, -1)[:, -1]
        return Answer({"loss": np.mean((chances - job.y) ** 2)})

    contenders = [
        Contender(CPU, "ours", "host", lambda: ours(rows.host)),
        *(Contender(name, "peer", "host", partial(peer, name)) for name in (XGBOOST, LIGHTGBM)),
        Contender(
            DEVICE_ARRAY, "ours", "device", lambda: ours(rows.on_device, **setting.placement)
        ),
        floors.device_read(rows),
    ]
    tolerance = _BOOSTING.tolerance * (5 if setting.quick or setting.emulated else 1)
    title = "predict_proba, {} trees of depth {}".format(*shape)
    return Case("predict", title, rows, contenders, answer, {"loss": tolerance})


def _device_cases(setting: Setting) -> Iterator[Case]:
    count, note = setting.rows_for_devices("gpu", fits.DEVICE_ROWS, fits.WIDTH * DTYPE.itemsize)
    job, deep = _BOOSTING.job(setting, count), replace(_BOOSTING, trees=10, depth=_DEVICE_DEPTH)
    names = [CPU, RESIDENT, XGBOOST_GPU, CUML, floors.DEVICE_READ]
    cases = [
        replace(deep.case("gpu", job, names, [CPU]), headline=True),
        replace(deep, trees=1).case("gpu-short", job, [CPU, RESIDENT], [CPU, RESIDENT]),
        replace(_FOREST, trees=4).case("gpu-forest", job, names, [CPU]),
        _BEST_FIRST.case("gpu-best-first", job, names, [CPU]),
    ]
    yield from (replace(case, needs_device=True, note=note) for case in cases)
    # Plain CuPy reads the rows twice for each column and level: many minutes at the full size.
    few = _BOOSTING.job(setting, min(count, setting.rows(_PLAIN_ROWS)))
    plain = replace(deep, trees=2).case("gpu-plain", few, [CPU, RESIDENT, PLAIN_CUPY], [CPU])
    yield replace(plain, needs_device=True)


def _higgs_case(setting: Setting) -> Case:
    """The CPU would take many minutes to check it, so only XGBoost on the GPU does."""
    name, row_bytes = f"gpu-{_HIGGS_TREES}", _HIGGS_WIDTH * DTYPE.itemsize
    count, note = setting.rows_for_devices(name, _HIGGS_ROWS, row_bytes)
    job, long = _BOOSTING.job(setting, count, _HIGGS_WIDTH), replace(_BOOSTING, trees=_HIGGS_TREES)
    return replace(long.case(name, job, [RESIDENT, XGBOOST_GPU], ()), needs_device=True, note=note)


def _cases(setting: Setting) -> Iterator[Case | tuple[Case, ...]]:
    yield from tree_tables.cases(setting)
    job = _TREE.job(setting, setting.rows(200_000))
    yield _TREE.host_case("tree", job)
    yield _FOREST.host_case("forest", job, CUML)
    yield _QUANTILES.host_case("quantile", fits.Job(job.rows, _signal))
    yield _WATCHED.host_case("huber", fits.Job(job.rows, _signal))
    yield _OUTLYING.host_case("outlier", fits.Job(job.rows, _with_outlier))
    yield _explanation_case(_BOOSTING.job(setting, setting.rows(20_000)))
    job = _BOOSTING.job(setting, setting.rows(1_000_000))
    yield _BOOSTING.host_case("boosting", job, FOUR_PARTITIONS, XGBOOST_GPU)
    yield _prediction_case(job)
    yield tuple(
        replace(_BOOSTING, trees=5).case(
            f"rows-x{times}",
            _BOOSTING.job(setting, times * job.rows.count),
            [CPU, XGBOOST],
            [XGBOOST],
        )
        for times in (1, 10)
    )
    yield from _device_cases(setting)
    if not setting.emulated:  # there it would only repeat the case `gpu`
        yield _higgs_case(setting)


def _allocated(results: Results) -> float:
    return max(
        results.figure(case, CPU, "host_peak_bytes") / results.case(case).input_bytes
        for case in ("tree", "forest", "boosting")
    )


def _in_reads(results: Results) -> float:
    tree = results.figure("gpu", RESIDENT, "iteration_seconds")
    return tree / results.figure("gpu", floors.DEVICE_READ)


def _a_level(count: str, results: Results) -> float:
    """The leaves are a level too. With several devices each waits before the all-reduce as well."""
    levels = int(results.case("gpu").title.split()[-1]) + 1
    allowance = results.devices * (min(results.devices, 2) if count == "syncs" else 1)
    return results.per_iteration("gpu", "gpu-short", RESIDENT, count) / levels / allowance


WORKLOAD = Workload(
    _cases,
    [
        *tree_tables.TARGETS,
        fits.speed_target("CPU tree", "tree", SKLEARN, 15),
        fits.speed_target("CPU forest", "forest", SKLEARN, 5),
        Target(
            f"CPU boosting, × the faster of {XGBOOST} and {LIGHTGBM}",
            *("≥", 2, lambda r: r.speedup("boosting", CPU, XGBOOST, LIGHTGBM)),
        ),
        fits.speed_target("CPU prediction", "predict", XGBOOST, 1),
        *fits.host_targets("boosting")[:2],
        Target("CPU memory over the array's size", "≤", 1, _allocated),
        Target(f"GPU tree of depth {_DEVICE_DEPTH}, in reads", "≤", 5, _in_reads),
        Target(
            f"GPU, {_HIGGS_TREES} trees of depth 6 on 11 M × 28, seconds",
            *("≤", 1.5, lambda r: r.figure(f"gpu-{_HIGGS_TREES}", RESIDENT)),
        ),
        Target(
            f"GPU, × {PLAIN_CUPY}", "≥", 3, lambda r: r.speedup("gpu-plain", RESIDENT, PLAIN_CUPY)
        ),
        Target(f"GPU, × {XGBOOST}", ">", 1, lambda r: r.speedup("gpu", RESIDENT, XGBOOST_GPU)),
        Target(f"GPU forest, × {CUML}", ">", 1, lambda r: r.speedup("gpu-forest", RESIDENT, CUML)),
        Target("launches a level and device", "≤", 5, partial(_a_level, "launches"), counted=True),
        Target(
            "waits a level over those allowed", "≤", 1, partial(_a_level, "syncs"), counted=True
        ),
    ],
)
