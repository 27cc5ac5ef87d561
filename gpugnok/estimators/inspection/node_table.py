"""Trees as a table with a row for each node, and one tree as rules."""

import json
import re
from collections.abc import Container, Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import pyarrow as pa

from gpugnok.algos.tree.shap import shape_of
from gpugnok.arrays import Array
from gpugnok.estimators.inspection.splits import Splits
from gpugnok.ops.tree.ensemble import CHILD, LEAF, Trees

_EPOCH = datetime(1970, 1, 1)
# The days, from the epoch, that Python's dates can show.
_FIRST_DAY, _LAST_DAY = -719_000, 2_932_000


def node_table(
    trees: Trees, splits: Splits, names: Sequence[str], values: Array, classes: Array | None
) -> pa.Table:
    """`values` has a number or a row for each leaf. The trees take any `classes` in turn."""
    nodes, is_leaf = trees.nodes, splits.columns < 0
    tree = np.repeat(np.arange(len(trees), dtype=np.int32), np.diff(trees.starts[:, 0]))
    depths = np.empty(len(nodes), np.int32)
    for depth, level in enumerate(shape_of(trees).levels):
        depths[level] = depth

    levels: list[list[str] | None] = [None] * len(nodes)
    for node, left in splits.left_levels.items():
        levels[node] = [str(level) for level in left]
    leaves = pa.array(values.ravel(), pa.float64())
    if values.ndim == 2:
        leaves = pa.ListArray.from_arrays(np.arange(len(values) + 1) * values.shape[1], leaves)
    covers, gains = (
        own if len(own) else np.full(len(nodes), np.nan) for own in (trees.covers, trees.gains)
    )
    return pa.table(
        {
            "tree": tree,
            **({} if classes is None else {"class": pa.array(classes).take(tree % len(classes))}),
            "node": (np.arange(len(nodes)) - trees.starts[tree, 0]).astype(np.int32),
            "depth": depths,
            "feature": pa.array(names, pa.string()).take(pa.array(splits.columns, mask=is_leaf)),
            "threshold": pa.array(splits.thresholds, from_pandas=True),
            "left_levels": pa.array(levels, pa.list_(pa.string())),
            "missing_left": pa.array(splits.missing_left, mask=is_leaf),
            "left": pa.array(nodes[:, CHILD], mask=is_leaf),
            "right": pa.array(nodes[:, CHILD] + 1, mask=is_leaf),
            "value": leaves.take(pa.array(trees.starts[tree, 1] + nodes[:, LEAF], mask=~is_leaf)),
            "cover": pa.array(covers, pa.float64(), mask=np.isnan(covers)),
            "gain": pa.array(gains, pa.float64(), mask=np.isnan(gains) | is_leaf),
        }
    )


def rules(
    nodes: pa.Table, splits: Splits, times: Container[int], classes: Array | None
) -> Iterator[str]:
    """The lines of one tree's table. Leaves that hold probabilities have them for `classes`."""
    table = nodes.to_pylist()
    # A stack, as a tree may be deeper than Python's recursion.
    waiting: list[int | str] = [0]
    while waiting:
        if isinstance(at := waiting.pop(), str):
            yield at
            continue
        node = table[at]
        indent = "    " * node["depth"]
        if node["feature"] is None:
            yield f"{indent}leaf {at}: {_outcome(node, classes)}"
        else:
            test = _condition(node, splits.left_levels.get(at), splits.columns[at] in times)
            yield f"{indent}if {test}:"
            waiting += [node["right"], f"{indent}else:", node["left"]]


def _condition(node: dict[str, Any], levels: list[Any] | None, is_time: bool) -> str:
    name, threshold, missing = node["feature"], node["threshold"], node["missing_left"]
    name = name if re.fullmatch(r"\w+", name) else json.dumps(name, ensure_ascii=False)
    if levels == [] or threshold == -np.inf:
        return f"{name} is missing"
    if threshold == np.inf and not missing:
        return f"{name} is not missing"
    if levels is not None:
        test = f"{name} in {{{', '.join(map(repr, levels))}}}"
    else:
        test = f"{name} <= {threshold!r}" + (f" days{_as_date(threshold)}" if is_time else "")
    return test + " or missing" * missing


def _as_date(days: float) -> str:
    """A model does not record whether its column held dates or durations."""
    if not _FIRST_DAY < days < _LAST_DAY:
        return ""
    return f" (as a date, {(_EPOCH + timedelta(days)).isoformat(' ', 'seconds')})"


def _outcome(node: dict[str, Any], classes: Array | None) -> str:
    if classes is None:
        text = f"{node['value']:.6g}"
    else:
        shares = zip(classes.tolist(), node["value"], strict=True)
        text = "{" + ", ".join(f"{label!r}: {share:.4g}" for label, share in shares if share) + "}"
    return text if node["cover"] is None else f"{text} (cover {node['cover']:.7g})"
