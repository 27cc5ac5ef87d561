"""A model's quality on placed rows, under scikit-learn's names. Greater is always better."""

from collections.abc import Callable

import numpy as np

from gpugnok.algos.metrics.evaluation import accuracy, area_under_curve, f1, precision, r2, recall
from gpugnok.algos.tree.quantization import power_of_two_under
from gpugnok.arrays import Array
from gpugnok.data.statistics import Statistics
from gpugnok.engine.partitions import Partitions
from gpugnok.errors import InputError
from gpugnok.ops.base import RowBuffer
from gpugnok.ops.common.metrics import ClassTallies, ResidualSums, ScoreRanks, Tallies
from gpugnok.ops.common.sampling import TakeRows

#: Up to this many rows AUC is exact. Past it, rows between the same two marks count as tied.
MOST_MARKS = 1 << 16

#: Row buffers of targets and of weights, to be read in place of the rows' own.
Truth = tuple[RowBuffer, RowBuffer] | None


def _averaged(metric: Callable[[Tallies], Array]) -> dict[str, Callable[[Tallies], float]]:
    name = metric.__name__

    def each(t: Tallies) -> Array:
        return np.nan_to_num(metric(t))  # scikit-learn scores zero where it is undefined

    def of_second(t: Tallies) -> float:
        if len(t.true) > 2:
            raise InputError(f"scoring {name!r} is for two classes; use '{name}_macro'")
        return each(t)[1]

    return {
        name: of_second,
        f"{name}_macro": lambda t: each(t)[t.true + t.predicted > 0].mean(),
        f"{name}_weighted": lambda t: np.average(each(t), weights=t.true),
    }


_OF_TALLIES: dict[str, Callable[[Tallies], float]] = {
    "accuracy": lambda t: float(accuracy(t)),
    "balanced_accuracy": lambda t: recall(t)[t.true > 0].mean(),
    "neg_log_loss": lambda t: -t.log_loss / t.true.sum(),
    **_averaged(precision),
    **_averaged(recall),
    **_averaged(f1),
}
#: Each takes the targets' mean squared and mean absolute residuals, and their variances.
_OF_RESIDUALS: dict[str, Callable[[Array, Array, Array], Array]] = {
    "r2": lambda squared, _, spread: np.where(spread > 0, r2(squared, spread), squared == 0),
    "neg_mean_squared_error": lambda squared, *_: -squared,
    "neg_root_mean_squared_error": lambda squared, *_: -np.sqrt(squared),
    "neg_mean_absolute_error": lambda _, absolute, __: -absolute,
}
OF_CLASSES, OF_NUMBERS = (*_OF_TALLIES, "roc_auc"), tuple(_OF_RESIDUALS)


def of_numbers(name: str, rows: Partitions, scores: RowBuffer, targets: Statistics) -> float:
    return of_residuals(name, rows, ResidualSums(scores), targets.weight, targets.deviation**2)


def of_residuals(
    name: str, rows: Partitions, op: ResidualSums, weight: float, variances: Array
) -> float:
    squared, absolute = rows.reduce(op).fetch().T / weight
    return float(_OF_RESIDUALS[name](squared, absolute, variances).mean())


def of_classes(name: str, rows: Partitions, scores: RowBuffer, logits: bool) -> float:
    return class_scorer(name, rows, rows.placement.weights, logits)(scores)


def class_scorer(
    name: str, rows: Partitions, weights: Array | None, logits: bool, truth: Truth = None
) -> Callable[[RowBuffer], float]:
    """`weights` are those that the passes read: the rows' own, or those in `truth`."""
    heaviest = 1.0 if weights is None else float(weights.max())
    scale = power_of_two_under(2.0 ** min(62 - rows.count.bit_length(), 52), heaviest)
    if name == "roc_auc":
        numbers = np.arange(rows.count) if weights is None else np.flatnonzero(weights)
        if len(numbers) > MOST_MARKS:
            numbers = numbers[np.arange(MOST_MARKS) * len(numbers) // MOST_MARKS]
        return lambda scores: _area_under_curve(rows, scores, scale, numbers, truth)
    return lambda scores: float(
        _OF_TALLIES[name](rows.reduce(ClassTallies(scores, logits, scale, truth=truth)).fetch())
    )


def _area_under_curve(
    rows: Partitions, scores: RowBuffer, scale: float, numbers: Array, truth: Truth
) -> float:
    """Sampled rows' scores are the marks, so they follow the scores however those are spread."""
    if scores.shape not in ((), (2,)):
        raise InputError("scoring 'roc_auc' is for two classes; use 'roc_auc_ovr'")
    sample = rows.reduce(TakeRows(numbers, 1 + len(scores.shape), scores)).fetch().values[:, -1]
    ranks = ScoreRanks(scores, np.unique(sample), scale, truth=truth)
    first, second = rows.reduce(ranks).fetch().T
    if not first.any() or not second.any():
        raise InputError("the validation rows hold one class, so 'roc_auc' has no meaning")
    return area_under_curve(first, second)
