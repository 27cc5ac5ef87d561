"""About how much memory a search takes on one device, beside its rows."""

import math
from typing import Any

from gpugnok.algos.tree.grower import batch_cells
from gpugnok.config import is_count
from gpugnok.engine.placement import Placement
from gpugnok.estimators.shared.trees import TreeModel
from gpugnok.ops.tree.binning import BINS, WORD_BINS
from gpugnok.ops.tree.histograms import HistogramLayout

# Parameters on their way, accumulators, and a thread's scratch.
_FIXED_BYTES = 1 << 20
# A row's pair, node and two places in lists.
_TREE_ROW_BYTES = 16 + 4 + 8
# A level's histograms live beside those above them, each with their derived siblings.
_LEVELS_KEPT = 3


def shared(placement: Placement, folds: int) -> int:
    """The folds' masks, and the bins if there are any."""
    source = placement.source
    row_bytes = 2 * folds * source.dtype.itemsize + source.width + WORD_BINS
    return source.count * row_bytes // len(placement.shard_map.owners)


def of_fit(model: Any, placement: Placement, classes: int) -> int:
    """A parameter that is not valid counts as small, as its fit fails at once."""
    source = placement.source
    width, size = source.width, source.dtype.itemsize
    count = math.ceil(source.count / len(placement.shard_map.owners))
    scores = 2 * count * classes * size
    if isinstance(model, TreeModel):
        by_class = classes if classes > 1 and not hasattr(model, "learning_rate") else 0
        layout = HistogramLayout(width, min(_count(model.max_bins) + 1, BINS), by_class)
        nodes = 2 ** min(_count(model.max_depth or 30) - 1, 30)
        cells = min(
            nodes * layout.full_cells, batch_cells(source.count, layout) + layout.full_cells
        )
        return _FIXED_BYTES + scores + count * _TREE_ROW_BYTES + _LEVELS_KEPT * 8 * cells
    if hasattr(model, "hidden_layer_sizes"):
        hidden = model.hidden_layer_sizes
        sizes = [width, *map(_count, hidden if isinstance(hidden, list | tuple) else [hidden])]
        weights = sum(a * b for a, b in zip(sizes, [*sizes[1:], classes], strict=True))
        return (
            _FIXED_BYTES + scores + 64 * weights + 2 * size * sum(sizes) * _count(model.batch_size)
        )
    lines = _count(getattr(model, "n_clusters", width * max(classes - 1, 1)))
    return _FIXED_BYTES + scores + 8 * count + 64 * lines * width


def _count(value: Any) -> int:
    return int(value) if is_count(value) else 1
