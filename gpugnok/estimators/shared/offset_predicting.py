"""The methods of prediction, for models that add an offset to each row's raw score."""

from functools import partial
from typing import Any

from gpugnok.estimators.shared.predicting import Classifier, Regressor, taken
from gpugnok.estimators.shared.supervised import accuracy, r_squared, truth_and_weights


class OffsetClassifier(Classifier):
    _takes_offset = True

    def predict(self, X: Any, *, offset: Any = None) -> Any:
        """Predict each row's most probable class.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.
        offset : array-like of shape (n_samples,), default=None
            Added to each row's raw score. By default it is that of a `Dataset`, or the column that
            held it in training, or else zero.

        Returns
        -------
        labels : ndarray of shape (n_samples,)
            Labels from `classes_`. For rows on a GPU, numeric labels come as a CuPy array on that
            GPU; text labels always come as a NumPy array.
        """
        return self._final(X, self._labels, offset)

    def predict_proba(self, X: Any, *, offset: Any = None) -> Any:
        """Predict the probability of each class.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.
        offset : array-like of shape (n_samples,), default=None
            Added to each row's raw score. By default it is that of a `Dataset`, or the column that
            held it in training, or else zero.

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            One column for each class, in the order of `classes_`. For rows on a GPU, it is a CuPy
            array on that GPU.
        """
        return self._final(X, self._probabilities, offset)

    def predict_log_proba(self, X: Any, *, offset: Any = None) -> Any:
        """Predict the natural logarithm of each class's probability.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.
        offset : array-like of shape (n_samples,), default=None
            Added to each row's raw score. By default it is that of a `Dataset`, or the column that
            held it in training, or else zero.

        Returns
        -------
        log_probabilities : ndarray of shape (n_samples, n_classes)
            One column for each class, in the order of `classes_`. For rows on a GPU, it is a CuPy
            array on that GPU.
        """
        return self._final(X, partial(self._probabilities, logarithm=True), offset)

    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, offset: Any = None
    ) -> float:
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
        offset : array-like of shape (n_samples,), default=None
            Added to each row's raw score. By default it is that of a `Dataset`, or the column that
            held it in training, or else zero.

        Returns
        -------
        score : float
            The weighted share of rows whose label is predicted correctly.
        """
        truth, weights = truth_and_weights(X, y, sample_weight)
        return accuracy(truth, self.predict(X, offset=offset), weights)


class OffsetRegressor(Regressor):
    _takes_offset = True

    def predict(self, X: Any, *, offset: Any = None) -> Any:
        """Predict each row's target.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.
        offset : array-like of shape (n_samples,), default=None
            Added to each row's raw score. By default it is that of a `Dataset`, or the column that
            held it in training, or else zero.

        Returns
        -------
        predictions : ndarray of shape (n_samples,)
            The predicted values. For rows on a GPU, it is a CuPy array on that GPU.
        """
        return self._final(X, taken, offset)

    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, offset: Any = None
    ) -> float:
        """Compute the coefficient of determination, R², of the predictions for `X`.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.
        y : array-like of shape (n_samples,), default=None
            The true values. May be omitted if `X` is a `Dataset` with a label.
        sample_weight : array-like of shape (n_samples,), default=None
            A non-negative weight for each row; None weighs all rows equally. A `Dataset` carries
            its own weights.
        offset : array-like of shape (n_samples,), default=None
            Added to each row's raw score. By default it is that of a `Dataset`, or the column that
            held it in training, or else zero.

        Returns
        -------
        score : float
            R². It is 1 for a perfect fit, 0 for a model that predicts
            the mean, and negative for a worse one.
        """
        truth, weights = truth_and_weights(X, y, sample_weight)
        return r_squared(truth, self.predict(X, offset=offset), weights)
