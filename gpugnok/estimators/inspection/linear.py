"""The SHAP values of a linear score, which have a closed form."""

import numpy as np

from gpugnok.arrays import Array, ceil_div
from gpugnok.engine.partitions import Partitions
from gpugnok.estimators.inspection.explanation import Explainable
from gpugnok.estimators.shared.supervised import linear_scores

# The terms of this many encoded values are on the host at a time.
_PIECE_CELLS = 1 << 21


class LinearInspection(Explainable):
    coef_: Array
    _origin: Array
    #: In source units. Least squares and earlier releases have none, as `_origin` is their mean.
    _training_mean: Array | None = None

    def _shap_values(self, rows: Partitions) -> tuple[Array, Array]:
        rows.forget(linear_scores(self, rows, flat=False))  # it refuses the rows that predict does
        coef = np.atleast_2d(np.asarray(self.coef_, np.float64))
        mean = self._origin if self._training_mean is None else self._training_mean
        expected = self.intercept_ + (coef * mean).sum(axis=1)
        firsts = np.arange(rows.width)
        if (encoding := self._encoding) is not None:
            mean, coef = encoding.encode(mean), coef / encoding.factors
            firsts = np.unique([column for column, _ in encoding.columns], return_index=True)[1]

        values = np.empty((rows.count, len(firsts), len(coef)))
        for top in range(0, rows.count, step := ceil_div(_PIECE_CELLS, rows.width)):
            numbers = np.arange(top, min(top + step, rows.count))
            centred = np.subtract(rows.take_columns(numbers).T, mean, dtype=np.float64, order="C")
            for output, own in enumerate(coef):
                values[top : top + step, :, output] = np.add.reduceat(centred * own, firsts, axis=1)
        flat = len(self.classes_) == 2 if hasattr(self, "classes_") else np.ndim(self.coef_) == 1
        return (values[:, :, 0], expected[0]) if flat else (values, expected)
