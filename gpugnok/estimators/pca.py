"""`gpugnok.PCA`."""

from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from gpugnok.algos.linear.few_rows import FewRows
from gpugnok.algos.linear.moments import DOUBLE, Summary, summarise
from gpugnok.algos.linear.pca import principal_components
from gpugnok.arrays import Array
from gpugnok.config import is_count
from gpugnok.errors import InputError
from gpugnok.estimators.moments import (
    MomentColumns,
    MomentsEstimator,
    SummarisedRows,
    in_source_units,
)
from gpugnok.estimators.registry import (
    PROJECTION,
    SqlType,
)
from gpugnok.estimators.shared import parameters
from gpugnok.ops.common.scores import Score


class PCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, MomentsEstimator):
    """Principal component analysis, from one pass over well-conditioned rows.

    Parameters
    ----------
    n_components : int, float or None
        A count; or a share of the variance, between 0 and 1, to exceed; or None for all.
    whiten : bool
        Scale what `transform` gives to unit variance.
    partitions, device, verbose
        As for `KMeans`.

    Attributes
    ----------
    components_, explained_variance_, explained_variance_ratio_, singular_values_, mean_, \
noise_variance_, n_components_, n_samples_, n_features_in_, feature_names_in_
        As in scikit-learn. Each component's largest entry is positive.
    report_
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
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.partitions = partitions
        self.device = device
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """`X` is an array, a frame, a `Dataset` or `Moments`; `y` is ignored."""
        solve = partial(self._solve, self._wanted(), True)
        return self._fit_moments(solve, X, None, sample_weight, partial=False)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add rows, or `Moments`, to all those fitted so far. A batch may be of any size."""
        solve = partial(self._solve, self._wanted(), False)
        return self._fit_moments(solve, X, None, sample_weight, partial=True)

    def transform(self, X: Any) -> Any:
        with self._scoring(X) as (rows, table):
            coef = self.components_ / self._stretch()[:, None] * self._factors()
            op = Score(self._coefficients(table, self.mean_, coef, np.zeros(len(coef))))
            rows.reduce(op).fetch()
            return self._transformed(X, rows, op.output)

    def inverse_transform(self, X: Any) -> Any:
        """From components back to the columns' own units."""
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
        """The rows' mean log-likelihood under probabilistic PCA, as in scikit-learn."""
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
    ) -> tuple[dict[str, Any], float]:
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
        return fitted, rest / summary.weight

    def _check_restored(self) -> None:
        super()._check_restored()
        (kept,), width = self.explained_variance_.shape, self.n_features_in_
        if not kept or (self.components_.shape, self.mean_.shape) != ((kept, width), (width,)):
            raise ValueError(f"components_ has shape {self.components_.shape}")
