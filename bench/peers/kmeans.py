"""K-means in other libraries.

Every fit does what ours does: the given iterations, one more pass that labels the rows by the
final centres, and the labels brought to the host.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bench.rows import Rows, to_host
from bench.setting import require
from bench.spec import Call
from gpugnok.arrays import Array, ceil_div

# The cells of one chunk's distance matrix: enough to fill a card, and far from filling its memory.
_CHUNK_CELLS = 1 << 26

# cuML refuses a tolerance of zero.
_CUML_TOLERANCE = 1e-30


class Fitted(NamedTuple):
    """A fit's result, under scikit-learn's names."""

    cluster_centers_: Array
    labels_: Array
    n_iter_: int


def _scores(X: Any, centres: Any) -> Iterator[tuple[slice, Any]]:
    """Half of each squared distance, less the row's own part, with the centres down the first axis.

    That way round, CuPy's argmin reads neighbouring cells.
    """
    step, half_norms = max(_CHUNK_CELLS // len(centres), 1), (centres * centres).sum(axis=1) / 2
    for top in range(0, len(X), step):
        scores = -centres @ X[top : top + step].T
        scores += half_norms[:, None]
        yield slice(top, top + step), scores


def plain_predict(xp: Any, X: Any, centres: Any) -> Any:
    """`xp` is CuPy, or NumPy."""
    labels = xp.empty(len(X), xp.int32)
    for chunk, scores in _scores(X, centres):
        labels[chunk] = scores.argmin(axis=0)
    return labels


def plain_transform(xp: Any, X: Any, centres: Any) -> Any:
    squares = X @ (-2 * centres.T)
    squares += (centres * centres).sum(axis=1)
    squares += xp.square(X) @ xp.ones((X.shape[1], 1), X.dtype)
    return xp.sqrt(xp.maximum(squares, 0, out=squares), out=squares)


def plain_fit(xp: Any, X: Any, start: Array, iterations: int) -> Fitted:
    centres, clusters = xp.array(start), xp.arange(len(start))[:, None]
    for _ in range(iterations):
        sums, counts = xp.zeros(centres.shape), xp.zeros((len(centres), 1))
        for chunk, scores in _scores(X, centres):
            # Products do the adding: scattered atomics would queue on k × width cells.
            members = (scores.argmin(axis=0) == clusters).astype(X.dtype)
            sums += members @ X[chunk]
            counts += members @ xp.ones((members.shape[1], 1), X.dtype)
        centres = xp.where(counts > 0, sums / xp.maximum(counts, 1), centres).astype(X.dtype)
    return Fitted(to_host(centres), to_host(plain_predict(xp, X, centres)), iterations)


def cupy_fit(rows: Rows, start: Array, iterations: int) -> Call:
    return partial(plain_fit, rows.setting.cupy(), rows.cupy, start, iterations)


def sklearn_model(k: int, init: Any, iterations: int, library: str = "sklearn") -> Any:
    """scikit-learn-intelex, whose package is `sklearnex`, has the same interface."""
    KMeans = require(f"{library}.cluster").KMeans
    return KMeans(k, init=init, n_init=1, max_iter=iterations, tol=0, random_state=0)


def faiss_fit(rows: Rows, start: Array, iterations: int) -> Call:
    faiss, X, k = require("faiss"), rows.host, len(start)

    def call() -> Fitted:
        # By default faiss trains on a sample of 256 rows a centre.
        limits = {"min_points_per_centroid": 1, "max_points_per_centroid": ceil_div(len(X), k)}
        model = faiss.Kmeans(rows.width, k, niter=iterations, **limits)
        model.train(X, init_centroids=start)
        return Fitted(model.centroids, model.assign(X)[1], len(model.iteration_stats))

    return call


def faiss_predict(rows: Rows, centres: Array) -> Call:
    index = require("faiss").IndexFlatL2(rows.width)
    index.add(centres)
    return lambda: index.search(rows.host, 1)[1].ravel()


def cuml_model(k: int, init: Any, iterations: int) -> Any:
    return require("cuml.cluster").KMeans(
        n_clusters=k,
        init="scalable-k-means++" if isinstance(init, str) else init,
        n_init=1,
        max_iter=iterations,
        tol=_CUML_TOLERANCE,
        random_state=0,
        output_type="cupy",
    )


def cuml_fit(rows: Rows, k: int, init: Any, iterations: int) -> Call:
    rows.setting.cupy()
    model, X = cuml_model(k, init, iterations), rows.cupy

    def call() -> Fitted:
        model.fit(X)
        done = min(int(model.n_iter_), iterations)  # a loop that runs out may report one more
        return Fitted(to_host(model.cluster_centers_), to_host(model.labels_), done)

    return call


def flashlib_fit(rows: Rows, start: Array, iterations: int) -> Call:
    rows.setting.cupy()
    flash, torch = require("flashlib.primitives.kmeans"), require("torch")
    assign = require("flashlib.primitives.kmeans.triton.assign").euclid_assign_triton
    X = torch.from_dlpack(rows.cupy)

    def call() -> Fitted:
        first = torch.tensor(start, device=X.device)  # a fresh copy, as FlashLib writes into it
        _, centres, done = flash.flash_kmeans(
            X, len(start), max_iters=iterations, tol=0.0, init_centroids=first
        )
        labels = assign(X[None], centres[None])[0]
        return Fitted(centres.cpu().numpy(), labels.cpu().numpy(), done)

    return call


def inertia(X: Array, centres: Array) -> float:
    """One float64 yardstick for all, as each library adds up its own inertia in its own way."""
    return float(
        np.square(plain_transform(np, X.astype(float), centres.astype(float)).min(1)).sum()
    )
