"""Trials of other estimators, such as pipelines. They know no masks, so each fit gets a copy."""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from inspect import signature
from typing import Any

from sklearn.base import is_classifier
from sklearn.metrics import check_scoring, get_scorer_names

from gpugnok.arrays import Array
from gpugnok.config import current_config
from gpugnok.data.inputs import as_host_array, on_host
from gpugnok.data.selection import rereadable, row_count, take
from gpugnok.data.sources import Source
from gpugnok.data.targets import encode_labels
from gpugnok.errors import InputError
from gpugnok.search.splits import splits
from gpugnok.search.trials import Capacity, CrossValidation, SearchData

#: Takes a model, rows, targets and weights.
Scorer = Callable[[Any, Any, Any, Array | None], float]


def scorer_for(estimator: Any, scoring: Any) -> Scorer:
    if not (scoring is None or callable(scoring) or scoring in get_scorer_names()):
        raise InputError(
            "scoring must be one of scikit-learn's scorers, such as 'roc_auc', 'accuracy' or "
            f"'r2', or a function of (estimator, X, y); not {scoring!r}"
        )
    scorer = check_scoring(estimator, scoring)
    # Each of scikit-learn's scorers takes weights, though its metric may not.
    metric = getattr(scorer, "_score_func", scorer)
    parameters = signature(metric).parameters.values()
    weighs = any(p.name == "sample_weight" or p.kind is p.VAR_KEYWORD for p in parameters)

    def call(model: Any, X: Any, y: Any, weights: Array | None) -> float:
        more = {"sample_weight": weights} if weighs and weights is not None else {}
        # As in scikit-learn, a function of a model that has no targets need not take any.
        given = (X,) if y is None and _takes_two(scorer) else (X, y)
        if isinstance(found := scorer(model, *given, **more), dict):
            raise InputError("a scorer must give one number; for several, make scoring a dict")
        return float(found)

    def score(model: Any, X: Any, y: Any, weights: Array | None) -> float:
        if metric is not scorer and str(getattr(metric, "__module__", "")).startswith("sklearn."):
            return call(_HostResults(model), X, on_host(y, "y"), weights)
        try:
            return call(model, X, y, weights)
        except TypeError:
            # A user's function may be written for device arrays or for NumPy, and only a call
            # tells which: CuPy and cuDF refuse NumPy's conversion with this error.
            rows, targets = on_host(X, "X"), on_host(y, "y")
            if rows is X and targets is y:
                raise
        return call(model, rows, targets, weights)

    return score


class _HostResults:
    """A model whose predictions come to the host, where scikit-learn's metrics can read them."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._model, name)
        if not name.startswith(("predict", "decision_function")):
            return found
        return wraps(found)(lambda X: on_host(found(X), "the predictions"))


def _takes_two(function: Callable[..., Any]) -> bool:
    try:
        signature(function).bind(None, None, None)
    except TypeError:
        return True
    return False


class CopiedTrials:
    def __init__(self, estimator: Any, data: SearchData, validation: CrossValidation) -> None:
        X, y, weights = data.X, data.y, data.sample_weight
        X = X.to_arrow() if isinstance(X, Source) else rereadable(X)
        self.on_cluster = current_config().cluster is not None
        self._data = X, y, None if weights is None else as_host_array(weights, "sample_weight")
        self._scorers = [scorer_for(estimator, scoring) for scoring in validation.scorings]
        self.count = row_count(X)
        numbers = encode_labels(y, "y")[1] if is_classifier(estimator) else None
        self._splits = list(
            splits(validation.cv, self.count, numbers, data.groups, validation.seed)
        )
        self.folds = len(self._splits)

    def capacity(self) -> Capacity:
        return Capacity(current_config().thread_count, math.inf)

    def bytes_for(self, model: Any) -> int:
        return 0

    def train(self, model: Any, fold: int | None) -> None:
        X, y, weights = self._data if fold is None else self._rows(self._splits[fold][0])
        model.fit(X, y, **({} if weights is None else {"sample_weight": weights}))

    def evaluate(self, model: Any, fold: int, stops: Sequence[int], side: int) -> list[list[float]]:
        rows = self._rows(self._splits[fold][side])
        return [[scorer(model, *rows)] for scorer in self._scorers]

    def _rows(self, numbers: Array) -> list[Any]:
        return [take(values, numbers) for values in self._data]
