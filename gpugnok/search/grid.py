"""`gpugnok.GridSearch`."""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import islice
from typing import Any, Self

import numpy as np
from sklearn.base import MetaEstimatorMixin, clone
from sklearn.exceptions import FitFailedWarning, NotFittedError
from sklearn.metrics import f1_score, make_scorer, precision_score, recall_score
from sklearn.model_selection import ParameterGrid, ParameterSampler
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from gpugnok.config import is_count
from gpugnok.data.dataset import Dataset, contents
from gpugnok.data.inputs import as_host_array
from gpugnok.engine import progress
from gpugnok.engine.report import Report, new_run_id
from gpugnok.errors import InputError, warn
from gpugnok.estimators.arima import ARIMA
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.base import CompatibleEstimator, Estimator
from gpugnok.estimators.shared.encoded import FrameFeatures, categorical_columns, fit_features
from gpugnok.estimators.shared.predicting import Classifier
from gpugnok.estimators.shared.supervised import truth_and_weights
from gpugnok.search import results
from gpugnok.search.copied import CopiedTrials, scorer_for
from gpugnok.search.forecasting import ForecastTrials
from gpugnok.search.placed import PlacedTrials
from gpugnok.search.scheduler import Candidate, Scheduler
from gpugnok.search.trials import CrossValidation, SearchData, Trials, families

_ALGORITHM = "grid_search"
_RANDOM_DRAWS = 10
#: A search takes these of the greater label, where scikit-learn's scorers take the label 1.
_OF_ONE_CLASS = {"precision": precision_score, "recall": recall_score, "f1": f1_score}
#: Where no model of ours was refitted, these stand for its report.
_UNPLACED: dict[str, Any] = {"partitions": [], "shard_map_version": 0}
_PLACING = {"partitions": 1, "device": "auto"}


def _forwarded(name: str) -> Any:
    """The best model's method, where that kind of model has it."""

    def method(self: "GridSearch", *arguments: Any, **options: Any) -> Any:
        check_is_fitted(self)
        return getattr(self.best_estimator_, name)(*arguments, **options)

    def has(self: "GridSearch") -> bool:
        return bool(self.refit and getattr(getattr(self, "best_estimator_", self.estimator), name))

    method.__name__, method.__doc__ = name, f"The best model's `{name}`."
    return available_if(has)(method)


class GridSearch(MetaEstimatorMixin, CompatibleEstimator):
    """Try an estimator's parameters on rows that are placed once, and keep the best model.

    Parameters
    ----------
    estimator
        Ours, or any other in scikit-learn's style, which is given copies of the rows.
    param_grid : dict, or list of dicts
        Each parameter's values. A random search also takes SciPy distributions.
    scoring : str or function, optional
        As in scikit-learn. By default accuracy, R², the model's own `score`, or for series
        "neg_mean_absolute_error".
    cv : optional
        A share of the rows to hold out (0.2 by default), a number of folds, a splitter or a list
        of splits. Series hold out their last values.
    parallelism : int or "auto"
        How many models train at once. With 0 or "auto", as many as the hardware has room for.
    strategy : "grid" or "random"
    max_models : int, optional
        Try only this many candidates. A random search draws 10 by default.
    max_runtime_secs : float, optional
        Stop after this long, once a candidate has finished. The refit comes on top.
    refit : bool
        Train the best candidate on all the rows.
    random_state
        For the hold-out, the draws, and candidates that have no seed of their own.
    partitions, device
        Where given, these replace the estimator's.
    verbose : bool

    Attributes
    ----------
    cv_results_ : dict
        As in `GridSearchCV`, for the candidates that finished or failed, with each one's `error`.
    best_estimator_, best_params_, best_score_, best_index_, n_splits_, refit_time_
    report_
        Its iterations are candidates, and its traffic is that of the whole search.
    """

    def __init__(
        self,
        estimator: Any,
        param_grid: Any,
        *,
        scoring: Any = None,
        cv: Any = None,
        parallelism: int | str = 1,
        strategy: str = "grid",
        max_models: int | None = None,
        max_runtime_secs: float | None = None,
        refit: bool = True,
        random_state: Any = 0,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
    ) -> None:
        self.estimator = estimator
        self.param_grid = param_grid
        self.scoring = scoring
        self.cv = cv
        self.parallelism = parallelism
        self.strategy = strategy
        self.max_models = max_models
        self.max_runtime_secs = max_runtime_secs
        self.refit = refit
        self.random_state = random_state
        self.partitions = partitions
        self.device = device
        self.verbose = verbose

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        series: Any = None,
    ) -> Self:
        """The rows are as the estimator's `fit` takes them. `groups` goes to the splitter."""
        return self._fit(SearchData(X, y, sample_weight, groups, series))

    def _fit(self, data: SearchData) -> Self:
        if isinstance(self.estimator, type) or not hasattr(self.estimator, "get_params"):
            raise InputError(f"estimator must be a model, such as KMeans(); not {self.estimator!r}")
        began, seed = time.monotonic(), parameters.seed(self.random_state)
        parallelism, deadline = self._parallelism(), began + self._seconds()
        refit, settings = parameters.flag("refit", self.refit), self._settings(seed)
        records = [Candidate(self._candidate(own, seed)) for own in settings]
        losses: list[float] = []
        costs, run_id = results.Costs(), new_run_id()
        watcher = progress.Watcher(on_end=costs.add)

        trials = self._trials(records[0].model, data, seed)
        scheduler = Scheduler(trials, records, parallelism, watcher)
        with (
            progress.progress_bar(_ALGORITHM)
            if parameters.verbosity(self.verbose)
            else nullcontext()
        ):
            related = families([record.model for record in records], settings)
            scheduler.run(related, deadline, _announcer(records, run_id, losses))

        ended = [at for at, r in enumerate(records) if r.error or scheduler.finished(r)]
        table = results.table(
            [records[at] for at in ended], [settings[at] for at in ended], trials.folds
        )
        _complain(table)
        best = int(np.argmin(table["rank_test_score"]))
        fitted = {"best_params_": table["params"][best], "best_index_": best, "cv_results_": table}
        if refit:
            model, before = clone(records[ended[best]].model), time.monotonic()
            with progress.watching(watcher):
                trials.train(model, None)
            fitted |= {"best_estimator_": model, "refit_time_": time.monotonic() - before}

        own = getattr(fitted.get("best_estimator_"), "report_", None)
        facts = own.to_dict() if isinstance(own, Report) else _UNPLACED
        facts = facts | {
            "run_id": run_id,
            "algorithm": _ALGORITHM,
            "rows": trials.count,
            "iterations": len(losses),
            "loss": losses,
            "traffic": dict(costs.traffic),
            "converged": len(ended) == len(records),
            "seconds": time.monotonic() - began,
            "faults": scheduler.faults + costs.faults,
            "parallelism": scheduler.most,
        }
        for stale in ("best_estimator_", "refit_time_"):
            self.__dict__.pop(stale, None)
        self.__dict__.update(fitted, n_splits_=trials.folds, report_=Report(facts))
        self.best_score_ = float(table["mean_test_score"][best])
        return self

    best_estimator_: Any
    best_params_: dict[str, Any]
    cv_results_: dict[str, Any]
    report_: Report

    predict = _forwarded("predict")
    predict_proba = _forwarded("predict_proba")
    decision_function = _forwarded("decision_function")
    transform = _forwarded("transform")
    forecast = _forwarded("forecast")
    forecast_interval = _forwarded("forecast_interval")

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The best model's score on these rows, by the search's own `scoring`."""
        best, scoring = self._best(), self.scoring
        if isinstance(best, ARIMA):
            raise InputError("a search of ARIMA scores only what it holds out; see best_score_")
        if isinstance(best, Classifier) and scoring in list(_OF_ONE_CLASS):
            scoring = make_scorer(_OF_ONE_CLASS[scoring], pos_label=best.classes_[-1])
        if isinstance(X, Dataset) and contents(X).y is not None and scoring is not None:
            y, sample_weight = truth_and_weights(X, y, sample_weight)
        weights = None if sample_weight is None else as_host_array(sample_weight, "sample_weight")
        return scorer_for(best, scoring)(best, X, y, weights)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the best model, which is what `gpugnok.load` then gives."""
        self._best().save(path)

    def _best(self) -> Any:
        check_is_fitted(self)
        if not hasattr(self, "best_estimator_"):
            raise NotFittedError("this search kept no model; fit it with refit=True")
        return self.best_estimator_

    @property
    def classes_(self) -> Any:
        return self.best_estimator_.classes_

    @property
    def n_features_in_(self) -> int:
        return self.best_estimator_.n_features_in_

    @property
    def feature_names_in_(self) -> Any:
        return self.best_estimator_.feature_names_in_

    def __sklearn_tags__(self) -> Any:
        tags, inner = super().__sklearn_tags__(), get_tags(self.estimator)
        for name in ("estimator_type", "classifier_tags", "regressor_tags", "transformer_tags"):
            setattr(tags, name, getattr(inner, name))
        tags.input_tags, tags.target_tags = inner.input_tags, inner.target_tags
        return tags

    def _parallelism(self) -> int:
        given = self.parallelism
        if is_count(given):
            return int(given)
        if isinstance(given, bool) or given not in (0, "auto"):
            raise InputError(f"parallelism must be a count of models, 0 or 'auto'; not {given!r}")
        return 0

    def _seconds(self) -> float:
        given = self.max_runtime_secs
        return math.inf if given is None else parameters.positive("max_runtime_secs", given)

    def _settings(self, seed: int) -> list[dict[str, Any]]:
        most = None if self.max_models is None else parameters.count("max_models", self.max_models)
        if self.strategy not in ("grid", "random"):
            raise InputError(f"strategy must be 'grid' or 'random', not {self.strategy!r}")
        grids = [self.param_grid] if isinstance(self.param_grid, Mapping) else self.param_grid
        try:
            # As lists, the values are the same objects in every candidate that has them.
            grids = [{name: _listed(values) for name, values in g.items()} for g in grids]
            if self.strategy == "grid":
                settings = list(islice(ParameterGrid(grids), most))
            else:
                drawn = any(hasattr(values, "rvs") for grid in grids for values in grid.values())
                count = min(most or _RANDOM_DRAWS, math.inf if drawn else len(ParameterGrid(grids)))
                settings = list(ParameterSampler(grids, count, random_state=seed % 2**32))
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(f"param_grid must map names to lists of values: {error}") from None
        if not settings:
            raise InputError("param_grid has no candidates")
        known = self.estimator.get_params()
        for name in {name for own in settings for name in own}:
            if name not in known and "__" not in name:
                choices = ", ".join(sorted(known))
                raise InputError(f"param_grid names {name!r}, but the parameters are {choices}")
            if name in _PLACING and isinstance(self.estimator, Estimator):
                raise InputError(f"param_grid cannot vary {name!r}, as the rows are placed once")
        return settings

    def _candidate(self, settings: dict[str, Any], seed: int) -> Any:
        model = clone(self.estimator).set_params(**clone(settings, safe=False))
        own, changes = model.get_params(), {}
        for name, value in own.items():
            last = name.rpartition("__")[2]
            if last in _PLACING and getattr(self, last) != _PLACING[last]:
                changes[name] = getattr(self, last)
            elif last == "random_state" and value is None:
                changes[name] = seed % 2**32
        if isinstance(model, Estimator):
            changes["verbose"] = False
        return model.set_params(**changes)

    def _trials(self, first: Any, data: SearchData, seed: int) -> Trials:
        if isinstance(first, ARIMA):
            labels = [given for given in (data.y, data.series) if given is not None] or [None]
            if data.sample_weight is not None or data.groups is not None or len(labels) > 1:
                raise InputError("a search of ARIMA takes the values, and `series`; nothing more")
            return ForecastTrials(data.X, labels[0], self.scoring, self.cv)
        if data.series is not None:
            raise InputError("`series` is only for a search of ARIMA")
        kind = PlacedTrials if isinstance(first, Estimator) else CopiedTrials
        return kind(first, data, CrossValidation(self.scoring, self.cv, seed))


@categorical_columns.register
def _(search: GridSearch) -> Sequence[Any]:
    if "categorical_features" in search.param_grid:
        raise InputError("categorical_features cannot vary here, as the columns are read once")
    return categorical_columns(search.estimator)


@fit_features.register
def _(search: GridSearch, features: FrameFeatures, y: Any) -> Any:
    search._fit(SearchData(features.frame, y, features.weights, features=features))
    return search.best_estimator_ if search.refit else search


def _listed(values: Any) -> Any:
    if isinstance(values, np.ndarray) and values.ndim == 1:
        return values.tolist()
    return list(values) if isinstance(values, range) else values


def _announcer(records: list[Candidate], run_id: str, losses: list[float]) -> Callable[[int], None]:
    """Each candidate that ends is an iteration, and its loss is the best score so far, negated."""

    def announce(member: int) -> None:
        record = records[member]
        own = math.nan if record.error else -np.mean([r.score for r in record.results.values()])
        losses.append(float(np.fmin(own, losses[-1] if losses else math.nan)))
        now = run_id, _ALGORITHM, len(losses), len(records), losses[-1]
        progress.announce(progress.Progress(*now))

    return announce


def _complain(table: dict[str, Any]) -> None:
    failed = [
        (own, error) for own, error in zip(table["params"], table["error"], strict=True) if error
    ]
    first = "the first is {}: {}".format(*failed[0]) if failed else "every score is NaN"
    if np.isnan(table["mean_test_score"]).all():
        raise InputError(f"none of the {len(table['params']):,} candidates has a score; {first}")
    if failed:
        summary = f"{len(failed):,} of {len(table['params']):,} candidates failed; {first}"
        warn(f"{summary}. `cv_results_`, or trials(…) in SQL, has them all", FitFailedWarning)
