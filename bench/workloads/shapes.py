"""The shapes that users bring, on the CPU: few rows, frames, 4 and 1,000 columns, float64, and the
first fit in a new process."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import gpugnok as gg
from bench import linear_fits as fits
from bench.results import Results
from bench.rows import DTYPE, Rows
from bench.setting import Setting, require
from bench.spec import CPU, SKLEARN, Answer, Call, Case, Clocked, Contender, Target, Workload
from gpugnok.arrays import Array, DType

_CLUSTERS, _ITERATIONS, _COMPONENTS = 8, 10, 3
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
    groups = (tuple(_shape_cases(setting, *named)) for named in _SHAPES.items())
    if setting.emulated:  # only answers count there, and setting a group up costs more than they do
        yield tuple(chain.from_iterable(groups))
    else:
        yield from groups
        yield from _first_fits(setting)


def _least_speedup(shape: str, results: Results) -> float:
    return min(results.speedup(f"{kind}-{shape}", CPU, SKLEARN) for kind in _MODELS)


WORKLOAD = Workload(
    _cases,
    [
        Target(f"{name}, slowest model, × {SKLEARN}", "≥", 1, partial(_least_speedup, name))
        for name in _SHAPES
    ],
)
