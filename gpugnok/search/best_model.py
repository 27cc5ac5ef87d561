"""The methods and attributes that a search passes on to its best model."""

from collections.abc import Callable
from typing import Any

from sklearn.base import MetaEstimatorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from gpugnok.estimators.shared.base import CompatibleEstimator


def _if_best_has(name: str) -> Callable[[Callable[..., Any]], Any]:
    """Make a method available only where the search refits a model that has it too."""

    def has(self: "BestModelMethods") -> bool:
        return bool(self.refit and getattr(getattr(self, "best_estimator_", self.estimator), name))

    return available_if(has)


class BestModelMethods(MetaEstimatorMixin, CompatibleEstimator):
    estimator: Any
    refit: Any
    best_estimator_: Any

    @_if_best_has("predict")
    def predict(self, *arguments: Any, **options: Any) -> Any:
        """Call `predict` of the best model.

        Available only if `refit` is true and the model has this method.

        Parameters
        ----------
        *arguments : tuple
            That method's positional arguments: the rows, `X`.
        **options : dict
            Its keyword arguments.

        Returns
        -------
        predictions : ndarray
            The best model's prediction for each row.
        """
        return self._best().predict(*arguments, **options)

    @_if_best_has("predict_proba")
    def predict_proba(self, *arguments: Any, **options: Any) -> Any:
        """Call `predict_proba` of the best model.

        Available only if `refit` is true and the model has this method.

        Parameters
        ----------
        *arguments : tuple
            That method's positional arguments: the rows, `X`.
        **options : dict
            Its keyword arguments.

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            The best model's class probabilities.
        """
        return self._best().predict_proba(*arguments, **options)

    @_if_best_has("decision_function")
    def decision_function(self, *arguments: Any, **options: Any) -> Any:
        """Call `decision_function` of the best model.

        Available only if `refit` is true and the model has this method.

        Parameters
        ----------
        *arguments : tuple
            That method's positional arguments: the rows, `X`.
        **options : dict
            Its keyword arguments.

        Returns
        -------
        scores : ndarray of shape (n_samples,) or (n_samples, n_classes)
            The best model's raw scores.
        """
        return self._best().decision_function(*arguments, **options)

    @_if_best_has("transform")
    def transform(self, *arguments: Any, **options: Any) -> Any:
        """Call `transform` of the best model.

        Available only if `refit` is true and the model has this method.

        Parameters
        ----------
        *arguments : tuple
            That method's positional arguments: the rows, `X`.
        **options : dict
            Its keyword arguments.

        Returns
        -------
        transformed : ndarray
            The rows as the best model transforms them.
        """
        return self._best().transform(*arguments, **options)

    @_if_best_has("inverse_transform")
    def inverse_transform(self, *arguments: Any, **options: Any) -> Any:
        """Call `inverse_transform` of the best model.

        Available only if `refit` is true and the model has this method.

        Parameters
        ----------
        *arguments : tuple
            That method's positional arguments: the rows, `X`.
        **options : dict
            Its keyword arguments.

        Returns
        -------
        rows : ndarray
            The rows that the best model reconstructs.
        """
        return self._best().inverse_transform(*arguments, **options)

    @_if_best_has("predict_log_proba")
    def predict_log_proba(self, *arguments: Any, **options: Any) -> Any:
        """Call `predict_log_proba` of the best model.

        Available only if `refit` is true and the model has this method.

        Parameters
        ----------
        *arguments : tuple
            That method's positional arguments: the rows, `X`.
        **options : dict
            Its keyword arguments.

        Returns
        -------
        log_probabilities : ndarray of shape (n_samples, n_classes)
            The logarithms of the best model's class probabilities.
        """
        return self._best().predict_log_proba(*arguments, **options)

    @_if_best_has("score_samples")
    def score_samples(self, *arguments: Any, **options: Any) -> Any:
        """Call `score_samples` of the best model.

        Available only if `refit` is true and the model has this method.

        Parameters
        ----------
        *arguments : tuple
            That method's positional arguments: the rows, `X`.
        **options : dict
            Its keyword arguments.

        Returns
        -------
        log_likelihoods : ndarray of shape (n_samples,)
            Each row's log-likelihood under the best model.
        """
        return self._best().score_samples(*arguments, **options)

    @_if_best_has("forecast")
    def forecast(self, *arguments: Any, **options: Any) -> Any:
        """Call `forecast` of the best model.

        Available only if `refit` is true and the model has this method.

        Parameters
        ----------
        *arguments : tuple
            That method's positional arguments: the number of steps, `h`.
        **options : dict
            Its keyword arguments.

        Returns
        -------
        forecasts : ndarray of shape (h,) or (n_series, h)
            The best model's forecasts.
        """
        return self._best().forecast(*arguments, **options)

    @_if_best_has("forecast_interval")
    def forecast_interval(self, *arguments: Any, **options: Any) -> Any:
        """Call `forecast_interval` of the best model.

        Available only if `refit` is true and the model has this method.

        Parameters
        ----------
        *arguments : tuple
            That method's positional arguments: the number of steps, `h`, and optionally `level`.
        **options : dict
            Its keyword arguments.

        Returns
        -------
        lower : ndarray of shape (h,) or (n_series, h)
            The lower bounds.
        upper : ndarray of shape (h,) or (n_series, h)
            The upper bounds.
        """
        return self._best().forecast_interval(*arguments, **options)

    @_if_best_has("forecast_frame")
    def forecast_frame(self, *arguments: Any, **options: Any) -> Any:
        """Call `forecast_frame` of the best model.

        Available only if `refit` is true and the model has this method.

        Parameters
        ----------
        *arguments : tuple
            That method's positional arguments: the number of steps, `h`.
        **options : dict
            Its keyword arguments.

        Returns
        -------
        forecasts : pyarrow.Table
            The best model's forecasts, with their keys and times.
        """
        return self._best().forecast_frame(*arguments, **options)

    def _best(self) -> Any:
        check_is_fitted(self)
        if not hasattr(self, "best_estimator_"):
            raise NotFittedError("this search kept no model; fit it with refit=True")
        return self.best_estimator_

    @property
    def classes_(self) -> Any:
        return self.best_estimator_.classes_

    @property
    def n_features_in_(self) -> int:
        return self.best_estimator_.n_features_in_

    @property
    def feature_names_in_(self) -> Any:
        return self.best_estimator_.feature_names_in_

    @feature_names_in_.setter
    def feature_names_in_(self, names: Any) -> None:  # SHAP's explainers set it, on a copy
        self.best_estimator_.feature_names_in_ = names
