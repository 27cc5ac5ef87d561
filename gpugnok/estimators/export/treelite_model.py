"""Trees as a Treelite model. Its builder takes a call for each node, so it only makes trees of one
leaf, whose fields are then replaced by whole arrays."""

from typing import Any

import numpy as np
import treelite
from treelite.model_builder import Metadata, ModelBuilder, PostProcessorFunc, TreeAnnotation

from gpugnok.arrays import Array
from gpugnok.data.encoding.schema import Category
from gpugnok.errors import InputError
from gpugnok.estimators.export.ensemble import Ensemble
from gpugnok.estimators.shared.predicting import Classifier
from gpugnok.estimators.shared.trees import TreeModel
from gpugnok.ops.tree.ensemble import CHILD, FEATURE, LEAF

# Values of Treelite's enumerations. A leaf has node type 0 and comparison 0.
_NUMERICAL_TEST, _CATEGORICAL_TEST, _AT_MOST = 1, 2, 3
_CATEGORY_LIMIT = 2**32

#: For each feature of a category: the numbers that stand for its levels, ascending, and their bins.
Levels = dict[int, tuple[Array, Array]]


def to_treelite(model: TreeModel) -> treelite.Model:
    if model._offset_column is not None:
        raise InputError(
            f"the model adds the offset in column {model._offset_column!r}, and Treelite has no "
            "input for an offset; use to_onnx"
        )
    ensemble, names = Ensemble.of(model), [name for name, _ in model._model_columns()]
    categories = model._encoding.categories if model._encoding else ()
    levels: Levels = {}
    for category in categories:
        numbers = _level_numbers(category, names[category.column])
        order = np.argsort(numbers)
        for feature in np.flatnonzero(ensemble.binning.columns == category.column).tolist():
            levels[feature] = numbers[order], ensemble.bins_of_codes(feature, len(order))[order]

    text = {names[c.column]: c.levels for c in categories if _is_text(c)}
    attributes = {"feature_names": names, "levels": text}
    if isinstance(model, Classifier):
        plain, labels = str | int | float, model.classes_.tolist()
        attributes["classes"] = [c if isinstance(c, plain) else str(c) for c in labels]
    result = _with_empty_trees(model, ensemble, attributes)
    for tree in range(len(ensemble.trees)):
        accessor = result.get_tree_accessor(tree)
        for name, values in _fields(ensemble, tree, levels).items():
            accessor.set_field(name, values)
    return result


def _is_text(category: Category) -> bool:
    return not category.levels or isinstance(category.levels[0], str)


def _level_numbers(category: Category, name: str) -> Array:
    """Text is given as its code. A number is given as itself, so that nothing needs recoding."""
    if _is_text(category):
        return np.arange(len(category.levels), dtype=np.uint32)
    for level in category.levels:
        if not (0 <= float(level) < _CATEGORY_LIMIT and float(level).is_integer()):
            raise InputError(
                f"column {name!r} has the level {level!r}, but Treelite's categories are whole "
                f"numbers from 0 to {_CATEGORY_LIMIT - 1:,}; convert it to text, or use to_onnx"
            )
    return np.array(category.levels, np.uint32)


def _with_empty_trees(
    model: TreeModel, ensemble: Ensemble, attributes: dict[str, Any]
) -> treelite.Model:
    scale, count = ensemble.scale, len(ensemble.trees)
    outputs, leaf_size = len(scale.base), ensemble.trees.values.shape[1]
    if not isinstance(model, Classifier):
        task, link = "kRegressor", "exponential" if scale.exponential else "identity"
    elif outputs == 1:
        task, link = "kBinaryClf", "sigmoid" if model._logits else "identity"
    else:
        task, link = "kMultiClf", "softmax" if model._logits else "identity_multiclass"
    classes = ensemble.tree_outputs().tolist() if leaf_size == 1 else [-1] * count
    builder = ModelBuilder(
        threshold_type="float64",
        leaf_output_type="float64",
        metadata=Metadata(
            num_feature=model.n_features_in_,
            task_type=task,
            average_tree_output=scale.divisor > 1,
            num_target=1,
            num_class=[outputs],
            leaf_vector_shape=(1, leaf_size),
        ),
        tree_annotation=TreeAnnotation(num_tree=count, target_id=[0] * count, class_id=classes),
        postprocessor=PostProcessorFunc(name=link),
        base_scores=[0.0] * outputs,
        attributes=attributes,
    )
    for _ in range(count):
        builder.start_tree()
        builder.start_node(0)
        builder.leaf(0.0 if leaf_size == 1 else [0.0] * leaf_size)
        builder.end_node()
        builder.end_tree()
    result = builder.commit()
    # The builder's settings pass through JSON, whose parser may round the last digit.
    result.get_header_accessor().set_field("base_scores", scale.base.astype(np.float64))
    return result


def _fields(ensemble: Ensemble, tree: int, levels: Levels) -> dict[str, Array]:
    trees = ensemble.trees
    (first, first_leaf), (stop, _) = trees.starts[tree : tree + 2]
    own = slice(first, stop)
    nodes, is_split = trees.nodes[own], ensemble.is_split[own]
    categorical, missing_left = ensemble.is_categorical[own], ensemble.missing_left[own]
    leaves = trees.values[first_leaf + nodes[~is_split, LEAF]].astype(np.float64)
    scalars, vector_sizes = np.zeros(len(nodes)), np.zeros(len(nodes), np.uint64)
    if leaves.shape[1] == 1:
        scalars[~is_split], leaves = leaves[:, 0], leaves[:0]
    else:
        vector_sizes[~is_split] = leaves.shape[1]
    vector_ends = np.cumsum(vector_sizes)

    # A node lists the levels that part from the missing values, so unseen ones follow those.
    lists = [np.empty(0, np.uint32)]
    begins, ends, done = np.zeros(len(nodes), np.uint64), np.zeros(len(nodes), np.uint64), 0
    for feature in np.unique(nodes[categorical, FEATURE]).tolist():
        at = np.flatnonzero(categorical & (nodes[:, FEATURE] == feature))
        numbers, bins = levels[feature]
        members = (ensemble.goes_right(first + at) == missing_left[at, None])[:, bins]
        lists.append(np.broadcast_to(numbers, members.shape)[members])
        bounds = done + np.append(0, np.cumsum(np.count_nonzero(members, axis=1)))
        begins[at], ends[at], done = bounds[:-1], bounds[1:], bounds[-1]

    columns = ensemble.binning.columns[nodes[:, FEATURE]]
    kinds = np.where(categorical, _CATEGORICAL_TEST, is_split * _NUMERICAL_TEST)
    fields = {
        "num_nodes": np.array([len(nodes)], np.int32),
        "has_categorical_split": np.array([categorical.any()]),
        "node_type": kinds.astype(np.int8),
        "cleft": np.where(is_split, nodes[:, CHILD], -1).astype(np.int32),
        "cright": np.where(is_split, nodes[:, CHILD] + 1, -1).astype(np.int32),
        "split_index": np.where(is_split, columns, -1).astype(np.int32),
        "default_left": missing_left & is_split,
        "threshold": ensemble.thresholds[own],
        "cmp": ((kinds == _NUMERICAL_TEST) * _AT_MOST).astype(np.int8),
        "leaf_value": scalars,
        "leaf_vector": leaves.ravel(),
        "leaf_vector_begin": vector_ends - vector_sizes,
        "leaf_vector_end": vector_ends,
        "category_list_right_child": missing_left & categorical,
        "category_list": np.concatenate(lists),
        "category_list_begin": begins,
        "category_list_end": ends,
    }
    if len(trees.covers):
        fields["sum_hess"] = trees.covers[own].astype(np.float64)
        fields["sum_hess_present"] = np.ones(len(nodes), bool)
        fields["gain"], fields["gain_present"] = trees.gains[own].astype(np.float64), is_split
    return fields
