"""Each task's usual metrics, from a few numbers for each row. Every mean is weighted."""

from typing import Any, NamedTuple, Self

import numpy as np

from gpugnok.algos.metrics.curves import ConfusionMatrix, RocCurve, weights_by_score
from gpugnok.arrays import Array
from gpugnok.ops.common.metrics import Tallies

#: NaN stands for a metric that these rows do not define.
Metrics = dict[str, float]

# As a floor under the true class's probability, it keeps the log loss finite.
_LEAST_PROBABILITY = 1e-15


class Evaluation(NamedTuple):
    metrics: Metrics
    #: The same metrics for a naive model, where it has them.
    baseline: Metrics
    rows: int
    confusion_matrix: ConfusionMatrix | None = None
    roc_curve: RocCurve | None = None


class ClassPredictions(NamedTuple):
    """For each row: the predicted class, and the true and the positive class's probability."""

    chosen: Array
    of_truth: Array
    of_positive: Array

    @classmethod
    def of(cls, chosen: Array, probabilities: Array, truth: Array, positive: int) -> Self:
        last = probabilities.shape[1] - 1
        of_truth = probabilities[np.arange(len(truth)), np.minimum(truth, last)] * (truth <= last)
        of_positive = probabilities[:, min(positive, last)].copy()
        return cls(chosen.astype(np.int32), of_truth, of_positive)

    @classmethod
    def of_prior(cls, chosen: int, prior: Array, truth: Array) -> Self:
        count = len(truth)
        return cls(np.full(count, chosen), np.append(prior, 0)[truth], np.zeros(count))


def mean(values: Array, weights: Array) -> float:
    return float(_ratio(np.sum(values * weights), weights.sum()))


def accuracy(tallies: Tallies) -> Array:
    return _ratio(tallies.right.sum(), tallies.true.sum())


def precision(tallies: Tallies) -> Array:
    return _ratio(tallies.right, tallies.predicted)


def recall(tallies: Tallies) -> Array:
    return _ratio(tallies.right, tallies.true)


def f1(tallies: Tallies) -> Array:
    return _ratio(2 * tallies.right, tallies.true + tallies.predicted)


def r2(mean_squared_error: Array | float, variance: Array | float) -> Array:
    return 1 - _ratio(mean_squared_error, variance)


def classification(
    truth: Array, rows: ClassPredictions, weights: Array, classes: int, positive: int
) -> tuple[Metrics, RocCurve | None]:
    """Classes are indices, and `classes` stands for a label that the model has not seen."""
    loss = -mean(np.log(np.maximum(rows.of_truth, _LEAST_PROBABILITY)), weights)
    tallies = Tallies(
        true=np.bincount(truth, weights, classes + 1),
        predicted=np.bincount(rows.chosen, weights, classes + 1),
        right=np.bincount(truth, weights * (truth == rows.chosen), classes + 1),
        log_loss=loss * weights.sum(),
    )
    metrics: dict[str, Any] = {"accuracy": accuracy(tallies)}
    curve = None
    if classes == 2:
        ranked = weights_by_score(truth == positive, rows.of_positive, weights)
        metrics["auc"], curve = area_under_curve(*ranked[1:]), RocCurve.of(*ranked)
        metrics |= {each.__name__: each(tallies)[positive] for each in (precision, recall, f1)}
    else:
        metrics["balanced_accuracy"] = np.nanmean(recall(tallies))
        metrics["macro_f1"] = np.nanmean(f1(tallies))
    return {name: float(value) for name, value in metrics.items()} | {"log_loss": loss}, curve


def regression(truth: Array, predicted: Array, weights: Array) -> Metrics:
    squared = mean((truth - predicted) ** 2, weights)
    variance = mean((truth - mean(truth, weights)) ** 2, weights)
    return {
        "rmse": squared**0.5,
        "mae": mean(np.abs(truth - predicted), weights),
        "r2": float(r2(squared, variance)),
    }


def approximation(error: str, squares: Array, spreads: Array, weights: Array) -> Metrics:
    """From each row's squared distance to what stands for it, and to the training mean."""
    left = mean(squares, weights)
    return {error: left, "explained_variance": float(r2(left, mean(spreads, weights)))}


def davies_bouldin(clusters: Array, distances: Array, centres: Array, weights: Array) -> float:
    sizes = np.bincount(clusters, weights, len(centres))
    radii = _ratio(np.bincount(clusters, weights * distances, len(centres)), sizes)[sizes > 0]
    centres = centres[sizes > 0]
    if len(centres) < 2:
        return np.nan
    worst = [
        np.nanmax(_ratio(radius + radii, np.linalg.norm(centres - centre, axis=1)), initial=0)
        for radius, centre in zip(radii, centres, strict=True)
    ]
    return float(np.mean(worst))


def forecasting(truth: Array, predicted: Array, series: Array, scales: Array) -> Metrics:
    """`scales` has each series' mean naive error in training. In MASE all series count alike."""
    errors = np.abs(truth - predicted)
    scaled = _ratio(
        _ratio(np.bincount(series, errors, len(scales)), np.bincount(series, None, len(scales))),
        scales,
    )
    return {
        "rmse": float(np.mean(errors**2) ** 0.5),
        "mae": float(errors.mean()),
        "mase": mean(np.nan_to_num(scaled), np.isfinite(scaled)),
    }


def area_under_curve(negatives: Array, positives: Array) -> float:
    """The chance that a positive row outscores a negative one. A tie counts half.

    It takes the weight of each kind at each score, from the lowest score up.
    """
    wins = np.sum(positives * (np.cumsum(negatives) - negatives / 2))
    return float(_ratio(_ratio(wins, negatives.sum()), positives.sum()))


def _ratio(top: Array | float, bottom: Array | float) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(np.asarray(bottom) > 0, np.divide(top, bottom), np.nan)
