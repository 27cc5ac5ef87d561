"""The shapes that users bring, on the CPU: few rows, frames, 4 and 1,000 columns, float64, a small
real table, one row at a time, and the first fit in a new process."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import gpugnok as gg
from bench import linear_fits as fits
from bench import real_tables, tree_tables
from bench.peers.trees import LIGHTGBM, XGBOOST
from bench.real_tables import Table
from bench.results import Results
from bench.rows import DTYPE, Rows
from bench.setting import NotRun, Setting, require
from bench.spec import (
    CPU,
    INTELEX,
    SKLEARN,
    Answer,
    Call,
    Case,
    Clocked,
    Contender,
    Target,
    Workload,
    over_fastest_peer,
)
from bench.workloads import kmeans, mlp
from gpugnok.arrays import Array, DType

_CLUSTERS, _ITERATIONS, _COMPONENTS = 8, 10, 3
_FEW_ROWS, _SINGLE_ROWS = 10_000, 200
_DOUBLE = np.dtype(np.float64)


@dataclass(frozen=True)
class _Shape:
    title: str
    count: int
    width: int
    dtype: DType = DTYPE
    frame: bool = False


_SHAPES = {
    "small": _Shape("few rows", 10_000, 32),
    "small-frame": _Shape("small pandas frame, float64", 10_000, 32, _DOUBLE, frame=True),
    "frame": _Shape("pandas frame", 1_000_000, 32, frame=True),
    "float64": _Shape("float64", 1_000_000, 32, _DOUBLE),
    "narrow": _Shape("narrow", 2_000_000, 4),
    "wide": _Shape("wide", 20_000, 1000),
}


def _leaning_cloud(out: Array, generator: np.random.Generator) -> None:
    """Well scaled, but with three columns that stand out enough to be the components."""
    fits.round_cloud(out, generator)
    out[:, :_COMPONENTS] *= np.arange(_COMPONENTS + 1, 1, -1, dtype=DTYPE)


@dataclass(frozen=True)
class _Model:
    #: Each is given the first rows, for a start.
    ours: Callable[[Array], Any]
    theirs: Callable[[Array], Any]
    read: Callable[[Any], ArrayLike]
    tolerance: float
    #: Makes y from a noisy score.
    label: Callable[[Array], Array | None] = lambda score: None


def _sklearn(path: str, **settings: Any) -> Any:
    module, name = path.split(".")
    return getattr(require(f"sklearn.{module}"), name)(**settings)


_LLOYD: dict[str, Any] = {"n_clusters": _CLUSTERS, "n_init": 1, "max_iter": _ITERATIONS, "tol": 0}

# The tolerances are for the peer: its sums in float32, and how far from the optimum it stops.
_MODELS = {
    "kmeans": _Model(
        lambda start: gg.KMeans(init=start, device="cpu", **_LLOYD),
        lambda start: _sklearn("cluster.KMeans", init=start, **_LLOYD),
        lambda fitted: [fitted.inertia_ / len(fitted.labels_) / fitted.n_iter_],
        1e-3,
    ),
    # Ridge is scikit-learn's quickest way to least squares.
    "linear": _Model(
        lambda _: gg.LinearRegression(device="cpu"),
        lambda _: _sklearn("linear_model.Ridge", alpha=0),
        lambda fitted: fitted.coef_,
        5e-4,
        lambda score: score,
    ),
    "logistic": _Model(
        lambda _: gg.LogisticRegression(device="cpu"),
        lambda _: _sklearn("linear_model.LogisticRegression"),
        lambda fitted: fitted.coef_,
        1e-2,
        lambda score: (score > 3).astype(np.int64),
    ),
    "pca": _Model(
        lambda _: gg.PCA(_COMPONENTS, device="cpu"),
        lambda _: _sklearn("decomposition.PCA", n_components=_COMPONENTS),
        lambda fitted: fitted.explained_variance_,
        2e-4,
    ),
}


def _shape_cases(setting: Setting, name: str, shape: _Shape) -> Iterator[Case]:
    count, width = shape.count, shape.width
    if setting.quick or setting.emulated:
        count, width = min(max(setting.rows(count), 2500), count), min(width, 100)
    rows = Rows(setting, count, width, _leaning_cloud, dtype=shape.dtype)
    job = fits.Job(rows, fits.noisy_score)

    @cache
    def table() -> Any:
        if not shape.frame:
            return rows.host
        names = [f"x{at}" for at in range(width)]
        return require("pandas").DataFrame(np.asfortranarray(rows.host), columns=names)

    def prepare(model: _Model, make: Callable[[Array], Any]) -> Call:
        assert job.y is not None
        X, y, start = table(), model.label(job.y), rows.host[:_CLUSTERS].copy()
        return lambda: make(start).fit(X, y)

    def answer(model: _Model, fitted: Any) -> Answer:
        return Answer({"model": model.read(fitted)})

    timed = not setting.emulated
    for kind, model in _MODELS.items():
        contenders = [
            Contender(CPU, "ours", "host", partial(prepare, model, model.ours), timed),
            Contender(SKLEARN, "peer", "host", partial(prepare, model, model.theirs), timed),
        ]
        title, tolerances = f"{kind}, {shape.title}", {"model": model.tolerance}
        yield Case(f"{kind}-{name}", title, rows, contenders, partial(answer, model), tolerances)


def _interface_case(name: str, table: Table, ours: str, theirs: str, **settings: Any) -> Case:
    """A fit by the classes of these names, which take the same settings."""
    module, _, kind = theirs.partition(".")

    def prepare(library: str | None) -> Call:
        X, y = table.X, table.y
        if library is None:
            return lambda: getattr(gg, ours)(**settings, device="cpu").fit(X, y)
        make = getattr(require(f"{library}.{module}"), kind)
        return lambda: make(**settings).fit(X, y)

    def answer(fitted: Any) -> Answer:
        if kind != "PCA":
            return Answer({}, quality=table.score(fitted))
        kept = np.var(fitted.transform(table.X_test), axis=0).sum() / table.X_test.var(axis=0).sum()
        return Answer({}, quality={"variance": float(kept)})

    contenders = [
        Contender(CPU, "ours", "host", partial(prepare, None)),
        Contender(SKLEARN, "peer", "host", partial(prepare, "sklearn")),
        Contender(INTELEX, "peer", "host", partial(prepare, "sklearnex")),
    ]
    tolerances = {"variance" if kind == "PCA" else table.metric: 2e-3}
    return Case(name, f"{kind}; {table.title}", table, contenders, answer, tolerances)


def _one_row_case(name: str, table: Table, fitters: dict[str, Callable[[], Any]]) -> Case:
    """Each of `fitters` fits a model, untimed, and gives its function from rows to chances."""

    def prepare(fitter: Callable[[], Any]) -> Call:
        rows, predict = table.X_test[:_SINGLE_ROWS, None], fitter()
        return lambda: [predict(row) for row in rows]

    def answer(chances: list[Array]) -> Answer:
        return Answer({}, quality=table.quality(np.concatenate(chances)))

    contenders = [
        Contender(n, "ours" if n == CPU else "peer", "host", partial(prepare, fitter))
        for n, fitter in fitters.items()
    ]
    title = f"{_SINGLE_ROWS} predictions of one row; {table.title}"
    # An AUC of so few rows is coarse.
    return Case(name, title, table, contenders, answer, {"AUC": 0.15})


def _table_cases(setting: Setting) -> Iterator[Case]:
    def few(*form: Any, **more: Any) -> Table:
        return real_tables.flights(setting, *form, **more).sampled(_FEW_ROWS)

    table, delays = (few("one-hot", task, standardised=True) for task in ("classes", "regression"))
    numbers, logistic = few("numbers", standardised=True), "LogisticRegression"
    yield kmeans.table_case("kmeans-flights", numbers, _CLUSTERS, _ITERATIONS)
    yield _interface_case(
        "linear-flights", delays, "LinearRegression", "linear_model.Ridge", alpha=1
    )
    yield _interface_case("logistic-flights", table, logistic, f"linear_model.{logistic}")
    yield _interface_case("pca-flights", table, "PCA", "decomposition.PCA", n_components=3)
    # On so few rows the libraries' treatments of categories differ by more than on many.
    yield replace(tree_tables.BOOSTING, tolerance=0.06).case("boosting-flights", few("frame"))
    yield tree_tables.FOREST.case("forest-flights", table)
    yield mlp.table_case("mlp-flights", table, 5)

    def boosted(name: str) -> Any:
        return tree_tables.BOOSTING.prepare(name, table)().predict

    def chances(model: Any) -> Any:
        return model.fit(table.X, table.y).predict_proba

    boosters = (CPU, XGBOOST, LIGHTGBM)
    yield _one_row_case("boosting-one-row", table, {n: partial(boosted, n) for n in boosters})
    linear = {
        CPU: lambda: chances(gg.LogisticRegression(device="cpu")),
        SKLEARN: lambda: chances(_sklearn(f"linear_model.{logistic}")),
    }
    yield _one_row_case("logistic-one-row", table, linear)


_BOOSTING_SCRIPT = """
import numpy as np
from {module} import {kind}
X = np.random.default_rng(0).standard_normal(({count}, {width}), np.float32)
y = (X[:, 0] * X[:, 1] + X[:, 2] > 0).astype(int)
model = {kind}(n_estimators=100, max_depth=6, learning_rate=0.1, device="cpu").fit(X, y)
print(np.mean(model.predict(X) == y))
"""


def _boosting_scripts(setting: Setting) -> Iterator[Case]:
    """A fresh install is one with nothing in Numba's cache."""
    rows = Rows(setting, _FEW_ROWS, fits.WIDTH)

    def prepare(module: str, kind: str, fresh: bool) -> Call:
        if fresh and setting.quick:
            raise NotRun("compiling has only its full size")
        require(module)
        script = _BOOSTING_SCRIPT.format(
            module=module, kind=kind, count=rows.count, width=rows.width
        )

        def call() -> float:
            with TemporaryDirectory() as empty:
                environment = os.environ | ({"NUMBA_CACHE_DIR": empty} if fresh else {})
                command = [sys.executable, "-c", script]
                return float(subprocess.check_output(command, env=environment))

        return call

    def answer(accuracy: float) -> Answer:
        return Answer({"training accuracy": accuracy})

    for name, title in (("script", "once compiled"), ("script-fresh", "on a fresh install")):
        script = partial(prepare, fresh=name == "script-fresh")
        contenders = [
            Contender(
                CPU, "ours", "host", partial(script, "gpugnok", "GradientBoostingClassifier")
            ),
            Contender(XGBOOST, "peer", "host", partial(script, "xgboost", "XGBClassifier")),
        ]
        title = f"a boosting script's whole process, {title}"
        yield Case(name, title, rows, contenders, answer, {"training accuracy": 0.03})


_NEW_PROCESS = """
import time
import numpy as np
X = np.random.default_rng(0).standard_normal(({count}, {width}), np.float32)
from {module} import KMeans
model = KMeans(init=X[:{clusters}], **{settings})
began = time.perf_counter()
model.fit(X)
print(time.perf_counter() - began)
"""


def _first_fits(setting: Setting) -> Iterator[Case]:
    """The first call of each, which is not timed, fills Numba's cache."""
    shape = _SHAPES["small"]

    def prepare(module: str, settings: dict[str, Any], whole: bool) -> Call:
        sizes = {"count": shape.count, "width": shape.width, "clusters": _CLUSTERS}
        script = _NEW_PROCESS.format(module=module, settings=settings, **sizes)

        def call() -> Clocked | None:
            printed = subprocess.check_output([sys.executable, "-c", script])
            return None if whole else Clocked(float(printed))

        return call

    for name, title, whole in (
        ("first-fit", "kmeans, first fit in a process", False),
        ("new-process", "kmeans, start, import and fit", True),
    ):
        ours = partial(prepare, "gpugnok", _LLOYD | {"device": "cpu"}, whole)
        contenders = [
            Contender(CPU, "ours", "host", ours),
            Contender(SKLEARN, "peer", "host", partial(prepare, "sklearn.cluster", _LLOYD, whole)),
        ]
        rows = Rows(setting, shape.count, shape.width)
        yield Case(name, title, rows, contenders, lambda _: Answer({}), {})


def _cases(setting: Setting) -> Iterator[Case | tuple[Case, ...]]:
    yield from _table_cases(setting)
    groups = (tuple(_shape_cases(setting, *named)) for named in _SHAPES.items())
    if setting.emulated:  # only answers count there, and setting a group up costs more than they do
        yield tuple(chain.from_iterable(groups))
    else:
        yield from groups
        yield from _first_fits(setting)
        yield from _boosting_scripts(setting)


def _least_speedup(shape: str, results: Results) -> float:
    return min(results.speedup(f"{kind}-{shape}", CPU, SKLEARN) for kind in _MODELS)


def _over_xgboost(case: str, results: Results) -> float:
    return 1 / results.speedup(case, CPU, XGBOOST)


WORKLOAD = Workload(
    _cases,
    [
        *(
            over_fastest_peer(f"{kind} on {_FEW_ROWS:,} flights", f"{kind}-flights", 1)
            for kind in (*_MODELS, "boosting", "forest", "mlp")
        ),
        over_fastest_peer("boosting, one row", "boosting-one-row", 4),
        over_fastest_peer("logistic, one row", "logistic-one-row", 2),
        *(
            Target(f"{case}, time over {XGBOOST}'s", "≤", limit, partial(_over_xgboost, case))
            for case, limit in (("script", 1.1), ("script-fresh", 4))
        ),
        *(
            Target(f"{name}, slowest model, × {SKLEARN}", "≥", 1, partial(_least_speedup, name))
            for name in _SHAPES
        ),
    ],
)
