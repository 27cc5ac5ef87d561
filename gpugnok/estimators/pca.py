"""`gpugnok.PCA`."""

from functools import partial
from numbers import Real
from typing import Any, Self, cast

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from gpugnok.algos.linear.few_rows import FewRows
from gpugnok.algos.linear.moments import DOUBLE, Summary, summarise
from gpugnok.algos.linear.pca import principal_components
from gpugnok.arrays import Array
from gpugnok.config import is_count
from gpugnok.data.tables.base import Table
from gpugnok.engine.partitions import Partitions
from gpugnok.engine.report import History
from gpugnok.errors import InputError
from gpugnok.estimators.moments import (
    MomentColumns,
    MomentsEstimator,
    SummarisedRows,
    in_source_units,
)
from gpugnok.estimators.registry import SqlType
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.tasks import PROJECTION
from gpugnok.ops.base import RowBuffer
from gpugnok.ops.common.scores import Score

_SOLVERS = ("auto", "full", "covariance_eigh", "arpack", "randomized")


class PCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, MomentsEstimator):
    """Principal component analysis.

    The decomposition is exact, never randomised. A fit takes one pass over the rows, and a second
    only if a wanted component is too small for the first to resolve.

    Parameters
    ----------
    n_components : int, float or None, default=None
        The number of components to keep. A float between 0 and 1 keeps the fewest that explain more
        than that share of the variance. None keeps min(n_samples, n_features).
    whiten : bool, default=False
        Whether `transform` scales each component to unit variance.
    copy : bool, default=True
        Accepted for scikit-learn's sake. `X` is never changed.
    svd_solver : str, default="auto"
        Any of scikit-learn's solvers is accepted. The decomposition is exact with all of them.
    tol : float, default=0.0
        Accepted for scikit-learn's sake, and unused.
    iterated_power : int or "auto", default="auto"
        Accepted for scikit-learn's sake, and unused.
    n_oversamples : int, default=10
        Accepted for scikit-learn's sake, and unused.
    power_iteration_normalizer : str, default="auto"
        Accepted for scikit-learn's sake, and unused.
    random_state : int, RandomState instance or None, default=None
        Accepted for scikit-learn's sake. The fit draws nothing.
    partitions : int or "auto", default=1
        How many pieces the rows are split into; "auto" is one for each GPU. A fit uses at most this
        many devices. The number does not change the model.
    device : str, default="auto"
        Where to run. "auto" takes the GPUs if there are any, and otherwise the CPU. The other
        values are "cpu", "cuda", a list of GPUs such as "cuda:0,2", and "emulated" or "emulated:N",
        which run the CUDA kernels slowly on the CPU, for tests.
    verbose : bool or int, default=False
        Whether to draw a progress bar on standard error.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The principal axes, by decreasing variance. Each one's largest entry is positive.
    explained_variance_ : ndarray of shape (n_components,)
        The variance along each component.
    explained_variance_ratio_ : ndarray of shape (n_components,)
        Each component's share of the total variance.
    singular_values_ : ndarray of shape (n_components,)
        The singular values of the centred rows.
    mean_ : ndarray of shape (n_features,)
        The weighted mean of each column.
    noise_variance_ : float
        The mean variance of the components that were not kept; 0 if all were.
    n_components_ : int
        The number of components that were kept.
    n_samples_ : int
        The number of training rows of positive weight.
    n_features_in_ : int
        The number of columns seen in `fit`, before any encoding.
    feature_names_in_ : ndarray of shape (n_features,)
        The columns' names. Present only if the training rows had names.
    encoded_features_ : list of str
        A name for each column that the model works on: "x" for a number, or "x=level" for the
        indicator of a category.
    report_ : Report
        Where the fit ran and what it cost. Print it, or call its `to_dict`.

    Examples
    --------
    >>> import numpy as np
    >>> import gpugnok as gg
    >>> X = np.array([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]])
    >>> model = gg.PCA(n_components=1).fit(X)
    >>> model.components_.round(6)
    array([[0.6, 0.8]])
    >>> model.transform([[9.0, 12.0]]).round(6)
    array([[10.]])
    """

    _algorithm = "pca"
    _sql = SqlType(("pca",), PROJECTION, standardize=True, spellings={"k": "n_components"})
    _stored = (
        *("components_", "explained_variance_", "explained_variance_ratio_", "singular_values_"),
        *("mean_", "noise_variance_", "n_components_", "n_samples_", "_summary"),
    )

    components_: Array
    explained_variance_: Array
    mean_: Array
    noise_variance_: float

    def __init__(
        self,
        n_components: int | float | None = None,
        *,
        whiten: bool = False,
        copy: bool = True,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Any = None,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.copy = copy
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state
        self.partitions = partitions
        self.device = device
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the principal components of rows, or of their `Moments`.

        Parameters
        ----------
        X : array-like, DataFrame, Source, Dataset or Moments
            Training rows, of shape (n_samples, n_features), on the host or on a GPU. Numbers must
            be finite. A frame's text and categorical columns are one-hot encoded, and its dates
            count days. `Moments` carry their own weights.
        y : ignored, default=None
            Ignored. Accepted so that the estimator works in pipelines.
        sample_weight : array-like of shape (n_samples,), default=None
            A non-negative weight for each row, which counts as so many repeats of it. A `Dataset`
            carries its own weights.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        solve = partial(self._solve, self._wanted(), True)
        return self._fit_moments(solve, X, None, sample_weight, partial=False)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add a batch of rows to all those fitted so far, and solve again.

        The model keeps only the rows' moments, so its memory does not grow. It cannot follow a
        `fit` that kept none: one on encoded columns, or on more than 128 columns with no more rows
        than columns.

        Parameters
        ----------
        X : array-like, DataFrame, Source, Dataset or Moments
            A batch of rows of any size, with columns of numbers only; or its `Moments`.
        y : ignored, default=None
            Ignored. Accepted so that the estimator works in pipelines.
        sample_weight : array-like of shape (n_samples,), default=None
            A non-negative weight for each row, which counts as so many repeats of it. A `Dataset`
            carries its own weights.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        solve = partial(self._solve, self._wanted(), False)
        return self._fit_moments(solve, X, None, sample_weight, partial=True)

    def transform(self, X: Any) -> Any:
        """Project rows onto the principal components.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.

        Returns
        -------
        projected : ndarray of shape (n_samples, n_components)
            Each row's coordinates along the components. For rows on a GPU, it is a CuPy array on
            that GPU.
        """
        return self._predicted(X, self._coordinates, partial(self._transformed, X))

    def inverse_transform(self, X: Any) -> Any:
        """Map coordinates along the components back to the original columns.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_components)
            Coordinates, as `transform` gives them.

        Returns
        -------
        rows : ndarray of shape (n_samples, n_features)
            The reconstructed rows, in the columns' own units. For rows on a GPU, it is a CuPy array
            on that GPU.
        """
        with self._scoring(X, bind=False) as (rows, table):
            if table.width != len(self.components_):
                raise InputError(
                    f"X has {table.width} columns, for {len(self.components_)} components"
                )
            coef = (self.components_ * self._stretch()[:, None] / self._factors()).T
            op = Score(self._coefficients(table, np.zeros(table.width), coef, self.mean_))
            rows.reduce(op).fetch()
            return rows.deliver(op.output)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Compute the mean log-likelihood of `X` under probabilistic PCA, as in scikit-learn.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.
        y : ignored, default=None
            Ignored. Accepted so that the estimator works in pipelines.
        sample_weight : array-like of shape (n_samples,), default=None
            A non-negative weight for each row; None weighs all rows equally. A `Dataset` carries
            its own weights.

        Returns
        -------
        score : float
            The weighted mean of the rows' log-likelihoods; minus infinity if the model has no
            variance in some direction.
        """
        check_is_fitted(self)
        with self._training(X, sample_weight, resume=True) as run:
            summary = summarise(run.rows, run.columns, DOUBLE)
        gap = summary.mean - (self._encoding.encode(self.mean_) if self._encoding else self.mean_)
        spread, width = summary.products / summary.weight + np.outer(gap, gap), len(gap)
        along = np.sum(self.components_ @ spread * self.components_, axis=1)
        variances, rest = self.explained_variance_, width - len(along)
        if not variances.all() or (rest and not self.noise_variance_):
            return -np.inf
        cost = np.sum(along / variances + np.log(variances)) + width * np.log(2 * np.pi)
        if rest:
            noise = self.noise_variance_
            cost += (np.trace(spread) - along.sum()) / noise + rest * np.log(noise)
        return float(-cost / 2)

    def _coordinates(self, rows: Partitions) -> RowBuffer:
        table = cast(Table, rows.placement.source)
        coef = self.components_ / self._stretch()[:, None] * self._factors()
        op = Score(self._coefficients(table, self.mean_, coef, np.zeros(len(coef))))
        rows.reduce(op).fetch()
        return op.output

    def score_samples(self, X: Any) -> Any:
        """Compute each row's log-likelihood under probabilistic PCA.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.

        Returns
        -------
        log_likelihoods : ndarray of shape (n_samples,)
            Minus infinity if the model has no variance in some direction. For rows on a GPU, it is
            a CuPy array on that GPU.
        """
        variances = self._variances()
        whitening = self._covariance_to(-0.5) if variances.all() else np.zeros((1, len(variances)))
        with self._scoring(X) as (rows, table):
            coef = whitening * self._factors()
            op = Score(self._coefficients(table, self.mean_, coef, np.zeros(len(coef))))
            rows.reduce(op).fetch()
            whitened = rows.deliver(op.output)
        constant = np.log(2 * np.pi * variances).sum() if variances.all() else np.inf
        return -((whitened * whitened).sum(axis=1) + float(constant)) / 2

    def get_covariance(self) -> Array:
        """Compute the columns' covariance under probabilistic PCA. `whiten` does not change it.

        Returns
        -------
        covariance : ndarray of shape (n_features, n_features)
            It has `explained_variance_` along the components, and `noise_variance_` in every other
            direction.
        """
        return self._covariance_to(1)

    def get_precision(self) -> Array:
        """Compute the inverse of `get_covariance`.

        Returns
        -------
        precision : ndarray of shape (n_features, n_features)
            The inverse of the covariance.

        Raises
        ------
        InputError
            If the model has no variance in some direction.
        """
        if not self._variances().all():
            raise InputError("the covariance is singular; keep fewer components than X has rank")
        return self._covariance_to(-1)

    def _variances(self) -> Array:
        """The eigenvalues of the covariance."""
        check_is_fitted(self)
        kept, width = self.components_.shape
        return np.append(self.explained_variance_, np.full(width - kept, self.noise_variance_))

    def _covariance_to(self, power: float) -> Array:
        variances, (kept, width) = self._variances() ** power, self.components_.shape
        noise = variances[-1] if kept < width else 0.0
        along = self.components_.T * (variances[:kept] - noise)
        return along @ self.components_ + noise * np.eye(width)

    def _stretch(self) -> Array:
        deviations = np.sqrt(self.explained_variance_)
        if not self.whiten:
            return np.ones_like(deviations)
        # A component with no variance holds only rounding, which whitening must not blow up.
        return np.where(deviations > 1e-14 * deviations[0], deviations, max(deviations[0], 1.0))

    def _factors(self) -> Array | float:
        """A model trained in SQL has components of the standardised columns."""
        return 1.0 if self._encoding is None else self._encoding.factors

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _wanted(self) -> int | float | None:
        parameters.flag("whiten", self.whiten)
        parameters.choice("svd_solver", self.svd_solver, _SOLVERS)
        wanted = self.n_components
        if wanted is None or is_count(wanted):
            return wanted and int(wanted)
        if isinstance(wanted, Real) and 0 < float(wanted) < 1:
            return float(wanted)
        raise InputError(
            f"n_components must be a count, a share between 0 and 1, or None; not {wanted!r}"
        )

    def _solve(
        self,
        wanted: int | float | None,
        final: bool,
        summary: Summary | FewRows,
        schema: MomentColumns,
        source: SummarisedRows,
    ) -> tuple[dict[str, Any], History]:
        rows, width = summary.rows, schema.width
        most = min(rows, width)
        if wanted is not None and wanted > (most if final else width):
            raise InputError(
                f"n_components={wanted} is more than the rows or the columns: "
                f"n_samples={rows}, n_features={width}"
            )
        directions, squares, rest = principal_components(summary, wanted or most, source)
        # Weights count as repeats. Ones too small for that are taken as shares of the rows.
        freedom = summary.weight - min(1.0, summary.weight / rows)
        freedom, kept = freedom or 1.0, len(directions)
        fitted = {
            "components_": directions,
            "explained_variance_": squares / freedom,
            "explained_variance_ratio_": squares / (squares.sum() + rest or 1.0),
            "singular_values_": np.sqrt(squares),
            "mean_": in_source_units(summary.mean, schema),
            "noise_variance_": rest / freedom / (most - kept) if kept < most else 0.0,
            "n_components_": kept,
            "n_samples_": rows,
        }
        return fitted, History([rest / summary.weight], True)

    def _check_restored(self) -> None:
        super()._check_restored()
        (kept,), width = self.explained_variance_.shape, self.n_features_in_
        if not kept or (self.components_.shape, self.mean_.shape) != ((kept, width), (width,)):
            raise ValueError(f"components_ has shape {self.components_.shape}")
