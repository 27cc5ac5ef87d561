"""What the supervised estimators share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import check_consistent_length

from gpugnok.arrays import Array
from gpugnok.data.dataset import Dataset, contents, weights_of
from gpugnok.data.encoding.learning import Recipe
from gpugnok.data.inputs import as_host_array
from gpugnok.data.targets import as_labels, as_quantities, encode_labels
from gpugnok.engine.partitions import Partitions
from gpugnok.errors import InputError
from gpugnok.estimators.shared import parameters
from gpugnok.ops.base import RowBuffer
from gpugnok.ops.common.scores import Score

_MOST_CLASSES = 4096


def class_weights(given: Any, classes: Array, totals: Array) -> Array:
    """A weight for each class, from the `class_weight` parameter and the classes' total weights."""
    if given is None:
        return np.ones(len(classes))
    if isinstance(given, str) and given == "balanced":
        return totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, np.inf)
    if not isinstance(given, Mapping):
        raise InputError(f"class_weight must be None, 'balanced' or a mapping, not {given!r}")
    labels = classes.tolist()
    # As in scikit-learn, a spare label is a mistake only if some class was left without one.
    if (spare := [key for key in given if key not in labels]) and not set(labels) <= set(given):
        raise InputError(f"class_weight names {spare[0]!r}, but the classes are {labels[:20]}")
    return np.array(
        [parameters.non_negative(f"class_weight[{c!r}]", given.get(c, 1)) for c in labels]
    )


def check_classes(classes: Array, totals: Array, least: int = 2) -> None:
    """Refuse too few classes or too many. `totals` already includes the class weights."""
    if not totals.any() and least == 1:
        raise InputError("class_weight leaves the rows no weight")
    if np.count_nonzero(totals) < least:
        only = classes[np.argmax(totals)]
        raise InputError(
            f"y needs at least 2 classes of positive weight, but has one class: {only}"
        )
    if len(classes) > _MOST_CLASSES:
        raise InputError(
            f"y has {len(classes):,} classes, and the limit is {_MOST_CLASSES:,}; "
            "is it a quantity or an identifier?"
        )


def linear_recipe(fit_intercept: Any, penalised: bool) -> Recipe:
    """Without a penalty, a linear model needs columns of full rank."""
    if penalised:
        return Recipe("one-hot", centre=bool(fit_intercept))
    return (
        Recipe("drop-first") if fit_intercept else Recipe("drop-first-no-intercept", centre=False)
    )


def linear_scores(model: Any, rows: Partitions, flat: bool) -> RowBuffer:
    """Leave X·coef_ + intercept_ in a row buffer. It is computed about the training rows' mean."""
    coef = np.atleast_2d(np.asarray(model.coef_, np.float64))
    at_origin = model.intercept_ + (coef * model._origin).sum(axis=1)
    op = Score(model._coefficients(rows.placement.source, model._origin, coef, at_origin), flat)
    rows.reduce(op).fetch()
    return op.output


def truth_and_weights(X: Any, y: Any, sample_weight: Any) -> tuple[Any, Array | None]:
    if isinstance(X, Dataset):
        y = contents(X).y if y is None else y
        sample_weight = weights_of(X) if sample_weight is None else sample_weight
    if y is None:
        raise InputError("score requires y to be passed, but the target y is None")
    return y, None if sample_weight is None else as_host_array(sample_weight, "sample_weight")


def accuracy(y: Any, predictions: Any, weights: Array | None) -> float:
    truth, predicted = as_labels(y, "y"), as_labels(predictions, "the predictions")
    if predicted.dtype.kind in "biuf" or isinstance(predicted[0], str):
        return float(accuracy_score(truth, predicted, sample_weight=weights))
    # scikit-learn takes no dates, times or intervals as classes.
    check_consistent_length(truth, predicted, weights)
    classes, codes = encode_labels(truth, "y")
    if type(classes[0]) is not type(predicted[0]):
        raise InputError(f"y holds {classes[0]!r}, but the classes are like {predicted[0]!r}")
    return float(np.average(classes[codes] == predicted, weights=weights))


def r_squared(y: Any, predictions: Any, weights: Array | None) -> float:
    truth, predicted = as_quantities(y), as_host_array(predictions, "the predictions")
    return float(r2_score(truth, predicted, sample_weight=weights))


def check_shapes(model: Any) -> None:
    width, shape = model.n_features_in_, np.shape(model.coef_)
    if shape[-1:] != (width,) or shape[:-1] != np.shape(model.intercept_) or len(shape) > 2:
        raise ValueError(f"coef_ has shape {shape}")
    if model._origin.shape != (width,):
        raise ValueError(f"the origin has shape {model._origin.shape}")
    if model._training_mean is not None and model._training_mean.shape != (width,):
        raise ValueError(f"the training mean has shape {model._training_mean.shape}")
