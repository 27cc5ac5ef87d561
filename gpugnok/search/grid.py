"""`gpugnok.GridSearch`."""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import islice
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import FitFailedWarning
from sklearn.metrics import make_scorer
from sklearn.model_selection import ParameterGrid, ParameterSampler
from sklearn.utils import get_tags

from gpugnok.config import is_count
from gpugnok.data.dataset import Dataset, contents
from gpugnok.data.inputs import as_host_array
from gpugnok.engine import progress
from gpugnok.engine.report import Report, new_run_id
from gpugnok.errors import InputError, warn
from gpugnok.estimators.arima import ARIMA
from gpugnok.estimators.interface import takes_offset
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.base import Estimator
from gpugnok.estimators.shared.encoded import FrameFeatures, categorical_columns, fit_features
from gpugnok.estimators.shared.predicting import Classifier
from gpugnok.estimators.shared.supervised import truth_and_weights
from gpugnok.search import results
from gpugnok.search.best_model import BestModelMethods
from gpugnok.search.copied import CopiedTrials, scorer_for
from gpugnok.search.forecasting import ForecastTrials
from gpugnok.search.placed import PlacedTrials
from gpugnok.search.scheduler import Candidate, Scheduler
from gpugnok.search.scorers import OF_ONE_CLASS
from gpugnok.search.selection import Selection
from gpugnok.search.trials import CrossValidation, SearchData, Trials, families

_ALGORITHM = "grid_search"
_MOST_CANDIDATES = 1_000_000
_RANDOM_DRAWS = 10
#: Where no model of ours was refitted, these stand for its report.
_UNPLACED: dict[str, Any] = {"partitions": [], "shard_map_version": 0}
_PLACING = {"partitions": 1, "device": "auto"}


class GridSearch(BestModelMethods):
    """Search an estimator's parameters by validation, and keep the best model.

    For gpugnok's estimators, the rows are placed on the devices once. Candidates share the work
    that they have in common, such as bins, moments and the first trees of an ensemble, and several
    may train at once. No score depends on the parallelism or on the other candidates.

    Parameters
    ----------
    estimator : estimator object
        The model to tune: one of gpugnok's, or any other in scikit-learn's style. Another library's
        estimator gets copies of the rows, and shares no work.
    param_grid : dict or list of dict
        Maps each parameter's name to a list of values to try. A list of such dicts searches each of
        them. A random search also takes SciPy distributions as values.
    scoring : str, callable, list, dict or None, default=None
        The name of one of scikit-learn's scorers, or a function of `(estimator, X, y)`; higher is
        better. None means accuracy for a classifier, R² for a regressor, "neg_mean_absolute_error"
        for `ARIMA`, and otherwise the estimator's own `score`. For several metrics, give a list of
        names, or a dict from names of your own to scorers.
    cv : float, int, splitter, iterable of splits or None, default=None
        How rows are held out. A float is a share that is held out once, at random; None means 0.2.
        An int is a number of folds, which are not shuffled, and are stratified for a classifier. A
        scikit-learn splitter, or pairs of training and validation row numbers, give the folds
        directly. `ARIMA` takes only a share or a number of folds, and holds out the last values of
        each series.
    parallelism : int or "auto", default=1
        How many models train at once. 0 or "auto" means as many as the hardware and its free memory
        have room for.
    strategy : {"grid", "random"}, default="grid"
        Whether to try the combinations in `param_grid` in order, or to draw them at random.
    max_models : int or None, default=None
        The maximum number of candidates. None means the whole grid, or 10 for a random search.
    max_runtime_secs : float or None, default=None
        Stop after this many seconds, once at least one candidate has finished. The refit takes
        further time. None sets no limit.
    refit : bool, str or callable, default=True
        Whether to train the best candidate on all the rows. `predict`, `score`, `save` and the like
        need this. With several metrics, give the name of the one that chooses the best, or False. A
        function takes `cv_results_` and returns the best row.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=0
        Seeds the hold-out, the draws of a random search, and the candidates that have no seed of
        their own.
    partitions : int or "auto", default=1
        How many pieces the rows are split into; "auto" is one for each GPU. Any value but the
        default replaces the estimator's own.
    device : str, default="auto"
        Where to run, such as "cpu", "cuda" or "cuda:0,2". Any value but the default replaces the
        estimator's own.
    verbose : bool or int, default=False
        Whether to draw a progress bar on standard error.
    n_jobs : int or None, default=None
        The CPU threads of the whole search. None or a negative number takes the `threads` setting,
        which by default is all cores. `parallelism` sets how many models share them.
    pre_dispatch : int or str, default="2*n_jobs"
        Accepted for scikit-learn's sake, and unused.
    error_score : float, "raise" or None, default=None
        The scores of a candidate that fails; None means NaN. It is ranked last whatever they are.
        "raise" stops the search with the first error.
    return_train_score : bool, default=False
        Whether `cv_results_` also has the scores on each fold's training rows. Not for `ARIMA`.

    Attributes
    ----------
    cv_results_ : dict
        A column for each key and a row for each candidate that finished or failed, laid out as in
        scikit-learn's `GridSearchCV`. The further key "error" has None, or the reason why the
        candidate failed.
    best_estimator_ : estimator object
        The best candidate, trained on all the rows. Present only if `refit` is true.
    best_params_ : dict
        The best candidate's values from `param_grid`.
    best_score_ : float
        The best candidate's mean validation score. Absent if `refit` is a function. With several
        metrics and `refit=False`, there are no `best_` attributes.
    best_index_ : int
        The best candidate's row in `cv_results_`.
    n_splits_ : int
        The number of folds; 1 for a single hold-out.
    refit_time_ : float
        The seconds taken to train `best_estimator_`. Present only if `refit` is true.
    classes_ : ndarray of shape (n_classes,)
        The class labels of `best_estimator_`, if it is a classifier.
    multimetric_ : bool
        Whether `scoring` is a list or a dict.
    n_features_in_ : int
        The number of columns seen by `best_estimator_`.
    feature_names_in_ : ndarray of shape (n_features,)
        The names of those columns, if they had names.
    report_ : Report
        Where the search ran and what it cost. Its iterations are candidates, and its traffic is
        that of the whole search. Print it, or call its `to_dict`.

    Examples
    --------
    >>> import numpy as np
    >>> import gpugnok as gg
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> y = X @ [2.0, -1.0]
    >>> search = gg.GridSearch(gg.LinearRegression(), {"alpha": [0.01, 100.0]}, cv=3)
    >>> search.fit(X, y).best_params_
    {'alpha': 0.01}
    >>> search.predict([[2.0, 1.0]]).round(2)
    array([3.])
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
        refit: bool | str | Callable[[dict[str, Any]], int] = True,
        random_state: Any = 0,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
        n_jobs: int | None = None,
        pre_dispatch: int | str = "2*n_jobs",
        error_score: float | str | None = None,
        return_train_score: bool = False,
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
        self.n_jobs = n_jobs
        self.pre_dispatch = pre_dispatch
        self.error_score = error_score
        self.return_train_score = return_train_score

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        series: Any = None,
        time: Any = None,
        regressors: Any = None,
        offset: Any = None,
    ) -> Self:
        """Train and score the candidates, and refit the best.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Training rows, as the estimator's `fit` takes them; for `ARIMA`, the values. Only
            gpugnok's estimators take a `Dataset`.
        y : array-like of shape (n_samples,) or (n_samples, n_targets), default=None
            The targets, if the estimator takes any. May be omitted if `X` is a `Dataset` with a
            label.
        sample_weight : array-like of shape (n_samples,), default=None
            A non-negative weight for each row. It applies to training, and to scoring if the metric
            takes weights.
        groups : array-like of shape (n_samples,), default=None
            Each row's group, for a splitter that reads groups, such as `GroupKFold`.
        series : array-like of shape (n_samples,), default=None
            For `ARIMA` only: the key of the series that each value belongs to.
        time : array-like of shape (n_samples,), default=None
            For `ARIMA` only: each value's time. By default, the values' pandas index of dates.
        regressors : array-like or DataFrame of shape (n_samples, n_regressors), default=None
            For `ARIMA` only: what its `fit` takes as `X`.
        offset : array-like of shape (n_samples,), default=None
            For a model that takes one: a known part of each row's raw score. It applies to training
            and to scoring.

        Returns
        -------
        self : object
            The fitted search.

        Raises
        ------
        InputError
            If the input or a parameter is invalid, or no candidate has a score.

        Warns
        -----
        FitFailedWarning
            Once, if some candidates failed. They are ranked last in `cv_results_`.
        """
        return self._fit(
            SearchData(X, y, sample_weight, groups, series, time, regressors, offset=offset)
        )

    def _fit(self, data: SearchData) -> Self:
        with parameters.threads(self.n_jobs):
            return self._search(data)

    def _search(self, data: SearchData) -> Self:
        if isinstance(self.estimator, type) or not hasattr(self.estimator, "get_params"):
            raise InputError(f"estimator must be a model, such as KMeans(); not {self.estimator!r}")
        began, seed = time.monotonic(), parameters.seed(self.random_state)
        parallelism, deadline = self._parallelism(), began + self._seconds()
        selection, settings = Selection.of(self.scoring, self.refit), self._settings(seed)
        train_scores = parameters.flag("return_train_score", self.return_train_score)
        error_score = self._error_score()
        records = [Candidate(self._candidate(own, seed)) for own in settings]
        losses: list[float] = []
        costs, run_id = results.Costs(), new_run_id()
        callback = progress.Callback(on_end=costs.add)

        trials = self._trials(
            records[0].model, data, CrossValidation([*selection.scorings.values()], self.cv, seed)
        )
        scheduler = Scheduler(trials, records, parallelism, callback, train_scores)
        watched = [*selection.scorings].index(selection.watched)
        announce = _announcer(records, run_id, losses, watched, self.error_score == "raise")
        with (
            progress.progress_bar(_ALGORITHM)
            if parameters.verbosity(self.verbose)
            else nullcontext()
        ):
            related = families([record.model for record in records], settings)
            scheduler.run(related, deadline, announce)

        ended = [at for at, r in enumerate(records) if r.error or scheduler.finished(r)]
        table = results.table(
            [records[at] for at in ended],
            [settings[at] for at in ended],
            trials.folds,
            [*selection.scorings],
            train_scores,
            error_score,
        )
        _complain(table, selection.watched)
        fitted: dict[str, Any] = selection.best(table) | {"cv_results_": table}
        if self.refit:
            best = fitted["best_index_"]
            model, before = clone(records[ended[best]].model), time.monotonic()
            with progress.with_callback(callback):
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
        for stale in (
            "best_estimator_",
            "refit_time_",
            "best_index_",
            "best_params_",
            "best_score_",
        ):
            self.__dict__.pop(stale, None)
        self.__dict__.update(fitted, n_splits_=trials.folds, report_=Report(facts))
        return self

    best_params_: dict[str, Any]
    best_score_: float
    cv_results_: dict[str, Any]
    report_: Report

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Score the best model on `X`, by the search's own `scoring`.

        A search of `ARIMA` scores only the values that it holds out; see `best_score_`.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.
        y : array-like of shape (n_samples,) or (n_samples, n_targets), default=None
            The true targets, if the metric needs any. May be omitted if `X` is a `Dataset` with a
            label.
        sample_weight : array-like of shape (n_samples,), default=None
            A non-negative weight for each row; None weighs all rows equally. A `Dataset` carries
            its own weights.

        Returns
        -------
        score : float
            The score; higher is better.
        """
        best, selection = self._best(), Selection.of(self.scoring, self.refit)
        if selection.metric is None:
            raise InputError("with several metrics, score needs refit to name one of them")
        scoring = selection.scorings[selection.metric]
        if isinstance(best, ARIMA):
            raise InputError("a search of ARIMA scores only what it holds out; see best_score_")
        if isinstance(best, Classifier) and scoring in list(OF_ONE_CLASS):
            scoring = make_scorer(OF_ONE_CLASS[scoring], pos_label=best.classes_[-1])
        if isinstance(X, Dataset) and contents(X).y is not None and scoring is not None:
            y, sample_weight = truth_and_weights(X, y, sample_weight)
        weights = None if sample_weight is None else as_host_array(sample_weight, "sample_weight")
        return scorer_for(best, scoring)(best, X, y, weights)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the best model to one safetensors file.

        `gpugnok.load` then gives that model, not the search. The model must be one of gpugnok's.

        Parameters
        ----------
        path : str or path-like
            The file to write. An existing file is replaced.
        """
        self._best().save(path)

    @property
    def multimetric_(self) -> bool:
        return "mean_test_score" not in self.cv_results_ or isinstance(self.scoring, Mapping)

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

    def _error_score(self) -> float:
        if isinstance(self.error_score, Real):
            return float(self.error_score)
        if self.error_score not in (None, "raise"):
            raise InputError(f"error_score must be a number or 'raise', not {self.error_score!r}")
        return math.nan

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
                ParameterGrid(grids)  # checks their form
                count = _checked_count(min(most or math.inf, _size(grids)))
                # The first candidates use only the first values, and a range may be very long.
                firsts = [{name: values[:count] for name, values in g.items()} for g in grids]
                settings = list(islice(ParameterGrid(firsts), count))
            else:
                drawn = any(hasattr(values, "rvs") for grid in grids for values in grid.values())
                size = math.inf if drawn else len(ParameterGrid(grids))
                count = _checked_count(min(most or _RANDOM_DRAWS, size))
                settings = list(ParameterSampler(grids, count, random_state=seed % 2**32))
        except InputError:
            raise
        except (AttributeError, OverflowError, TypeError, ValueError) as error:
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

    def _trials(self, first: Any, data: SearchData, validation: CrossValidation) -> Trials:
        if data.offset is not None and not takes_offset(first):
            raise InputError(f"a search of {type(first).__name__} takes no offset")
        if isinstance(first, ARIMA):
            if self.return_train_score:
                raise InputError("return_train_score is not for ARIMA; add the metric 'neg_aicc'")
            return ForecastTrials(first, data, validation.scorings, self.cv)
        for name in ("series", "time", "regressors"):
            if getattr(data, name) is not None:
                raise InputError(f"`{name}` is only for a search of ARIMA")
        kind = PlacedTrials if isinstance(first, Estimator) else CopiedTrials
        return kind(first, data, validation)


@categorical_columns.register
def _(search: GridSearch) -> Sequence[Any]:
    if "categorical_features" in search.param_grid:
        raise InputError("categorical_features cannot vary here, as the columns are read once")
    return categorical_columns(search.estimator)


@fit_features.register
def _(search: GridSearch, features: FrameFeatures, y: Any) -> Any:
    search._fit(
        SearchData(features.frame, y, features.weights, features=features, offset=features.offsets)
    )
    return search.best_estimator_ if search.refit else search


def _listed(values: Any) -> Any:
    if isinstance(values, np.ndarray) and values.ndim == 1:
        return values.tolist()
    return list(values) if isinstance(values, range) and not values[_MOST_CANDIDATES:] else values


def _size(grids: list[Any]) -> int:
    """`len(ParameterGrid(grids))`, which would overflow."""
    return sum(math.prod(map(len, grid.values())) for grid in grids)


def _checked_count(count: float) -> int:
    if count > _MOST_CANDIDATES:
        raise InputError(
            f"the search has {count:,} candidates, and the limit is {_MOST_CANDIDATES:,}; "
            'set a lower max_models, and strategy="random" to draw them from the whole grid'
        )
    return int(count)


def _announcer(
    records: list[Candidate], run_id: str, losses: list[float], metric: int, raises: bool
) -> Callable[[int], None]:
    """Each candidate that ends is an iteration, and its loss is the best score so far, negated."""

    def announce(member: int) -> None:
        record = records[member]
        if record.error and raises:
            raise record.error
        scores = [result.scores[metric] for result in record.results.values()]
        own = math.nan if record.error else -np.mean(scores)
        losses.append(float(np.fmin(own, losses[-1] if losses else math.nan)))
        now = run_id, _ALGORITHM, len(losses), len(records), losses[-1]
        progress.announce(progress.Progress(*now))

    return announce


def _complain(table: dict[str, Any], metric: str) -> None:
    failed = [
        (own, error) for own, error in zip(table["params"], table["error"], strict=True) if error
    ]
    first = "the first is {}: {}".format(*failed[0]) if failed else "every score is NaN"
    if len(failed) == len(table["params"]) or np.isnan(table[f"mean_test_{metric}"]).all():
        raise InputError(f"none of the {len(table['params']):,} candidates has a score; {first}")
    if failed:
        summary = f"{len(failed):,} of {len(table['params']):,} candidates failed; {first}"
        warn(f"{summary}. `cv_results_`, or trials(…) in SQL, has them all", FitFailedWarning)
