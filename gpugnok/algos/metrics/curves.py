"""A classifier's confusion matrix and ROC curve."""

from typing import NamedTuple, Self

import numpy as np

from gpugnok.arrays import Array

# With more classes than this, the full matrix would be mostly zeros.
_MOST_CLASSES_IN_FULL = 100


class ConfusionMatrix(NamedTuple):
    """An entry for each pair of class indices, with the number of rows that have it."""

    actual: Array
    predicted: Array
    rows: Array

    @classmethod
    def of(cls, truth: Array, chosen: Array, classes: int) -> Self:
        """`classes` stands for a label that the model has not seen. Its empty entries are left
        out, as are all the empty entries of a large matrix."""
        pairs = truth.astype(np.int64) * classes + chosen
        if classes > _MOST_CLASSES_IN_FULL:
            cells, counts = np.unique(pairs, return_counts=True)
        else:
            counts = np.bincount(pairs, minlength=classes**2)
            cells = np.union1d(np.arange(classes**2), np.flatnonzero(counts))
            counts = counts[cells]
        return cls(*np.divmod(cells, classes), counts)


class RocCurve(NamedTuple):
    """The result of calling a row positive if its score is at least each threshold.

    The thresholds fall, from infinity through every distinct score. NaN is an undefined rate.
    """

    threshold: Array
    true_positive_rate: Array
    false_positive_rate: Array
    precision: Array

    @classmethod
    def of(cls, scores: Array, negatives: Array, positives: Array) -> Self:
        """From the result of `weights_by_score`."""
        false, true = (np.append(0, np.cumsum(part[::-1])) for part in (negatives, positives))
        with np.errstate(invalid="ignore"):
            rates = true / true[-1], false / false[-1], true / (true + false)
        return cls(np.append(np.inf, scores[::-1]), *rates)

    def thinned(self, most: int) -> Self:
        """At most this many of the points, evenly spread along the curve, with both its ends."""
        if len(self.threshold) <= most:
            return self
        length = np.nan_to_num(self.true_positive_rate) + np.nan_to_num(self.false_positive_rate)
        kept = np.unique(np.searchsorted(length, np.linspace(0, length[-1], most)))
        return type(self)(*(part[kept] for part in self))


def weights_by_score(positive: Array, scores: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The distinct scores, rising, and the weight of the negative and the positive rows at each."""
    order = np.argsort(scores)
    scores, positive, weights = scores[order], positive[order], weights[order]
    starts = np.flatnonzero(np.append(True, scores[1:] != scores[:-1]))
    negatives, positives = (np.add.reduceat(weights * s, starts) for s in (~positive, positive))
    return scores[starts], negatives, positives
