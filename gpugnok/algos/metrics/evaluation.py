"""Each task's usual metrics, from a few numbers for each row. Every mean is weighted."""

from typing import Any

import numpy as np

from gpugnok.arrays import Array

#: NaN stands for a metric that these rows do not define.
Metrics = dict[str, float]

# As a floor under the true class's probability, it keeps the log loss finite.
_LEAST_PROBABILITY = 1e-15


def mean(values: Array, weights: Array) -> float:
    return float(_ratio(np.sum(values * weights), weights.sum()))


def classification(
    truth: Array, chosen: Array, of_truth: Array, of_last: Array, weights: Array, classes: int
) -> Metrics:
    """Classes are numbers, and `classes` stands for a label that the model has not seen.

    `of_truth` and `of_last` are the probabilities of the true class and of the last one.
    """
    actual, called, hits = (
        np.bincount(numbers, amounts, classes + 1)
        for numbers, amounts in (
            (truth, weights),
            (chosen, weights),
            (truth, weights * (truth == chosen)),
        )
    )
    recall, f1 = _ratio(hits, actual), _ratio(2 * hits, actual + called)
    metrics: dict[str, Any] = {"accuracy": _ratio(hits.sum(), actual.sum())}
    if classes == 2:
        metrics["auc"] = _auc(truth == 1, of_last, weights)
        metrics |= {"precision": _ratio(hits[1], called[1]), "recall": recall[1], "f1": f1[1]}
    else:
        metrics |= {"balanced_accuracy": np.nanmean(recall), "macro_f1": np.nanmean(f1)}
    metrics["log_loss"] = -mean(np.log(np.maximum(of_truth, _LEAST_PROBABILITY)), weights)
    return {name: float(value) for name, value in metrics.items()}


def regression(truth: Array, predicted: Array, weights: Array) -> Metrics:
    squared = mean((truth - predicted) ** 2, weights)
    variance = mean((truth - mean(truth, weights)) ** 2, weights)
    return {
        "rmse": squared**0.5,
        "mae": mean(np.abs(truth - predicted), weights),
        "r2": 1 - float(_ratio(squared, variance)),
    }


def approximation(error: str, squares: Array, spreads: Array, weights: Array) -> Metrics:
    """From each row's squared distance to what stands for it, and to the training mean."""
    left = mean(squares, weights)
    return {error: left, "explained_variance": 1 - float(_ratio(left, mean(spreads, weights)))}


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


def _auc(positive: Array, scores: Array, weights: Array) -> float:
    order = np.argsort(scores)
    scores, positive, weights = scores[order], positive[order], weights[order]
    starts = np.flatnonzero(np.append(True, scores[1:] != scores[:-1]))
    return area_under_curve(*(np.add.reduceat(weights * s, starts) for s in (~positive, positive)))


def _ratio(top: Array | float, bottom: Array | float) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(np.asarray(bottom) > 0, np.divide(top, bottom), np.nan)
