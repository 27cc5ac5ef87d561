"""`explain`, and the result that it gives for every kind of model."""

from typing import Any, NamedTuple

import numpy as np

from gpugnok.arrays import Array
from gpugnok.data.dataset import offsets_for
from gpugnok.engine.partitions import Partitions
from gpugnok.estimators.shared.predicting import Predictor


class Explanation(NamedTuple):
    """SHAP values, under the names that `shap.Explanation` takes."""

    #: Rows × source columns, and × outputs where the score has several.
    values: Array
    #: For each row, and each output: the score to which the row's values are added.
    base_values: Array
    feature_names: list[str]


class Explainable(Predictor):
    def explain(self, X: Any) -> Explanation:
        """Split each row's raw score among the columns, by exact SHAP values.

        The raw score is `decision_function` where the model has one, the probabilities of a tree
        or a forest, the logarithm of the prediction under a log link, and otherwise the prediction.
        Trees give path-dependent TreeSHAP. A linear model gives each coefficient times its column's
        distance from the training mean, with a category's indicators summed.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.

        Returns
        -------
        explanation : named tuple
            `values` has shape (n_samples, n_features), or (n_samples, n_features, n_outputs) where
            the score has several outputs. `base_values` has the shape of the scores, which equal
            `base_values + values.sum(axis=1)`; it includes any offset that `X` carries. Both are
            NumPy arrays of float64. `feature_names` lists the columns in training order.
            `shap.Explanation(**explanation._asdict())` can be plotted.

        Raises
        ------
        InputError
            If the model is from an earlier release that did not store what this needs.
        """
        with self._scoring(X) as (rows, _):
            values, expected = self._shap_values(rows)
        base_values = np.repeat(expected[None], len(values), axis=0)
        X = X if self._offset_column is None else self._features_of(X)
        if self._takes_offset and (found := offsets_for(X, None, len(values), self._offset_column)):
            base_values += found.values.reshape(-1, *[1] * expected.ndim)
        return Explanation(values, base_values, self._source_names())

    def _shap_values(self, rows: Partitions) -> tuple[Array, Array]:
        """Rows × source columns × the shape of one row's score; and the mean score."""
        raise NotImplementedError

    def _source_names(self) -> list[str]:
        numbered = (f"x{at}" for at in range(self.n_features_in_))
        return list(self._names() or numbered)
