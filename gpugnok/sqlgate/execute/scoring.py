"""A stored model at work: what it says of rows, and how well it does on them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugnok.algos.metrics import evaluation
from gpugnok.algos.metrics.evaluation import Metrics
from gpugnok.arrays import Array
from gpugnok.data.statistics import refuse_non_finite
from gpugnok.draws import host_generator
from gpugnok.errors import InputError, warn
from gpugnok.kernels.runtime.stream import Traffic
from gpugnok.sqlgate.catalog.definition import Definition
from gpugnok.sqlgate.execute.model_types import CLASSIFICATION, CLUSTERING, PROJECTION, REGRESSION
from gpugnok.sqlgate.execute.spooling import batch_rows

_MOST_SHOWN = 5  # classes, in a message


@dataclass(frozen=True)
class StoredModel:
    definition: Definition
    estimator: Any

    def batch_rows(self, other_columns: int = 0) -> int:
        outputs = len(self.definition.classes) + self.definition.components
        return batch_rows(len(self.estimator.encoded_features_) + outputs + other_columns)

    def value(self, rows: pa.Table) -> Array:
        """For each row one number: the prediction, or the place of its class."""
        if self.definition.task == CLASSIFICATION:
            return self.outputs(rows)[0]
        return np.asarray(self.estimator.predict(self._features(rows)), np.float64).reshape(-1)

    def outputs(self, rows: pa.Table) -> tuple[Array, Array]:
        """`value`, and a list for each row: its probabilities, components or distance."""
        task, features = self.definition.task, self._features(rows)
        if task == CLASSIFICATION:
            values = self.estimator.predict_proba(features)
            return values.argmax(axis=1).astype(np.float64), values.astype(np.float64, copy=False)
        if task == PROJECTION:
            return np.zeros(len(rows)), self.estimator.transform(features).astype(np.float64)
        value = self.value(rows)
        if task == REGRESSION:
            return value, np.empty((len(rows), 0))
        gaps = (
            self._encoded(rows) - self._encode(self.estimator.cluster_centers_)[value.astype(int)]
        )
        return value, np.sqrt(np.einsum("ij,ij->i", gaps, gaps))[:, None]

    def evaluate(self, batches: Iterable[pa.Table]) -> tuple[Metrics, Metrics, int]:
        """The model's metrics, a naive model's, and how many rows they are of."""
        parts = [self._observe(rows) for rows in map(self.labelled, batches) if len(rows)]
        if not parts:
            raise InputError("there are no rows to evaluate on, or none with a label")
        weights, *seen = (np.concatenate(column) for column in zip(*parts, strict=True))
        if not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
            raise InputError(
                f"the weights in column {self.definition.weight!r} must be present, finite, not"
                " negative and not all zero"
            )
        if self.definition.task == CLASSIFICATION:
            self._warn_of_unseen_labels(seen[0])
        return *self._judge(weights, *seen), len(weights)

    def labelled(self, rows: pa.Table) -> pa.Table:
        return with_label(rows, self.definition.label)

    def prior(self, batches: Iterable[pa.Table]) -> list[float]:
        """What a naive model learns from these rows, of which it reads the label and the weight."""
        totals = np.sum([self._label_totals(rows) for rows in batches], axis=0)
        return (totals[:-1] / totals[-1]).tolist()

    def sensitivities(self, rows: pa.Table) -> list[float]:
        """Each feature's share of the squared change in the outputs when it alone is shuffled."""
        rows, part = self._features(rows), int(self.definition.task == CLASSIFICATION)
        plain, shuffled = (
            self.outputs(rows)[part],
            rows.take(host_generator(0, "shuffle").permutation(len(rows))),
        )
        changes = [
            np.sum((self.outputs(rows.set_column(at, name, shuffled[name]))[part] - plain) ** 2)
            for at, name in enumerate(rows.column_names)
        ]
        return (np.array(changes) / (sum(changes) or 1.0)).tolist()

    def _warn_of_unseen_labels(self, truth: Array) -> None:
        classes = self.definition.classes
        if unseen := np.count_nonzero(truth == len(classes)):
            shown = ", ".join(map(repr, classes[:_MOST_SHOWN])) + ", …" * (
                len(classes) > _MOST_SHOWN
            )
            warn(
                f"in {unseen:,} of {len(truth):,} rows, column {self.definition.label!r} is none of"
                f" the model's classes ({shown}); they count as mistakes",
                UserWarning,
            )

    def _label_totals(self, rows: pa.Table) -> Array:
        if self.definition.weight is not None:
            return self._totals(self._truth(rows), self._weights(rows))
        if self.definition.task == REGRESSION:
            return self._totals(self._truth(rows), None)
        labels, counts = pc.value_counts(rows[self.definition.label]).flatten()
        return self._totals(
            self._truth(pa.table({self.definition.label: labels})), counts.to_numpy()
        )

    def _totals(self, truth: Array, weights: Array | None) -> Array:
        """The labels' sum, or each class's weight; and then the weight of all."""
        whole = len(truth) if weights is None else weights.sum()
        if self.definition.task == REGRESSION:
            return np.array([np.sum(truth if weights is None else truth * weights), whole])
        classes = len(self.definition.classes)
        return np.append(np.bincount(truth, weights, classes)[:classes], whole)

    def _observe(self, rows: pa.Table) -> tuple[Array, ...]:
        task, weights = self.definition.task, self._weights(rows)
        value, values = self.outputs(rows)
        if task == REGRESSION:
            title, truth = f"column {self.definition.label!r}", self._truth(rows)
            refuse_non_finite(title, truth, imputed=True)
            return weights, truth, value
        if task == CLASSIFICATION:
            truth, last = self._truth(rows), values.shape[1] - 1
            of_truth = values[np.arange(len(rows)), np.minimum(truth, last)] * (truth <= last)
            return weights, truth, value.astype(np.int32), of_truth, values[:, last].copy()
        gaps = self._encoded(rows) - self._training_mean()
        spreads = np.einsum("ij,ij->i", gaps, gaps)
        if task == CLUSTERING:
            return weights, values[:, 0] ** 2, spreads, value.astype(np.int32)
        values *= self.estimator._stretch()
        return weights, np.maximum(spreads - np.einsum("ij,ij->i", values, values), 0), spreads

    def _judge(self, weights: Array, first: Array, *more: Array) -> tuple[Metrics, Metrics]:
        task, count = self.definition.task, len(weights)
        if task in (CLUSTERING, PROJECTION):
            error = "mean_squared_distance" if task == CLUSTERING else "reconstruction_error"
            own, naive = (
                evaluation.approximation(error, s, more[0], weights) for s in (first, more[0])
            )
            if task == CLUSTERING:
                centres = self._encode(self.estimator.cluster_centers_)
                own["davies_bouldin"] = evaluation.davies_bouldin(
                    more[1], first**0.5, centres, weights
                )
            return own, naive
        # A model that was fitted in Python has none, so its rival learns from the rows at hand.
        totals = self._totals(first, weights)
        prior = np.array(self.definition.prior or totals[:-1] / totals[-1])
        if task == REGRESSION:
            return evaluation.regression(first, more[0], weights), evaluation.regression(
                first, prior, weights
            )
        chosen, of_truth, of_last = more
        likeliest, shares = np.full(count, prior.argmax()), np.append(prior, 0)[first]
        return (
            evaluation.classification(first, chosen, of_truth, of_last, weights, len(prior)),
            evaluation.classification(
                first, likeliest, shares, np.zeros(count), weights, len(prior)
            ),
        )

    def _truth(self, rows: pa.Table) -> Array:
        """Numbers; or each class's place, and their count for a label that is none of them."""
        labels, classes = rows[self.definition.label], self.definition.classes
        if self.definition.task == REGRESSION:
            return labels.to_numpy().astype(np.float64, copy=False)
        known = pa.array(self.estimator.classes_).cast(labels.type)
        return pc.index_in(labels, known).fill_null(len(classes)).to_numpy()

    def _weights(self, rows: pa.Table) -> Array:
        if self.definition.weight not in rows.column_names:
            return np.ones(len(rows))
        return rows[self.definition.weight].cast(pa.float64(), safe=False).to_numpy()

    def _features(self, rows: pa.Table) -> pa.Table:
        return rows.select(list(self.definition.features))

    def _encoded(self, rows: pa.Table) -> Array:
        """The rows in the units in which the model measures distances."""
        table = self.estimator._binding().read(self._features(rows))
        encoded = np.empty((table.count, table.width), table.dtype)
        table.on_host(Traffic()).read_into(0, encoded)
        return encoded

    def _encode(self, points: Array) -> Array:
        encoding = self.estimator._encoding
        return points if encoding is None else encoding.encode(points)

    def _training_mean(self) -> Array:
        """Encoded. KMeans keeps it only as what fills a NULL, so one fitted in Python has none."""
        if self.definition.task == PROJECTION:
            return self._encode(self.estimator.mean_)
        encoding = self.estimator._encoding
        return np.array(np.nan) if encoding is None else encoding.encode(encoding.rules[:, 0])


def with_label(rows: pa.Table, label: str | None) -> pa.Table:
    """Without the rows whose label is NULL or NaN."""
    if label is None:
        return rows
    missing = rows[label].is_null(nan_is_null=True)
    return rows.filter(pc.invert(missing)) if pc.any(missing).as_py() else rows


def metric_rows(own: Metrics, naive: Metrics, count: int, evaluated_on: str) -> list[list[Any]]:
    def defined(value: float) -> float | None:
        return value if np.isfinite(value) else None

    return [
        [name, defined(value), defined(naive.get(name, np.nan)), evaluated_on, count]
        for name, value in own.items()
    ]


def as_lists(values: Array) -> pa.Array:
    offsets = np.arange(len(values) + 1, dtype=np.int32) * np.int32(values.shape[1])
    return pa.ListArray.from_arrays(offsets, values.reshape(-1))


@contextmanager
def without_row_numbers(prefix: str = "") -> Iterator[None]:
    """An estimator counts rows within a batch, which means nothing to the caller."""
    try:
        yield
    except InputError as error:
        cause = re.sub(r"(, first)? in row [0-9,]*[0-9]", "", str(error))
        error.args = (prefix + cause,)
        raise
