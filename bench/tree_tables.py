"""Boosting and forests on real tables, and on one far wider than it is long."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

import gpugnok as gg
from bench import linear_fits as fits
from bench import real_tables
from bench.peers import trees as peers
from bench.peers.trees import LIGHTGBM, QUANTISED, XGBOOST, Fitted
from bench.real_tables import Split, Table
from bench.results import NotMeasured, Results
from bench.rows import DTYPE
from bench.setting import Setting, require
from bench.spec import (
    CPU,
    INTELEX,
    SKLEARN,
    Answer,
    Call,
    Case,
    Contender,
    Target,
    over_fastest_peer,
)
from gpugnok.arrays import Array

_WIDE_ROWS, _WIDE_COLUMNS, _WIDE_HELD_OUT = 200, 20_000, 1000
_EXPLAINED_ROWS = 500
_LEAVES = 31


@dataclass(frozen=True)
class _TableJob(fits.Job):
    rows: Table

    @cached_property
    def y(self) -> Array:
        return self.rows.y


@dataclass(frozen=True)
class Ensemble:
    title: str
    #: Takes the table's task, the number of trees and their depth.
    ours: Callable[[str, int, int], Any]
    peers: Mapping[str, Callable[[fits.Job, int, int], Call]]
    trees: int
    depth: int
    #: This only catches a fit gone wrong, as a peer past it gets no time. Targets judge quality.
    tolerance: float = 0.03

    def prepare(self, name: str, table: Table) -> Call:
        """A call that fits with this contender, and gives a `Fitted`."""
        X, y = table.X, table.y
        if name != CPU:
            return self.peers[name](_TableJob(table), self.trees, self.depth)

        def call() -> Fitted:
            model = self.ours(table.task, self.trees, self.depth).fit(X, y)
            predict = model.predict_proba if table.task == "classes" else model.predict
            return Fitted(predict, model.report_.to_dict()["iterations"])

        return call

    def case(self, name: str, table: Table) -> Case:
        def answer(fitted: Fitted) -> Answer:
            return Answer({}, fitted.trees, quality=table.quality(fitted.predict(table.X_test)))

        contenders = [
            Contender(n, "ours" if n == CPU else "peer", "host", partial(self.prepare, n, table))
            for n in (CPU, *self.peers)
        ]
        title = f"{self.title} of depth {self.depth}; {table.title}"
        # On few rows, which split wins is more a matter of chance.
        tolerance = self.tolerance * (3 if table.setting.quick else 1)
        return Case(name, title, table, contenders, answer, {table.metric: tolerance}, self.trees)


def _boosting(task: str, trees: int, depth: int, leaves: int | None = None) -> Any:
    kind = gg.GradientBoostingClassifier if task == "classes" else gg.GradientBoostingRegressor
    return kind(
        n_estimators=trees,
        max_depth=depth,
        max_leaf_nodes=leaves,
        learning_rate=peers.LEARNING_RATE,
        l2_regularization=peers.PENALTY,
        min_samples_leaf=1,
        max_bins=peers.BINS,
        random_state=0,
        device="cpu",
    )


def _forest(_: str, trees: int, depth: int) -> Any:
    return gg.RandomForestClassifier(
        trees, max_depth=depth, max_bins=peers.BINS, random_state=0, device="cpu"
    )


BOOSTING = Ensemble(
    "boosted trees",
    _boosting,
    {
        XGBOOST: peers.xgboost,
        LIGHTGBM: peers.lightgbm,
        QUANTISED: partial(peers.lightgbm, quantised=True),
        SKLEARN: peers.sklearn_boosting,
    },
    trees=100,
    depth=6,
)
#: No tree of so many leaves can be deeper, so the depth is no limit.
BEST_FIRST = Ensemble(
    f"boosted trees, best first to {_LEAVES} leaves,",
    partial(_boosting, leaves=_LEAVES),
    {LIGHTGBM: partial(peers.lightgbm, leaves=_LEAVES)},
    trees=100,
    depth=_LEAVES - 1,
)
FOREST = Ensemble(
    "a forest",
    _forest,
    {SKLEARN: peers.sklearn_forest, INTELEX: peers.intelex_forest},
    trees=50,
    depth=16,
)

_CASES: Mapping[str, tuple[Ensemble, Callable[[Setting], Table]]] = {
    "boosting-flights": (BOOSTING, lambda s: real_tables.flights(s, "frame")),
    "boosting-regression": (BOOSTING, lambda s: real_tables.flights(s, "frame", "regression")),
    "boosting-adult": (BOOSTING, lambda s: real_tables.adult(s, "frame")),
    "boosting-adult-one-hot": (BOOSTING, lambda s: real_tables.adult(s, "one-hot")),
    "boosting-letter": (BOOSTING, real_tables.letter),
    "forest-letter": (FOREST, real_tables.letter),
    "forest-adult-one-hot": (FOREST, lambda s: real_tables.adult(s, "one-hot")),
}
_BEST_FIRST_CASES = {
    f"best-first-{table}": (BEST_FIRST, _CASES[f"boosting-{table}"][1])
    for table in ("flights", "adult", "letter")
}


def _wide_table(setting: Setting) -> Table:
    """Gaussian columns, of which two hold all the signal."""
    generator, width = np.random.default_rng(0), setting.rows(_WIDE_COLUMNS)
    X = generator.standard_normal((_WIDE_ROWS + _WIDE_HELD_OUT, width), DTYPE)
    y = (3 * X[:, 0] + X[:, 1] + generator.standard_normal(len(X)) > 0).astype(np.int32)
    split = Split(X[:_WIDE_ROWS], y[:_WIDE_ROWS], X[_WIDE_ROWS:], y[_WIDE_ROWS:])
    return Table(setting, _WIDE_ROWS, width, title="Gaussian", split=split, real=False)


def _explanation_case(table: Table) -> Case:
    """Each library explains its own model, so the AUC of the values' sums must agree."""
    shape = BOOSTING.trees, BOOSTING.depth

    def ours() -> Call:
        X, model = table.X_test[:_EXPLAINED_ROWS], _boosting(table.task, *shape)
        model.fit(table.X, table.y)
        return lambda: model.explain(X).values

    def xgboost() -> Call:
        X, threads = table.X_test[:_EXPLAINED_ROWS], table.setting.threads
        model = peers.xgboost_model(table.y, *shape, threads).fit(table.X, table.y)
        booster, matrix = model.get_booster(), require("xgboost").DMatrix
        return lambda: booster.predict(
            matrix(X, enable_categorical=True, nthread=threads), pred_contribs=True
        )[:, :-1]

    def answer(values: Array) -> Answer:
        return Answer({}, quality=table.quality(values.sum(axis=1)))

    contenders = [Contender(CPU, "ours", "host", ours), Contender(XGBOOST, "peer", "host", xgboost)]
    title = f"SHAP values of {_EXPLAINED_ROWS:,} held-out rows; {table.title}"
    return Case("explain-adult", title, table, contenders, answer, {"AUC": BOOSTING.tolerance})


def cases(setting: Setting) -> Iterator[Case]:
    for name, (ensemble, read) in {**_CASES, **_BEST_FIRST_CASES}.items():
        yield ensemble.case(name, read(setting))
    yield _explanation_case(real_tables.adult(setting, "frame"))
    if not setting.emulated:
        few_trees = replace(BOOSTING, trees=20, tolerance=0.05)
        yield few_trees.case("boosting-wide", _wide_table(setting))


def _shortfall(case: str, rivals: tuple[str, ...], results: Results) -> float:
    """Behind the worst of the rivals; for RMSE, as a share."""
    ((metric, own),) = results.entry(case, CPU).quality.items()
    theirs = [q for name in rivals if (q := results.entry(case, name).quality[metric]) is not None]
    if own is None or not theirs:
        raise NotMeasured(f"the {metric} is not finite")
    return own / max(theirs) - 1 if metric == "RMSE" else min(theirs) - own


def _quality_target(case: str, most: float, *rivals: str) -> Target:
    return Target(f"{case}, quality lost", "≤", most, partial(_shortfall, case, rivals))


TARGETS = [
    *(over_fastest_peer(case, case, 1.5) for case in (*_CASES, "boosting-wide")),
    over_fastest_peer("explain-adult", "explain-adult", 2),
    *(
        _quality_target(case, 0.005, *([SKLEARN] if ensemble is FOREST else [XGBOOST, LIGHTGBM]))
        for case, (ensemble, _) in _CASES.items()
    ),
    *(over_fastest_peer(case, case, 1) for case in _BEST_FIRST_CASES),
    *(_quality_target(case, 0.003, LIGHTGBM) for case in _BEST_FIRST_CASES),
]
