"""A fitted model on Arrow tables: its outputs, and its metrics beside those of a baseline."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugnok.algos.metrics import evaluation
from gpugnok.algos.metrics.curves import ConfusionMatrix
from gpugnok.algos.metrics.evaluation import ClassPredictions, Evaluation
from gpugnok.arrays import Array
from gpugnok.data.spooling import batch_rows
from gpugnok.data.statistics import refuse_non_finite
from gpugnok.draws import host_generator
from gpugnok.errors import DataWarning, InputError, warn
from gpugnok.estimators.shared.tasks import CLASSIFICATION, CLUSTERING, PROJECTION, REGRESSION
from gpugnok.kernels.runtime.stream import Traffic

_MOST_SHOWN = 5  # classes, in a message


class Outputs(NamedTuple):
    #: One number for each row: its prediction, or the index of its class or cluster.
    value: Array
    #: A vector for each row: its probabilities, its components or its distance.
    vector: Array


class Contributions(NamedTuple):
    """A row's baseline and its values add up to its raw score."""

    baseline: Array
    #: A row for each row, and a column for each of the model's `explained_features`.
    values: Array


@dataclass
class TableModel:
    """A fitted estimator, with the names of the columns that it reads from a table."""

    estimator: Any
    task: str
    features: list[str]
    label: str | None = None
    weight: str | None = None
    #: The result of `learn_prior`. Without it, the baseline learns from the rows evaluated.
    prior: Sequence[float] = ()
    #: Of two classes, the index of the one that the metrics, thresholds and explanations are about.
    positive: int = 1
    _threshold: float | None = None

    def set_threshold(self, threshold: Any) -> None:
        """Predict the positive class wherever its probability is at least this."""
        if self.task != CLASSIFICATION or len(self.estimator.classes_) != 2:
            raise InputError("threshold is for a classifier of two classes, and this is not one")
        if type(threshold) not in (int, float, Decimal) or not 0 <= threshold <= 1:
            raise InputError(f"threshold must be a probability from 0 to 1, not {threshold!r}")
        self._threshold = float(threshold)

    def batch_rows(self, other_columns: int = 0) -> int:
        """How many rows to score at a time."""
        vectors = (getattr(self.estimator, name, ()) for name in ("classes_", "components_"))
        width = len(self.estimator.encoded_features_) + sum(map(len, vectors))
        return batch_rows(width + other_columns)

    def value(self, rows: pa.Table) -> Array:
        """`outputs(rows).value`, without the cost of the vectors."""
        if self.task == CLASSIFICATION:
            return self.outputs(rows).value
        predicted = self.estimator.predict(rows.select(self.features))
        return np.asarray(predicted, np.float64).reshape(-1)

    def outputs(self, rows: pa.Table) -> Outputs:
        features = rows.select(self.features)
        if self.task == CLASSIFICATION:
            shares = self.estimator.predict_proba(features).astype(np.float64, copy=False)
            return Outputs(self._chosen(shares).astype(np.float64), shares)
        if self.task == PROJECTION:
            components = self.estimator.transform(features).astype(np.float64)
            return Outputs(np.zeros(len(rows)), components)
        value = self.value(rows)
        if self.task == REGRESSION:
            return Outputs(value, np.empty((len(rows), 0)))
        centres = self._encode(self.estimator.cluster_centers_)[value.astype(int)]
        return Outputs(value, np.sqrt(_squared_norms(self._encoded(rows) - centres))[:, None])

    def explained_features(self) -> list[str]:
        """An offset is part of the baseline."""
        transform = self.estimator._feature_transform
        features = transform.expressions if transform else self.features
        return [name for name in features if name != self.estimator._offset_column]

    def explain(self, rows: pa.Table, classes: Array | None = None) -> Contributions:
        """The SHAP values of one raw score for each row.

        `classes` has the index of the class to explain in each row. By default that is the
        positive one of two classes, and of more, the row's predicted one.
        """
        if not hasattr(self.estimator, "explain"):
            raise InputError(
                "only trees, forests, boosting, linear models and GLMs can be explained, not "
                f"{type(self.estimator).__name__}"
            )
        if not len(rows):
            return Contributions(np.empty(0), np.empty((0, len(self.explained_features()))))
        if classes is None and self.task == CLASSIFICATION:
            is_binary = len(self.estimator.classes_) == 2
            classes = np.full(len(rows), self.positive) if is_binary else self.value(rows)
        offset = getattr(self.estimator, "_offset_column", None)
        read = self.features + [offset] * (offset in set(rows.column_names) - set(self.features))
        values, baseline, _ = self.estimator.explain(rows.select(read))
        if values.ndim == 2:
            if classes is not None and self.task == CLASSIFICATION:
                signs = np.where(classes == 0, -1.0, 1.0)  # a lone score is the second's log-odds
                return Contributions(baseline * signs, values * signs[:, None])
            return Contributions(baseline, values)
        if classes is None:
            classes = np.full(len(rows), values.shape[2] - 1)
        each, chosen = np.arange(len(rows)), classes.astype(np.intp)
        return Contributions(baseline[each, chosen], values[each, :, chosen])

    def evaluate(self, batches: Iterable[pa.Table]) -> Evaluation:
        """Rows without a label are left out."""
        return self.summarise(self.row_results(batches))

    def row_results(self, batches: Iterable[pa.Table]) -> list[tuple[Array, ...]]:
        labelled = (with_label(rows, self.label) for rows in batches)
        return [self._row_results(rows) for rows in labelled if len(rows)]

    def summarise(self, parts: list[tuple[Array, ...]]) -> Evaluation:
        if not parts:
            raise InputError("there are no rows to evaluate on, or none with a label")
        weights, *results = (np.concatenate(column) for column in zip(*parts, strict=True))
        if not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
            raise InputError(
                f"the weights in column {self.weight!r} must be present, finite, not negative and"
                " not all zero"
            )
        if self.task in (CLUSTERING, PROJECTION):
            return self._evaluate_approximation(weights, *results)
        truth, *predicted = results
        totals = self._totals(truth, weights)
        prior = np.array(self.prior or totals[:-1] / totals[-1])
        if self.task == REGRESSION:
            own, naive = (evaluation.regression(truth, p, weights) for p in (*predicted, prior))
            return Evaluation(own, naive, len(weights))
        self._warn_of_unseen_labels(truth)
        usual = ClassPredictions.of_prior(self._chosen(prior[None])[0], prior, truth)
        (own, curve), (naive, _) = (
            evaluation.classification(truth, p, weights, len(prior), self.positive)
            for p in (ClassPredictions(*predicted), usual)
        )
        confusion = ConfusionMatrix.of(truth, predicted[0], len(prior))
        return Evaluation(own, naive, len(weights), confusion, curve)

    def learn_prior(self, batches: Iterable[pa.Table]) -> list[float]:
        """What the baseline predicts: each class's share of the weight, or the label's mean."""
        totals = np.sum([self._label_totals(rows) for rows in batches], axis=0)
        return (totals[:-1] / totals[-1]).tolist()

    def permutation_importances(self, rows: pa.Table) -> list[float]:
        """Each feature's share of the squared change in the outputs when it alone is shuffled."""
        rows, part = rows.select(self.features), int(self.task == CLASSIFICATION)
        plain = self.outputs(rows)[part]
        shuffled = rows.take(host_generator(0, "shuffle").permutation(len(rows)))
        changes = [
            np.sum((self.outputs(rows.set_column(at, name, shuffled[name]))[part] - plain) ** 2)
            for at, name in enumerate(rows.column_names)
        ]
        return (np.array(changes) / (sum(changes) or 1.0)).tolist()

    def _chosen(self, shares: Array) -> Array:
        if self._threshold is None:
            return shares.argmax(axis=1)
        return np.where(
            shares[:, self.positive] >= self._threshold, self.positive, 1 - self.positive
        )

    def _row_results(self, rows: pa.Table) -> tuple[Array, ...]:
        """The rows' weights, and then the few numbers of each row that the metrics need."""
        weights, (value, vector) = self._weights(rows), self.outputs(rows)
        if self.task == REGRESSION:
            refuse_non_finite(f"column {self.label!r}", truth := self._truth(rows), imputed=True)
            return weights, truth, value
        if self.task == CLASSIFICATION:
            return (
                weights,
                (truth := self._truth(rows)),
                *ClassPredictions.of(value, vector, truth, self.positive),
            )
        spreads = _squared_norms(self._encoded(rows) - self._training_mean())
        if self.task == CLUSTERING:
            return weights, vector[:, 0] ** 2, spreads, value.astype(np.int32)
        vector *= self.estimator._stretch()
        return weights, np.maximum(spreads - _squared_norms(vector), 0), spreads

    def _evaluate_approximation(
        self, weights: Array, squares: Array, spreads: Array, clusters: Array | None = None
    ) -> Evaluation:
        name = "reconstruction_error" if clusters is None else "mean_squared_distance"
        own, naive = (
            evaluation.approximation(name, s, spreads, weights) for s in (squares, spreads)
        )
        if clusters is not None:
            centres, distances = self._encode(self.estimator.cluster_centers_), squares**0.5
            own["davies_bouldin"] = evaluation.davies_bouldin(clusters, distances, centres, weights)
        return Evaluation(own, naive, len(weights))

    def _warn_of_unseen_labels(self, truth: Array) -> None:
        classes = self.estimator.classes_.tolist()
        if unseen := np.count_nonzero(truth == len(classes)):
            shown = [*map(repr, classes[:_MOST_SHOWN]), "…"][: len(classes)]
            warn(
                f"in {unseen:,} of {len(truth):,} rows, column {self.label!r} is none of the"
                f" model's classes ({', '.join(shown)}); they count as mistakes",
                DataWarning,
            )

    def _label_totals(self, rows: pa.Table) -> Array:
        if self.weight is not None:
            return self._totals(self._truth(rows), self._weights(rows))
        column = rows[self.label]
        if self.task == REGRESSION:
            if pa.types.is_floating(column.type):  # summed in float64, with no copy
                return np.array([pc.sum(column).as_py(), len(column)])
            return self._totals(self._truth(rows), None)
        if pa.types.is_boolean(column.type):  # counting bits is far quicker than hashing them
            trues = pc.sum(column).as_py()
            labels, counts = pa.array([False, True]), pa.array([len(column) - trues, trues])
        else:
            labels, counts = pc.value_counts(column).flatten()
        return self._totals(self._truth(pa.table({self.label: labels})), counts.to_numpy())

    def _totals(self, truth: Array, weights: Array | None) -> Array:
        """The labels' sum, or each class's weight; and then the total weight."""
        whole = len(truth) if weights is None else weights.sum()
        if self.task == REGRESSION:
            return np.array([np.sum(truth if weights is None else truth * weights), whole])
        classes = len(self.estimator.classes_)
        return np.append(np.bincount(truth, weights, classes)[:classes], whole)

    def _truth(self, rows: pa.Table) -> Array:
        """Numbers, or class indices. A label that is no class gets the number of classes."""
        labels = rows[self.label]
        if self.task == REGRESSION:
            return labels.to_numpy().astype(np.float64, copy=False)
        known = pa.array(self.estimator.classes_).cast(labels.type)
        return pc.index_in(labels, known).fill_null(len(known)).to_numpy()

    def _weights(self, rows: pa.Table) -> Array:
        if self.weight not in rows.column_names:
            return np.ones(len(rows))
        return rows[self.weight].cast(pa.float64(), safe=False).to_numpy()

    def _encoded(self, rows: pa.Table) -> Array:
        """The rows in the units in which the model measures distances."""
        features = self.estimator._features_of(rows.select(self.features))
        table = self.estimator._binding().read(features)
        encoded = np.empty((table.count, table.width), table.dtype)
        table.on_host(Traffic()).read_into(0, encoded)
        return encoded

    def _encode(self, points: Array) -> Array:
        encoding = self.estimator._encoding
        return points if encoding is None else encoding.encode(points)

    def _training_mean(self) -> Array:
        """Encoded. KMeans keeps it only as its imputed values, so it is NaN if there are none."""
        if self.task == PROJECTION:
            return self._encode(self.estimator.mean_)
        encoding = self.estimator._encoding
        return np.array(np.nan) if encoding is None else encoding.encode(encoding.rules[:, 0])


def positive_index(classes: list[Any], positive_class: Any) -> int:
    """Its place among two sorted classes. A label may also be given as its text."""
    if len(classes) != 2:
        found = f"{len(classes):,}" if classes else "none, as it does not classify"
        raise InputError(f"positive_class is for two classes, and this model has {found}")
    for at, label in enumerate(classes):
        if positive_class == label or str(positive_class) == str(label):
            return at
    first, second = classes
    raise InputError(f"positive_class must be {first!r} or {second!r}, not {positive_class!r}")


def with_label(rows: pa.Table, label: str | None) -> pa.Table:
    """Without the rows whose label is NULL or NaN."""
    if label is None:
        return rows
    missing = rows[label].is_null(nan_is_null=True)
    return rows.filter(pc.invert(missing)) if pc.any(missing).as_py() else rows


def _squared_norms(rows: Array) -> Array:
    return np.einsum("ij,ij->i", rows, rows)
