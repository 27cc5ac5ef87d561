"""Grid search: against `GridSearchCV` over XGBoost, and in parallel against one at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.model_selection import GridSearchCV, StratifiedKFold

import gpugnok as gg
from bench import linear_fits as fits
from bench import real_tables, tree_tables
from bench.peers import trees as peers
from bench.results import Results
from bench.rows import Rows
from bench.setting import NotRun, Setting, require
from bench.spec import (
    CPU,
    TRANSFER,
    Answer,
    Call,
    Case,
    Contender,
    Target,
    Workload,
    over_fastest_peer,
)
from bench.workloads.trees import label

SEQUENTIAL, XGBOOST = "gpugnok CPU, one at a time", "GridSearchCV, XGBoost"
LIGHTGBM = "GridSearchCV, LightGBM"

_AIRLINE_ROWS, _FOLDS = 43_978, 3


def _answer(found: Any) -> Answer:
    traffic = found.report_.to_dict()["traffic"] if isinstance(found, gg.GridSearch) else None
    scores = found.cv_results_["mean_test_score"]
    return Answer({"best": found.best_score_, "scores": scores}, None, traffic)


def _ours(setting: Setting, search: Callable[..., Call]) -> list[Contender]:
    return [
        Contender(CPU, "ours", "host", partial(search, parallelism=0, device="cpu")),
        Contender(SEQUENTIAL, "ours", "host", partial(search, parallelism=1, device="cpu")),
        Contender(TRANSFER, "ours", "device", lambda: search(parallelism=0, **setting.placement)),
    ]


def _airlines_case(setting: Setting) -> Case:
    """US flights of 1987 to 2008: the ASA Data Expo 2009, as sampled by H2O."""
    grid = {"n_estimators": [1, 5, 50, 100], "max_depth": [5, 10, 15]}
    # The file is in order of date. Unshuffled folds would be of unseen years, and AUC mere noise.
    folds = StratifiedKFold(_FOLDS, shuffle=True, random_state=0)
    shared: dict[str, Any] = {"param_grid": grid, "scoring": "roc_auc", "cv": folds}

    def table() -> tuple[Any, Any]:
        if setting.emulated or setting.quick:
            raise NotRun("it has only its full size")
        frame = require("pandas").read_parquet(real_tables.optional_file("airlines.parquet"))
        return frame.iloc[:, :4], np.unique(frame["IsDepDelayed"], return_inverse=True)[1]

    def ours(**placement: Any) -> Call:
        # These are XGBoost's defaults, but for its least hessian, which we have no setting for.
        model = gg.GradientBoostingClassifier(
            learning_rate=0.3, l2_regularization=1, min_samples_leaf=1
        )
        return partial(gg.GridSearch(model, **shared, **placement).fit, *table())

    def xgboost(jobs: int) -> Call:
        model = require("xgboost").XGBClassifier(n_jobs=setting.threads // jobs)
        return partial(GridSearchCV(model, **shared, n_jobs=jobs).fit, *table())

    contenders = [
        *_ours(setting, ours),
        Contender(XGBOOST, "peer", "host", partial(xgboost, 1)),
        Contender(f"{XGBOOST}, jobs", "peer", "host", partial(xgboost, setting.threads)),
    ]
    rows, title = Rows(setting, _AIRLINE_ROWS, 4), f"12 boosted models, {_FOLDS} folds"
    # An AUC is at most 1, so this share of it is within 0.005.
    return Case("airlines", title, rows, contenders, _answer, {"best": 0.005})


def _table_case(name: str, table: real_tables.Table) -> Case:
    trees, depth, threads = 30, 6, table.setting.threads
    grid = {"max_depth": [4, depth], "learning_rate": [0.1, 0.3]}
    folds = StratifiedKFold(_FOLDS, shuffle=True, random_state=0)
    shared: dict[str, Any] = {"param_grid": grid, "scoring": "roc_auc", "cv": folds}

    def ours() -> Call:
        model = tree_tables.BOOSTING.ours(table.task, trees, depth)
        return partial(gg.GridSearch(model, **shared, device="cpu").fit, table.X, table.y)

    def peer(name: str, jobs: int) -> Call:
        X, y = table.X, table.y
        make = partial(peers.xgboost_model, y) if name == XGBOOST else peers.lightgbm_model
        search = GridSearchCV(make(trees, depth, threads // jobs), **shared, n_jobs=jobs)
        return partial(search.fit, X, y)

    def answer(found: Any) -> Answer:
        return Answer({"best": found.best_score_}, quality=table.score(found.best_estimator_))

    contenders = [
        Contender(CPU, "ours", "host", ours),
        *(
            Contender(library + suffix, "peer", "host", partial(peer, library, jobs))
            for library in (XGBOOST, LIGHTGBM)
            for suffix, jobs in (("", 1), (", jobs", threads))
        ),
    ]
    title = f"4 boosted models, {_FOLDS} folds; {table.title}"
    return Case(name, title, table, contenders, answer, {"best": 0.01, "AUC": 0.02})


def _case(name: str, job: fits.Job, model: Any, grid: dict[str, Any], scoring: str) -> Case:
    setting = job.rows.setting
    if setting.emulated:
        grid = {key: values[:1] for key, values in grid.items()}

    def ours(**placement: Any) -> Call:
        search = gg.GridSearch(model, grid, scoring=scoring, **placement)
        return partial(search.fit, job.rows.host, job.y)

    title = f"{np.prod([len(values) for values in grid.values()])} × {type(model).__name__}"
    # A device has its own exponential, so a near tie between splits may go the other way.
    return Case(name, title, job.rows, _ours(setting, ours), _answer, {"scores": 1e-3})


def _cases(setting: Setting) -> Iterator[Case]:
    yield _table_case("adult", real_tables.adult(setting, "frame"))
    yield _airlines_case(setting)
    small = fits.Job(Rows(setting, setting.rows(30_000), 8, fits.round_cloud), label)
    grid = {
        "max_depth": [3, 4, 5, 6],
        "learning_rate": [0.05, 0.1, 0.2, 0.4],
        "min_samples_leaf": [1, 10, 30, 100],
    }
    boosting = gg.GradientBoostingClassifier(n_estimators=setting.iterations(20))
    yield _case("small", small, boosting, grid, "roc_auc")
    rows = Rows(setting, setting.rows(500_000), fits.WIDTH, fits.round_cloud)
    penalties = np.logspace(-4, 4, 16).tolist()
    logistic, ridge = gg.LogisticRegression(), gg.LinearRegression()
    yield _case("logistic", fits.Job(rows, label), logistic, {"C": penalties}, "neg_log_loss")
    yield _case("ridge", fits.Job(rows, fits.noisy_score), ridge, {"alpha": penalties}, "r2")


def _over_sequential(case: str, results: Results) -> float:
    return results.speedup(case, CPU, SEQUENTIAL)


WORKLOAD = Workload(
    _cases,
    [
        over_fastest_peer("CPU adult", "adult", 2),
        Target(
            f"CPU airlines, × {XGBOOST}",
            *("≥", 2, lambda r: r.speedup("airlines", CPU, XGBOOST, f"{XGBOOST}, jobs")),
        ),
        Target("CPU 64 small, × one at a time", "≥", 1.5, partial(_over_sequential, "small")),
        *(
            Target(f"CPU {case}, × one at a time", "≥", 1, partial(_over_sequential, case))
            for case in ("airlines", "logistic", "ridge")
        ),
    ],
)
