"""From a supervised model's scores to what its user gets."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin

from gpugnok.arrays import Array
from gpugnok.data.targets import Targets
from gpugnok.engine.partitions import Partitions
from gpugnok.errors import InputError
from gpugnok.estimators.shared.base import Estimator, Task
from gpugnok.estimators.shared.serving import Finish
from gpugnok.estimators.shared.supervised import (
    accuracy,
    check_classes,
    class_weights,
    r_squared,
    truth_and_weights,
)
from gpugnok.kernels.runtime.kernel import C_TYPES
from gpugnok.ops.base import RowBuffer
from gpugnok.ops.common.scores import ChooseClass, Softmax


class Classes(NamedTuple):
    labels: Array
    #: From the `class_weight` parameter.
    weights: Array
    #: The total weight of each class's rows, without that.
    totals: Array


def taken(rows: Partitions, row_buffer: RowBuffer) -> Any:
    """Deliver a row buffer, which a later stage may then write anew."""
    values = rows.deliver(row_buffer)
    rows.forget(row_buffer)
    return values


class Predictor(Estimator):
    def _raw_scores(self, rows: Partitions) -> RowBuffer:
        """Leave each row's predictions, or its classes' scores, in a row buffer.

        Of two classes, a lone score is the second's.
        """
        raise NotImplementedError

    def _validation_scores(self, rows: Partitions, stops: Sequence[int]) -> Iterable[RowBuffer]:
        """For the rows of positive weight: the model's scores, or those after each stop's round."""
        return [self._raw_scores(rows)]

    def _final(self, X: Any, finish: Finish, offset: Any = None) -> Any:
        return self._predicted(X, self._raw_scores, finish, offset)


class Classifier(ClassifierMixin, Predictor):
    _task: Task = "classes"
    #: Whether its scores need a softmax to become probabilities.
    _logits: ClassVar[bool] = True

    class_weight: Any
    classes_: Array

    def predict(self, X: Any) -> Any:
        """Predict each row's most probable class.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.

        Returns
        -------
        labels : ndarray of shape (n_samples,)
            Labels from `classes_`. For rows on a GPU, numeric labels come as a CuPy array on that
            GPU; text labels always come as a NumPy array.
        """
        return self._final(X, self._labels)

    def predict_proba(self, X: Any) -> Any:
        """Predict the probability of each class.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            One column for each class, in the order of `classes_`. For rows on a GPU, it is a CuPy
            array on that GPU.
        """
        return self._final(X, self._probabilities)

    def predict_log_proba(self, X: Any) -> Any:
        """Predict the natural logarithm of each class's probability.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.

        Returns
        -------
        log_probabilities : ndarray of shape (n_samples, n_classes)
            One column for each class, in the order of `classes_`. For rows on a GPU, it is a CuPy
            array on that GPU.
        """
        return self._final(X, lambda *scored: self._probabilities(*scored, logarithm=True))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Compute the accuracy of the predictions for `X`.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.
        y : array-like of shape (n_samples,), default=None
            The true labels. May be omitted if `X` is a `Dataset` with a label.
        sample_weight : array-like of shape (n_samples,), default=None
            A non-negative weight for each row; None weighs all rows equally. A `Dataset` carries
            its own weights.

        Returns
        -------
        score : float
            The weighted share of rows whose label is predicted correctly.
        """
        truth, weights = truth_and_weights(X, y, sample_weight)
        return accuracy(truth, self.predict(X), weights)

    def _weigh_classes(self, targets: Targets | None, warm: bool, least: int = 2) -> Classes:
        assert targets and targets.classes is not None and targets.class_totals is not None
        classes, totals = targets.classes, targets.class_totals
        weights = class_weights(self.class_weight, classes, totals)
        check_classes(classes, totals * weights, least)
        if warm and not np.array_equal(classes, self.classes_):
            raise InputError(f"a warm start needs the same classes: {self.classes_}")
        return Classes(classes.copy(), weights, totals)

    def _probabilities(
        self, rows: Partitions, scores: RowBuffer, *, logarithm: bool = False
    ) -> Any:
        if not self._logits:
            return taken(rows, scores)
        rows.map(op := Softmax(scores, logarithm))
        return taken(rows, op.output)

    def _labels(self, rows: Partitions, scores: RowBuffer) -> Any:
        numbers = self.classes_.dtype.name in C_TYPES and self.classes_.dtype.isnative
        labels = self.classes_ if numbers else np.arange(len(self.classes_), dtype=np.int32)
        rows.map(op := ChooseClass(scores, labels))
        return taken(rows, op.output) if numbers else self.classes_[rows.fetch(op.output)]


class Regressor(RegressorMixin, Predictor):
    _task: Task = "numbers"
    #: The metric that `score` gives, if a search can compute that where the rows are.
    _default_metric: ClassVar[str | None] = "r2"

    def _target_count(self) -> int:
        return 1

    def predict(self, X: Any) -> Any:
        """Predict each row's target.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.

        Returns
        -------
        predictions : ndarray of shape (n_samples,) or (n_samples, n_targets)
            The predicted values. For rows on a GPU, it is a CuPy array on that GPU.
        """
        return self._final(X, taken)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Compute the coefficient of determination, R², of the predictions for `X`.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.
        y : array-like of shape (n_samples,) or (n_samples, n_targets), default=None
            The true values. May be omitted if `X` is a `Dataset` with a label.
        sample_weight : array-like of shape (n_samples,), default=None
            A non-negative weight for each row; None weighs all rows equally. A `Dataset` carries
            its own weights.

        Returns
        -------
        score : float
            R², averaged over the targets. It is 1 for a perfect fit, 0 for a model that predicts
            the mean, and negative for a worse one.
        """
        truth, weights = truth_and_weights(X, y, sample_weight)
        return r_squared(truth, self.predict(X), weights)
