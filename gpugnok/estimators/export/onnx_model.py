"""Each family of models as an ONNX graph. Its numbers are float64."""

from typing import Any

import numpy as np
import onnx

from gpugnok.arrays import Array
from gpugnok.errors import InputError
from gpugnok.estimators.export import onnx_trees
from gpugnok.estimators.export.ensemble import Ensemble
from gpugnok.estimators.export.onnx_graph import ROWS, Graph
from gpugnok.estimators.export.onnx_inputs import Inputs
from gpugnok.estimators.kmeans import KMeans
from gpugnok.estimators.mlp import MLPClassifier, MLPRegressor
from gpugnok.estimators.pca import PCA
from gpugnok.estimators.shared.base import Estimator
from gpugnok.estimators.shared.predicting import Classifier, Predictor
from gpugnok.estimators.shared.trees import TreeModel

_ACTIVATIONS = {"relu": "Relu", "tanh": "Tanh", "logistic": "Sigmoid", "identity": "Identity"}


def to_onnx(model: Estimator, offset: bool) -> onnx.ModelProto:
    if not isinstance(model, Predictor | KMeans | PCA):
        raise InputError(
            f"{type(model).__name__} has no ONNX form: an ONNX model maps rows to predictions, "
            "and this one continues the series that it was fitted to; use save"
        )
    if offset and not model._takes_offset:
        raise InputError(f"{type(model).__name__} takes no offset")
    if offset and len(getattr(model, "classes_", ())) > 2:
        raise InputError(
            "an offset is added to the log-odds of two classes, and the model has more"
        )
    binding = model._binding()
    graph = Graph([*(binding.names or ["X"]), model._offset_column or ""])
    inputs = Inputs(graph, binding)
    if isinstance(model, KMeans):
        _clusters(graph, inputs.encoded(), model)
    elif isinstance(model, PCA):
        coef = model.components_ / model._stretch()[:, None] * model._factors()
        components = _linear(graph, inputs.encoded(), model, model.mean_, coef)
        graph.output("components", components, np.float64, [ROWS, len(coef)])
    else:
        _predictions(graph, inputs, model, offset or model._offset_column is not None)
    return graph.finish(model._algorithm)


def _predictions(graph: Graph, inputs: Inputs, model: Any, offset: bool) -> None:
    exponential = False
    if isinstance(model, TreeModel):
        ensemble = Ensemble.of(model)
        scores = onnx_trees.raw_scores(graph, inputs, ensemble)
        flat, exponential = len(ensemble.scale.base) == 1, ensemble.scale.exponential
    elif isinstance(model, MLPClassifier | MLPRegressor):
        scores = _network(graph, inputs.encoded(), model)
        flat = model.n_outputs_ == 1 and getattr(model, "_flat", True)
    else:
        coef = np.atleast_2d(np.asarray(model.coef_, np.float64))
        at_origin = model.intercept_ + (coef * model._origin).sum(axis=1)
        about_origin = _linear(graph, inputs.encoded(), model, model._origin, coef)
        scores = graph.op("Add", about_origin, at_origin)
        flat, exponential = np.ndim(model.coef_) == 1, getattr(model, "_log_link", False)
    if offset:
        scores = graph.op("Add", scores, inputs.offsets(model._offset_column))
    if isinstance(model, Classifier):
        _classes(graph, scores, model)
        return
    means = graph.op("Exp", scores) if exponential else scores
    if flat:
        graph.output("prediction", graph.op("Squeeze", means, np.array([1])), np.float64, [ROWS])
    else:
        graph.output("prediction", means, np.float64, [ROWS, model._target_count()])


def _classes(graph: Graph, scores: str, model: Classifier) -> None:
    kind = model.classes_.dtype
    is_number, classes = kind.kind in "biuf", model.classes_
    labels = classes.astype(kind.name) if is_number else np.array([*map(str, classes)], object)
    if model._logits and len(labels) == 2:  # the first class scores zero
        scores = graph.op("Mul", scores, np.array([0.0, 1.0]))
    best = graph.op("ArgMax", scores, axis=1, keepdims=0)
    graph.output("label", graph.op("Gather", labels, best), labels.dtype, [ROWS])
    shares = graph.op("Softmax", scores, axis=1) if model._logits else scores
    graph.output("probabilities", shares, np.float64, [ROWS, len(labels)])


def _linear(graph: Graph, rows: str, model: Estimator, origin: Array, coef: Array) -> str:
    """`coef @ (x − origin)`, which are in the source's units, for rows that are encoded."""
    origin, coef = origin.astype(np.float64), coef.astype(np.float64)
    if (encoding := model._encoding) is not None:
        origin, coef = encoding.encode(origin), coef / encoding.factors
    return graph.op("MatMul", graph.op("Sub", rows, origin), coef.T)


def _network(graph: Graph, rows: str, model: MLPClassifier | MLPRegressor) -> str:
    network, parameters = model._fitted(np.dtype(np.float64))
    for depth, layer in enumerate(network.layers(parameters)):
        rows = graph.op(_ACTIVATIONS[network.activation], rows) if depth else rows
        rows = graph.op("Add", graph.op("MatMul", rows, layer[:-1]), layer[-1])
    return rows


def _clusters(graph: Graph, rows: str, model: KMeans) -> None:
    """Differences are squared, as a product of matrices would cancel near a centre."""
    centres = np.asarray(model.cluster_centers_, np.float64)
    centres = centres if model._encoding is None else model._encoding.encode(centres)

    def squared_distances(centre: str) -> str:
        gaps = graph.op("Sub", rows, centre)
        return graph.op("ReduceSum", graph.op("Mul", gaps, gaps), np.array([1]), keepdims=0)

    squares = graph.op("Transpose", graph.scan(centres, [np.float64], squared_distances))
    graph.output("label", graph.op("ArgMin", squares, axis=1, keepdims=0), np.int64, [ROWS])
    graph.output("distances", graph.op("Sqrt", squares), np.float64, [ROWS, len(centres)])
