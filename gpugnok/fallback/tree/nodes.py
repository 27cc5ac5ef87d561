"""The step that applies splits and chooses the next nodes, and the order of a finished tree."""

from functools import cache
from typing import Any

from numpy import float64, int64, uint64

from gpugnok.fallback.common.hashing import mix
from gpugnok.fallback.runtime.jit import compiled, inner
from gpugnok.fallback.runtime.simd import advance
from gpugnok.fallback.runtime.structs import (
    Words,
    address,
    as_doubles,
    as_indices,
    as_words,
    clear_words,
    copy_words,
)
from gpugnok.fallback.tree.best_first import pop_to_last, push_last
from gpugnok.fallback.tree.constraints import clip_nodes, extend_path
from gpugnok.fallback.tree.state import (
    BUILT,
    CANDIDATE_FIELDS,
    CANDIDATE_MASK,
    CLOSED,
    DERIVED,
    FEATURE,
    GAIN,
    GOES_RIGHT,
    GROUP,
    LEFT_CHILD,
    RULE,
    SMALL,
    Candidate,
    OpenNode,
    Tree,
    as_tree,
    candidate,
    node_sums,
    open_node,
    path_of,
    record,
)
from gpugnok.ops.tree.binning import BINS
from gpugnok.ops.tree.growth import CATEGORY_RULE, COUNT, GRADIENT, HESSIAN, SPLIT_WORDS


@cache
def apply_splits(general: bool) -> Any:
    """Only the `general` step has constraints, entropy or a limit on leaves, so that other trees
    need not wait for those to compile."""
    controls = general or None

    def step(state: int, task: int, thread: int) -> int:
        """All of it is serial, so it has no tasks."""
        tree = as_tree(state)
        for at in range(tree.n_open):
            node, best = open_node(tree, tree.open, at), candidate(tree, at, thread)
            for part in range(1, tree.n_parts):
                other = candidate(tree, at, part)
                best = other if other.score > best.score else best
            n_nodes = tree.n_nodes
            node.searched = best.score >= 0 and _split(tree, node, best, controls)
            _keep_or_free(tree, node, node.searched != 0)
            if node.searched or (tree.max_leaves and tree.n_nodes > n_nodes):
                copy_words(open_node(tree, tree.queue, tree.queue_tail), node, tree.open_words)
                tree.queue_tail += 1
                if general:
                    push_last(tree)

        tree.n_open = tree.exchange_words = 0
        # Ranks agree on the oldest. Alone, the newest is taken, whose rows are in the cache.
        oldest = tree.shared * (tree.max_leaves == 0)
        while tree.queue_head < tree.queue_tail and tree.n_open < 2 * tree.max_pairs:
            if general:
                pop_to_last(tree)
            parent = open_node(tree, tree.queue, tree.queue_head if oldest else tree.queue_tail - 1)
            if parent.searched and not _open_children(tree, parent, controls):
                break
            tree.queue_head += oldest
            tree.queue_tail -= 1 - oldest
        tree.finished = tree.n_open == 0
        tree.full = tree.n_nodes + 2 * tree.n_open > tree.node_room
        tree.full |= tree.queue_tail + tree.n_open > tree.queue_room
        return 0

    step.__qualname__ = f"apply_splits_{general}"
    return compiled(step)


@inner
def _may_split(tree: Tree, number: int, depth: int) -> bool:
    sums, c = node_sums(tree, number), tree.n_classes
    if depth == tree.max_depth or sums[COUNT] < tree.min_samples_split:
        return False
    while c and sums[GRADIENT + c - 1] != sums[HESSIAN]:
        c -= 1
    return c == 0


@inner
def _split(tree: Tree, node: OpenNode, best: Candidate, controls: bool | None) -> bool:
    """Give a node children if the split gains. Returns whether either of them may be split."""
    child, channels = tree.n_nodes, tree.channels
    sums, found = node_sums(tree, node.number), advance(as_words(best), CANDIDATE_FIELDS)
    left, right = node_sums(tree, child), node_sums(tree, child + 1)
    for c in range(channels):
        own = found[c] if sums[c] or not tree.n_classes else 0
        left[c], right[c] = own, sums[c] - own
    gain = _gain(left, right, channels, tree.n_classes > 0, tree.l2)
    if controls is not None:
        gain = best.score if tree.entropy else gain
        gain -= clip_nodes(tree, path_of(tree, node), child)[2] if tree.constrained else 0.0
    gains = gain >= tree.min_gain * float64(tree.nodes[SPLIT_WORDS + HESSIAN])
    if not gains or not (node.depth or _may_split(tree, node.number, node.depth)):
        return False

    clear_words(record(tree, child), SPLIT_WORDS)
    clear_words(record(tree, child + 1), SPLIT_WORDS)
    tree.n_nodes, tree.depth = child + 2, max(tree.depth, (node.depth + 1) * (not tree.max_leaves))
    split, feature = record(tree, node.number), tree.features[best.feature]
    split[LEFT_CHILD], split[FEATURE], split[GROUP] = child, best.feature, feature.group
    split[RULE], as_doubles(split)[GAIN] = best.rule, gain
    mask, threshold, missing = advance(as_words(split), GOES_RIGHT), best.rule >> 1, best.rule & 1
    if best.rule == CATEGORY_RULE:
        copy_words(mask, advance(as_words(best), CANDIDATE_MASK), BINS // 64)
    elif feature.default_bin < 0:
        for word in range(BINS // 64):
            below = threshold + 1 - 64 * word
            mask[word] = 0 if below >= 64 else -1 << max(below, 0)
        mask[0] |= missing
    else:
        others = int64(feature.default_bin > threshold) if feature.default_bin else missing
        for word in range(BINS // 64):
            mask[word] = -others
        for b in range(feature.n_bins):
            byte, own = feature.first_byte + b, int64(b > threshold) if b else missing
            mask[byte >> 6] ^= (own ^ others) << (byte & 63)
    return _may_split(tree, child, node.depth + 1) or _may_split(tree, child + 1, node.depth + 1)


@inner
def _gain(left: Words, right: Words, channels: int, by_class: bool, l2: float) -> float:
    """Negative where a split is not worth making. Mixed classes are split even for no gain, as a
    pattern such as exclusive-or shows none until the second split."""
    a, b = max(left[HESSIAN], 1) + l2, max(right[HESSIAN], 1) + l2
    squares = gap = 0.0
    for c in range(GRADIENT, channels):
        if left[c] | right[c]:
            gap = left[c] / a - right[c] / b
            squares += gap * gap
    gain = squares * (a * b / (a + b))
    if by_class:
        return gain
    total = float64(left[GRADIENT] + right[GRADIENT])
    gain -= total * total * (l2 / ((a + b) * (a + b - l2)))
    # Each row's gradient was rounded by up to a half, which must not pass for a difference.
    return gain if abs(gap) > left[COUNT] / a + right[COUNT] / b else -1.0


@inner
def _keep_or_free(tree: Tree, node: OpenNode, waits: bool) -> None:
    """Keep a node's histogram for its children, in a slot of the pool, or else free it."""
    room = tree.shared or tree.n_free >= tree.n_reserved
    if waits and node.kind >= BUILT and node.depth < tree.keep_depth and room:
        if not node.pooled:
            tree.n_free -= 1
            slot, words = as_words(tree.free[tree.n_free]), tree.channels * tree.n_cells
            copy_words(slot, as_words(node.histogram), words)
            node.histogram, node.pooled = address(slot), 1
        return
    _free(tree, node)


@inner
def _free(tree: Tree, node: OpenNode) -> None:
    tree.free[tree.n_free] = node.histogram
    tree.n_free += node.pooled
    node.histogram = node.pooled = 0


@inner
def _open_children(tree: Tree, parent: OpenNode, controls: bool | None) -> bool:
    """Open a node's children, unless the turn has no room for them."""
    first, at = int64(record(tree, parent.number)[LEFT_CHILD]), tree.n_open
    for side in range(2):
        child = open_node(tree, tree.open, at + side)
        clear_words(child, tree.open_words)
        child.number, child.depth = first + side, parent.depth + 1
        child.key = int64(mix(uint64(parent.key), uint64(1 + side)))
        child.room = node_sums(tree, child.number)[COUNT]
        child.searched = _may_split(tree, child.number, child.depth)
        small = child.room <= tree.small_rows
        child.kind = CLOSED if not child.searched else SMALL if small else BUILT
    left, right = open_node(tree, tree.open, at), open_node(tree, tree.open, at + 1)
    if controls is not None and tree.constrained:
        extend_path(tree, parent, left, right)
    larger, smaller = (right, left) if right.room > left.room else (left, right)
    if larger.kind == BUILT and parent.pooled:
        larger.kind, smaller.kind = DERIVED, BUILT

    end, entry_words = tree.exchange_words, tree.shared * tree.ranks * (1 + tree.row_bytes // 8)
    for side in range(2):
        child = open_node(tree, tree.open, at + side)
        child.histogram = address(advance(tree.exchange, end))
        end += (child.kind == BUILT) * tree.channels * tree.n_cells
        end += (child.kind == SMALL) * child.room * entry_words
    if at and end > tree.max_words:
        return False

    if larger.kind == DERIVED:
        larger.histogram, larger.pooled = parent.histogram, 1
    else:
        _free(tree, parent)
    for side in range(2):
        child = open_node(tree, tree.open, at + side)
        if child.kind == BUILT and not tree.shared:
            tree.n_free -= 1
            child.histogram, child.pooled = tree.free[tree.n_free], 1
    copy_words(open_node(tree, tree.parents, at // 2), parent, tree.open_words)
    tree.n_open, tree.exchange_words = at + 2, end
    return True


@compiled
def copy_by_depth(state: int, target: int) -> None:
    """Copy the nodes in order of depth. The copy is its own queue."""
    tree, out, count = as_tree(state), as_words(target), 1
    size = SPLIT_WORDS + tree.channels
    copy_words(out, tree.nodes, size)
    for at in range(tree.n_nodes):
        split = as_indices(advance(out, at * size))
        if split[LEFT_CHILD]:
            children = advance(tree.nodes, int64(split[LEFT_CHILD]) * size)
            copy_words(advance(out, count * size), children, 2 * size)
            split[LEFT_CHILD], count = count, count + 2
