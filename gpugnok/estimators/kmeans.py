"""`gpugnok.KMeans`."""

from functools import partial
from typing import Any, Self, cast

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning

from gpugnok.algos.kmeans import lloyd as kmeans
from gpugnok.algos.kmeans import seeding
from gpugnok.arrays import BLOCK_ROWS, Array
from gpugnok.data.inputs import as_host_array
from gpugnok.data.statistics import finite_ranges
from gpugnok.data.tables.base import Table
from gpugnok.draws import derive_key
from gpugnok.engine.partitions import Partitions
from gpugnok.errors import InputError, warn
from gpugnok.estimators.registry import SqlType
from gpugnok.estimators.shared import parameters
from gpugnok.estimators.shared.base import Estimator, FitSize, Training
from gpugnok.estimators.shared.tasks import CLUSTERING
from gpugnok.ops.base import RowBuffer
from gpugnok.ops.kmeans import lloyd as ops

_SEEDINGS = ("k-means++", "random")


class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Estimator):
    """K-means clustering by Lloyd's algorithm.

    From the same initial centres it follows scikit-learn's `KMeans` iteration for iteration. An
    empty cluster is given the row that is farthest from its centre.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters, at most the number of rows.
    init : {"k-means++", "random"} or array-like, default="k-means++"
        How the initial centres are chosen. "k-means++" runs its scalable form, k-means‖, which
        takes six passes over the rows for any number of clusters. "random" draws rows at random. An
        array of shape (n_clusters, n_features) gives the centres themselves.
    n_init : int or "auto", default="auto"
        The number of runs from different initial centres, of which the one with the lowest inertia
        is kept. "auto" is 10 for `init="random"`, and otherwise 1. Given centres run once.
    max_iter : int, default=300
        The maximum number of iterations in one run.
    tol : float, default=1e-4
        A run stops when the centres' squared moves add up to at most this share of the columns'
        mean variance, or when no row changes cluster.
    warm_start : bool, default=False
        Whether a further `fit` starts from the centres of the last one.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=None
        Seeds the choice of initial centres. An int gives the same model on every fit; None draws
        from NumPy's global state.
    partitions : int or "auto", default=1
        How many pieces the rows are split into; "auto" is one for each GPU. A fit uses at most this
        many devices. The number does not change the model.
    device : str, default="auto"
        Where to run. "auto" takes the GPUs if there are any, and otherwise the CPU. The other
        values are "cpu", "cuda", a list of GPUs such as "cuda:0,2", and "emulated" or "emulated:N",
        which run the CUDA kernels slowly on the CPU, for tests.
    verbose : bool or int, default=False
        Whether to draw a progress bar on standard error.
    copy_x : bool, default=True
        Accepted for scikit-learn's sake. `X` is never changed.
    algorithm : {"lloyd", "elkan"}, default="lloyd"
        It has no effect, as both take the same steps to the same centres.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
        The centres.
    labels_ : ndarray of shape (n_samples,)
        The cluster of each training row. A model trained in SQL does not keep it.
    inertia_ : float
        The weighted sum of the training rows' squared distances to their nearest centres.
    n_iter_ : int
        The number of iterations in the run that was kept.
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
    >>> X = np.array([[0.0, 0.0], [0.0, 2.0], [10.0, 0.0], [10.0, 2.0]])
    >>> model = gg.KMeans(n_clusters=2, random_state=0).fit(X)
    >>> sorted(model.cluster_centers_.tolist())
    [[0.0, 1.0], [10.0, 1.0]]
    >>> model.inertia_
    4.0
    """

    _algorithm = "kmeans"
    _sql = SqlType(("kmeans",), CLUSTERING, standardize=True, spellings={"k": "n_clusters"})
    _stored = ("cluster_centers_", "labels_", "inertia_", "n_iter_")

    cluster_centers_: Array
    labels_: Array
    inertia_: float
    n_iter_: int

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        warm_start: bool = False,
        random_state: Any = None,
        partitions: int | str = 1,
        device: str = "auto",
        verbose: bool | int = False,
        copy_x: bool = True,
        algorithm: str = "lloyd",
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.warm_start = warm_start
        self.random_state = random_state
        self.partitions = partitions
        self.device = device
        self.verbose = verbose
        self.copy_x = copy_x
        self.algorithm = algorithm

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the cluster centres.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Training rows, of shape (n_samples, n_features), on the host or on a GPU. Numbers must
            be finite. A frame's text and categorical columns are one-hot encoded, and its dates
            count days.
        y : ignored, default=None
            Ignored. Accepted so that the estimator works in pipelines.
        sample_weight : array-like of shape (n_samples,), default=None
            A non-negative weight for each row; None weighs all rows equally. A `Dataset` carries
            its own weights.

        Returns
        -------
        self : object
            The fitted estimator.

        Warns
        -----
        ConvergenceWarning
            If there are fewer distinct clusters than `n_clusters`, or an outlier is so extreme that
            it costs the other centres precision.
        """
        self._fit(X, sample_weight)
        return self

    def _fit(self, X: Any, sample_weight: Any) -> Table:
        k = parameters.count("n_clusters", self.n_clusters)
        max_iter = parameters.count("max_iter", self.max_iter)
        tol = parameters.non_negative("tol", self.tol)
        parameters.flag("copy_x", self.copy_x)
        parameters.choice("algorithm", self.algorithm, ("lloyd", "elkan"))
        warm = parameters.flag("warm_start", self.warm_start) and hasattr(self, "cluster_centers_")
        given = self._given_centres(k, warm)
        runs, seed = self._runs(given), parameters.seed(self.random_state)

        with self._training(X, sample_weight, resume=warm) as training:
            rows, table, columns = training.rows, training.table, training.columns
            if k > rows.count:
                raise InputError(f"n_clusters={k} is more than the rows: n_samples={rows.count}")
            if given is not None and given.shape[1] != rows.width:
                raise InputError(f"init has {given.shape[1]} columns, but X has {rows.width}")
            given = None if given is None else _encode(given, table)
            _check_spans(training, columns.mean[None] if given is None else given)

            best = None
            for run in range(runs):
                start = self._seed(training, k, derive_key(seed, run)) if given is None else given
                clustering = kmeans.lloyd(rows, columns, start, max_iter=max_iter, tol=tol)
                # Rows are labelled by the centres as published, so that predict agrees.
                centres = _publish(clustering.centres, table)
                inertia = kmeans.label(rows, _encode(centres, table))
                if best is None or inertia < best[0]:
                    best = inertia, centres, clustering, run
            assert best is not None
            inertia, centres, clustering, run = best
            if run != runs - 1:
                kmeans.label(rows, _encode(centres, table))
            labels = rows.fetch(ops.LABELS)
            coarse = kmeans.coarse_column(rows, columns, clustering)
            report = rows.report(clustering.history)

        if coarse is not None:
            warn(
                f"{table.title(coarse)} runs from {columns.low[coarse]:.3g} to "
                f"{columns.high[coarse]:.3g}, which leaves the sums too coarse for the centres of "
                "the other rows; remove or clip its outliers, or any extreme weights",
                ConvergenceWarning,
            )
        if clustering.occupied < k:
            warn(
                f"found only {clustering.occupied} distinct clusters for n_clusters={k}; "
                "X may have too few distinct rows",
                ConvergenceWarning,
            )
        self._adopt(
            table,
            cluster_centers_=centres,
            labels_=labels,
            inertia_=inertia,
            n_iter_=len(clustering.history.loss),
            report_=report,
        )
        return table

    def predict(self, X: Any) -> Any:
        """Assign each row to its nearest centre.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.

        Returns
        -------
        labels : ndarray of shape (n_samples,)
            Each row's index into `cluster_centers_`, as int32. For rows on a GPU, it is a CuPy
            array on that GPU.
        """
        return self._predicted(X, self._nearest, lambda rows, labels: rows.deliver(labels))

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Find the cluster centres, and assign each training row to the nearest.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Training rows, of shape (n_samples, n_features), on the host or on a GPU. Numbers must
            be finite. A frame's text and categorical columns are one-hot encoded, and its dates
            count days.
        y : ignored, default=None
            Ignored. Accepted so that the estimator works in pipelines.
        sample_weight : array-like of shape (n_samples,), default=None
            A non-negative weight for each row; None weighs all rows equally. A `Dataset` carries
            its own weights.

        Returns
        -------
        labels : ndarray of shape (n_samples,)
            Each row's index into `cluster_centers_`, as int32. For rows on a GPU, it is a CuPy
            array on that GPU.
        """
        on_host = self._fit(X, sample_weight).home is None
        return self.labels_ if on_host else self.predict(X)

    def transform(self, X: Any) -> Any:
        """Compute each row's Euclidean distance to every centre.

        Parameters
        ----------
        X : array-like, DataFrame, Source or Dataset
            Rows, of shape (n_samples, n_features). Named columns are matched to the training
            columns by name, and others by position.

        Returns
        -------
        distances : ndarray of shape (n_samples, n_clusters)
            The distances. For rows on a GPU, it is a CuPy array on that GPU.
        """
        return self._predicted(X, self._distances, partial(self._transformed, X))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Compute the negative inertia of `X`, so that higher is better.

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
            Minus the weighted sum of the rows' squared distances to their nearest centres.
        """
        with self._scoring(X, sample_weight) as (rows, table):
            return -kmeans.label(rows, self._centres_for(table))

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _bytes(self, size: FitSize) -> int:
        return 8 * size.device_rows + 64 * parameters.count_or_one(self.n_clusters) * size.width

    def _check_restored(self) -> None:
        _checked_centres(self.cluster_centers_, "cluster_centers_", width=self.n_features_in_)

    def _nearest(self, rows: Partitions) -> RowBuffer:
        kmeans.label(rows, self._centres_for(cast(Table, rows.placement.source)))
        return ops.LABELS

    def _distances(self, rows: Partitions) -> RowBuffer:
        table = cast(Table, rows.placement.source)
        centres = self._centres_for(table)
        _refuse_overflow(table, kmeans.spans(finite_ranges(rows, table), centres), 1.0)
        rows.map(distances := ops.Distances(ops.Centres.of(centres, rows.dtype)))
        return distances.output

    def _centres_for(self, table: Table) -> Array:
        centres = _checked_centres(self.cluster_centers_, "cluster_centers_", width=table.width)
        return _encode(centres, table)

    def _given_centres(self, k: int, warm: bool) -> Array | None:
        if warm:
            return _checked_centres(self.cluster_centers_, "the warm start", k=k)
        if isinstance(self.init, str) and self.init in _SEEDINGS:
            return None
        if isinstance(self.init, str) or callable(self.init):
            raise InputError(f"init must be 'k-means++', 'random' or an array, not {self.init!r}")
        return _checked_centres(self.init, "init", k=k)

    def _runs(self, given: Array | None) -> int:
        if isinstance(self.n_init, str) and self.n_init == "auto":
            return 10 if given is None and self.init == "random" else 1
        runs = parameters.count("n_init, unless it is 'auto',", self.n_init)
        return runs if given is None else 1  # runs from the same centres would all be the same

    def _seed(self, training: Training, k: int, seed: int) -> Array:
        if self.init == "random":
            return seeding.random_rows(training.rows, k, seed)
        return seeding.scalable_plus_plus(training.rows, training.columns, k, seed)


def _checked_centres(
    centres: Any, title: str, *, k: int | None = None, width: int | None = None
) -> Array:
    values = as_host_array(centres, title).astype(np.float64)
    shape = values.shape
    if len(shape) != 2 or 0 in shape or k not in (None, shape[0]) or width not in (None, shape[1]):
        needed = f"({k or 'n_clusters'}, {width or 'n_features'})"
        raise InputError(f"{title} has shape {shape}, but must have shape {needed}")
    if not np.isfinite(values).all():
        raise InputError(f"{title} has a NaN or an infinite value")
    return values


def _encode(centres: Array, table: Table) -> Array:
    return centres.astype(np.float64) if table.encoding is None else table.encoding.encode(centres)


def _publish(centres: Array, table: Table) -> Array:
    return centres.astype(table.dtype) if table.encoding is None else table.encoding.decode(centres)


def _check_spans(training: Training, centres: Array) -> None:
    """Refuse rows whose squared distances would overflow or vanish in their float type."""
    table, columns = training.table, training.columns
    spans = kmeans.spans(columns, centres)
    _refuse_overflow(table, spans, BLOCK_ROWS * max(columns.max_weight, 1.0))
    limits, widest = np.finfo(table.dtype), (columns.high - columns.low).max()
    if 0 < widest < np.sqrt(limits.tiny / limits.eps):
        raise InputError(
            f"no column spans more than {widest:.3g}, so squared distances vanish in "
            f"{table.dtype}; scale the columns up"
        )


def _refuse_overflow(table: Table, spans: Array, terms: float) -> None:
    column = int(np.argmax(spans))
    if spans[column] > np.sqrt(float(np.finfo(table.dtype).max) / (4 * table.width * terms)):
        remedy = "rescale it" + (", or use float64" if table.dtype == np.float32 else "")
        raise InputError(
            f"{table.title(column)} spans {spans[column]:.3g} with the centres, so sums of "
            f"squared distances overflow {table.dtype}; {remedy}"
        )
